"""`fastpref bench` at sizes that take no time."""

import itertools
import json
import time

import pytest
import torch

from fastpref._tools.bench import heads, measure, peers, yardstick
from fastpref._tools.bench.results import Report
from fastpref._tools.bench.work import JOBS, Work, make_batch
from fastpref._tools.cli import main
from tests.support.helpers import ROOT

SMALL = ["--device=cpu", "--hidden=16", "--vocab=4096", "--dtype=float32"]
STORED = ROOT / "tests" / "stored"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _short_samples(monkeypatch):
    monkeypatch.setattr(measure, "_SAMPLE_SECONDS", 1e-3)


@pytest.fixture
def bench(tmp_path):
    def rows(*arguments):
        assert main(["bench", *map(str, arguments), *SMALL, "--json", str(tmp_path / "results.json")]) == 0
        return Report.load(tmp_path / "results.json").rows

    return rows


def plain_job(work):
    return peers.PEERS["plain"](work, CPU)[""]


@pytest.mark.slow
def test_every_job_beside_peers(bench, tmp_path, capsys):
    options = ["--tokens=64", "--scored=0.5", "--workspace-mib=0.5", "--rounds=1", "--peers", "plain", "trl", "verl"]
    rows = {(row.case["job"], row.contender): row for row in bench(*JOBS, *options, "--plot", tmp_path / "bars.png")}
    assert len(rows) == len(JOBS) * 4
    assert rows["dpo", "verl"].status in ("missing", "unsupported")
    for job, name in itertools.product(JOBS.keys() - {"reward"}, ("fastpref", "plain", "trl")):
        if (job, name) == ("top", "trl"):
            continue
        assert "failed" not in rows[job, name].note
        assert "wrong" not in rows[job, name].note
        assert max(rows[job, name].value_error, rows[job, name].gradient_error or 0) < 1e-4
    assert 0 < rows["dpo", "fastpref"].memory_mib < 0.7 < 1 <= rows["dpo", "plain"].memory_mib
    assert (tmp_path / "bars.png").stat().st_size > 0
    table = capsys.readouterr().out.split("score:")[1]
    main(["bench", "--show", str(tmp_path / "results.json")])
    assert table.split() == capsys.readouterr().out.split("score:")[1].split()


@pytest.mark.slow
def test_a_sweep_goes_on_past_peers_that_fail(bench, tmp_path, monkeypatch):
    def exhausted(batch):
        raise torch.OutOfMemoryError("CUDA out of memory")

    for name, job in {"liger": lambda batch: 1 / 0, "cce": exhausted, "verl": lambda batch: 0.0 * batch.labels}.items():
        monkeypatch.setitem(peers.PEERS, name, lambda work, device, job=job: {"": job})
    rows = bench("score", "--plot", tmp_path / "lines.svg", "--tokens", 8, 16, 32, "--peers", "liger", "cce", "verl")
    assert [row.status for row in rows] == ["ok", "failed", "out of memory", "wrong"] * 3


def test_a_way_that_failed_is_shown_beside_the_winner(bench, monkeypatch, capsys):
    monkeypatch.setitem(
        peers.PEERS, "liger", lambda work, device: {"fast": lambda batch: 1 / 0, "slow": plain_job(work)}
    )
    assert bench("score", "--tokens=8", "--rounds=1", "--peers", "liger")[1].status == "ok"
    assert "slow; fast failed: ZeroDivisionError" in capsys.readouterr().out


def test_results_name_the_processor_and_each_backend(bench, capsys):
    rows = bench("score", "--tokens=8", "--rounds=1", "--backend", "auto", "torch", "--peers")
    assert [(row.contender, row.note) for row in rows] == [
        ("fastpref", "torch backend"),
        ("fastpref torch", "torch backend"),
    ]
    assert f"threads ({torch.backends.cpu.get_cpu_capability()}" in capsys.readouterr().out


def test_a_cpu_runs_a_real_head_in_both_dtypes_by_default(monkeypatch):
    works = []
    monkeypatch.setattr(heads, "compare", lambda work, *others: works.append(work) or [])
    main(["bench", "--device=cpu"])
    assert {(work.hidden_size, work.vocab_size, work.tokens) for work in works} == {(576, 49_152, 1024)}
    assert [work.dtype for work in works] == ["bfloat16"] * 3 + ["float32"] * 3


def test_a_peer_with_slow_matmuls_never_runs_in_full(bench, monkeypatch):
    sizes = []
    monkeypatch.setitem(
        peers.PEERS, "trl", lambda work, device: {"": lambda b: sizes.append(len(b.weight)) or plain_job(work)(b)}
    )
    monkeypatch.setattr(measure, "matmul_seconds", lambda call, real=measure.matmul_seconds: (real(call) > 0) * 1.5)
    row = bench("dpo", "--tokens=8", "--rounds=1", "--peers", "trl")[1]
    assert (row.verdict, sizes) == ("cut short: its matmuls alone would take about 96 s", [64])


@pytest.mark.slow
def test_a_slow_peer_is_called_once_unless_rounds_are_asked_for(bench, monkeypatch):
    def slow(batch):
        if len(batch.weight) == 4096:
            time.sleep(0.5)
        return plain_job(Work("score", 16, 4096, 8))(batch)

    monkeypatch.setitem(peers.PEERS, "trl", lambda work, device: {"": slow})
    monkeypatch.setattr(heads, "_SLOW_SECONDS", 0.4)
    monkeypatch.setattr(measure, "matmul_seconds", lambda call: 0)
    own, peer = bench("score", "--tokens=8", "--peers", "trl")
    assert (len(own.seconds), len(peer.seconds), peer.note) == (9, 1, "cut short after one call")
    assert len(bench("score", "--tokens=8", "--rounds=2", "--peers", "trl")[1].seconds) == 2


@pytest.mark.parametrize("faster", [torch.bfloat16, torch.float32])
def test_g_takes_the_faster_dtype_and_reuses_its_output(monkeypatch, faster):
    monkeypatch.setattr(measure, "seconds", lambda call, device: 1 + (call()[0].dtype != faster))
    call = yardstick.matmul(make_batch(Work("score", 16, 300, 8, scored=0.5), CPU))
    (first,), (second,) = call(), call()
    assert (first.dtype, first.shape, first.data_ptr()) == (faster, (8, 300), second.data_ptr())


def test_ids_sweep_and_the_workspace_is_a_share_of_the_logits(bench):
    rows = bench("label", "gather", "--ids", 1, 5, "--tokens=64", "--workspace-share=0.25", "--rounds=1", "--peers")
    assert [(row.case["ids"], row.case["workspace_mib"]) for row in rows] == [(0, 0.25), (1, 0.25), (5, 0.25)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score --ids 4", "does not apply"),
        ("gather --statistics", "does not apply"),
        ("replay --vocab 63", "64 classes"),
        ("--workspace-share 0", "--workspace-share"),
        ("--workspace-share 1 --workspace-mib 1", "not allowed"),
        ("--backend triton", "needs a GPU"),
    ],
)
def test_a_bad_flag_gets_a_message(capsys, line, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *line.split(), "--device=cpu"])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "path",
    [*sorted(STORED.glob("bench_*.json")), *sorted(ROOT.glob("bench/results/*/*.json"))],
    ids=lambda path: path.name,
)
def test_stored_results_open_whole(path, tmp_path):
    assert main(["bench", "--show", str(path)]) == 0
    Report.load(path).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_bytes()) == json.loads(path.read_bytes())


@pytest.mark.slow
def test_a_stored_sweep_is_drawn(tmp_path):
    assert main(["bench", "--show", str(STORED / "bench_tokens_1.json"), "--plot", str(tmp_path / "lines.svg")]) == 0
    assert "hidden size 256" in (tmp_path / "lines.svg").read_text()


@pytest.mark.parametrize(
    ("report", "row"),
    [
        *(({"environment": value}, {}) for value in ({}, [], None, {"device": 1, "torch": "2"})),
        *(({"rows": value}, {}) for value in (None, [1], {"a": 1})),
        *(({}, {"seconds": value}) for value in ([0], [-1], [], None, ["1"], [float("nan")], [10**400])),
        *(({}, {"matmul_seconds": value}) for value in (0, "1")),
        *(({}, {"case": value}) for value in ({}, None)),
        ({}, {"memory_mib": None}),
        ({"format_version": 99}, {}),
    ],
)
def test_a_damaged_result_gets_a_message(tmp_path, capsys, report, row):
    saved = json.loads((STORED / "bench_heads_1.json").read_bytes())
    saved["rows"][0] |= row
    (tmp_path / "damaged.json").write_text(json.dumps(saved | report))
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--show", str(tmp_path / "damaged.json")])
    assert "is not a result" in capsys.readouterr().err
