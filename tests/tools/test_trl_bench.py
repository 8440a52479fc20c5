"""`fastpref bench step`, at tiny sizes."""

import sys

import numpy as np
import pytest

from fastpref._tools.bench import step_work
from fastpref._tools.bench.results import Report
from fastpref._tools.cli import main

SAVINGS = ["fastpref head", "fastpref unpadded", "fastpref packed"]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(step_work, "EQUAL", (5, 3, 4))
    monkeypatch.setattr(step_work, "ROLLOUT", (12, 4))
    for name in ("small", "hybrid"):
        monkeypatch.setitem(step_work.SHAPES, name, step_work.Shape(32, 48, 4, 4, 2, 384))

    def run(flags):
        assert main(["bench", "step", "--device=cpu", "--rounds=1", f"--json={tmp_path}/s.json", *flags.split()]) == 0
        rows = Report.load(tmp_path / "s.json").rows
        assert all(row.status == "ok" and row.seconds and row.memory_mib > 0 for row in rows)
        assert all(row.gradient_error < 1e-3 for row in rows if row.contender in SAVINGS)
        return [row.contender for row in rows]

    return run


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "contenders"),
    [
        ("--lengths=equal --pairs=2 --layers=1", ["trl", *SAVINGS] * 2),
        ("--lengths=equal --pairs=2 --model=hybrid --training=full", ["trl", *SAVINGS]),
        ("--trainer=grpo --pairs=16 --layers=1 --training=full", ["trl", *SAVINGS]),
        ("--trainer=reward --pairs=1 --layers=1 --training=full", ["trl", *SAVINGS[1:]]),
    ],
)
def test_each_trainer_s_step(bench, flags, contenders):
    assert bench(flags) == contenders


@pytest.mark.slow
def test_the_plain_loop_needs_neither_trl_nor_datasets(bench, monkeypatch):
    for name in ("trl", "datasets", "fastpref.trl", "fastpref._tools.bench.step_trl"):
        monkeypatch.setitem(sys.modules, name, None)
    assert bench("--loop=plain --lengths=equal --pairs=2 --layers=1") == ["transformers", *SAVINGS] * 2


@pytest.mark.parametrize("lengths", ["ultrafeedback", "hh"])
def test_the_timed_batch_has_the_data_s_usual_padding(lengths):
    def share_kept(batches):
        rows = np.array([[[len(pair[name]) for name in pair] for pair in batch] for batch in batches])
        return rows.sum() / (16 * (rows[..., :1] + rows[..., 1:]).max((1, 2)).sum())

    one, six = (step_work.random_batches(step_work.Step(m, "full", lengths, 8, "float32")) for m in ("135M", "1B"))
    assert share_kept(one) == pytest.approx(share_kept(six), rel=0.1)
    assert 0.2 < share_kept(one) < 0.4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer=grpo --lengths=hh", "takes --lengths rollouts"),
        ("--trainer=grpo --pairs=4", "multiple of 8"),
        ("--trainer=reward --loop=plain", "is a DPO step"),
        ("--model=hybrid --layers=3", "multiple of 4"),
    ],
)
def test_flags_that_do_not_fit_together(capsys, flags, message):
    with pytest.raises(SystemExit):
        sys.exit(main(["bench", "step", *flags.split()]))
    assert message in capsys.readouterr().err
