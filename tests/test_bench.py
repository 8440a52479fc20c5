"""`fastpref bench` at sizes that take no time. No test here depends on a speed."""

import pytest
import torch

from fastpref._tools.bench import peers
from fastpref._tools.bench.results import Report
from fastpref._tools.cli import main
from tests.helpers import ROOT

SMALL = ["--device=cpu", "--hidden=16", "--vocab=4096", "--rounds=1"]


def test_every_job_beside_peers(tmp_path, capsys):
    jobs, saved = ["score", "dpo-frozen", "dpo", "rlpr", "reward"], tmp_path / "results.json"
    options = ["--tokens=64", "--scored=0.5", "--workspace-mib=0.5", "--peers", "plain", "trl", "verl"]
    assert main(["bench", *jobs, *SMALL, *options, "--json", str(saved), "--plot", str(tmp_path / "bars.png")]) == 0
    rows = {(row.case["job"], row.contender): row for row in Report.load(saved).rows}
    assert len(rows) == 5 * 4
    assert rows["dpo", "verl"].status in ("missing", "unsupported")
    assert all(rows["dpo", name].gradient_error < 1e-4 for name in ("fastpref", "plain", "trl"))
    assert 0 < rows["dpo", "fastpref"].memory_mib < 0.7 < 1 <= rows["dpo", "plain"].memory_mib
    assert (tmp_path / "bars.png").stat().st_size > 0
    table = capsys.readouterr().out.split("score:")[1]
    main(["bench", "--show", str(saved)])
    assert table.split() == capsys.readouterr().out.split("score:")[1].split()


def test_a_sweep_goes_on_past_peers_that_fail(tmp_path, monkeypatch):
    def exhausted(batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    for name, job in {"liger": lambda batch: 1 / 0, "cce": exhausted, "verl": lambda batch: 0.0 * batch.labels}.items():
        monkeypatch.setitem(peers.CONTENDERS, name, lambda work, device, job=job: {"": job})
    outputs = ["--json", str(tmp_path / "sweep.json"), "--plot", str(tmp_path / "lines.svg")]
    assert (
        main(["bench", "score", *SMALL, *outputs, "--tokens", "8", "16", "32", "--peers", "liger", "cce", "verl"]) == 0
    )
    assert [row.status for row in Report.load(tmp_path / "sweep.json").rows] == [
        "ok",
        "failed",
        "out of memory",
        "wrong",
    ] * 3


def test_the_whole_step(tmp_path, monkeypatch):
    monkeypatch.setattr("fastpref._tools.bench.step._EQUAL", (3, 5, 5))
    options = ["--device=cpu", "--lengths=equal", "--pairs=2", "--rounds=1", "--json", str(tmp_path / "step.json")]
    assert main(["bench", "step", *options]) == 0
    rows = Report.load(tmp_path / "step.json").rows
    assert [row.status for row in rows] == ["ok"] * 8
    assert all(row.gradient_error < 1e-4 for row in rows if row.contender != "trl")


@pytest.mark.parametrize("path", sorted((ROOT / "docs" / "results").glob("*.json")), ids=lambda path: path.name)
def test_stored_results_open(path):
    assert main(["bench", "--show", str(path)]) == 0
