"""`fastpref bench step`, at tiny sizes."""

import json
import sys

import numpy as np
import pytest

from fastpref._tools import tiny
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
        ("--lengths=equal --pairs=2 --micro-batch=1 --layers=1", ["trl", *SAVINGS] * 2),
        ("--lengths=equal --pairs=2 --model=hybrid --training=full", ["trl", *SAVINGS]),
        ("--trainer=grpo --pairs=16 --layers=1 --training=full", ["trl", *SAVINGS]),
        ("--trainer=grpo --lengths=unshared --layers=1 --training=lora --savings=packed", ["trl", SAVINGS[2]]),
        ("--trainer=reward --pairs=1 --layers=1 --training=full", ["trl", *SAVINGS[1:]]),
    ],
)
def test_each_trainer_s_step(bench, flags, contenders):
    assert bench(flags) == contenders


@pytest.mark.slow
def test_stock_grpo_accumulates_the_same_micro_batches_with_the_bonus(bench, monkeypatch):
    import trl

    seen, compute_loss = set(), trl.GRPOTrainer._compute_loss

    def record(trainer, model, inputs):
        seen.add((len(inputs["prompt_ids"]), trainer.current_gradient_accumulation_steps, trainer.args.entropy_coef))
        return compute_loss(trainer, model, inputs)

    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", record)
    bench("--trainer=grpo --micro-batch=2 --entropy-coef=0.01 --layers=1 --training=full --savings=packed")
    assert seen == {(2, 4, 0.01)}


@pytest.fixture
def own(tmp_path):
    """A saved model, and a file of five pairs."""
    for part in (tiny.random_llama(), tiny.byte_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    rows = [{"prompt": f"{number} squared?", "chosen": f" {number**2}", "rejected": " no"} for number in range(5)]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(tmp_path / "model"), str(tmp_path / "pairs.jsonl")


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["dpo", "reward"])
def test_a_user_s_model_and_data(bench, own, tmp_path, trainer):
    flags = f"--trainer={trainer} --model={own[0]} --data={own[1]} --pairs=2 --training=full --plot={tmp_path}/s.svg"
    assert bench(flags)[-1] == "fastpref packed"
    assert "reads each prompt once" in (tmp_path / "s.svg").read_text()
    assert "squared" not in (tmp_path / "s.json").read_text()


def test_a_batch_from_data_repeats_no_row(own):
    def batch(pairs):
        return step_work.batches_for(step_work.Step(own[0], "full", None, pairs, "float32", data=own[1]))[0]

    prompts = tiny.byte_tokenizer().batch_decode([pair["prompt_ids"] for pair in batch(5)])
    assert sorted(prompts) == [f"{number} squared?" for number in range(5)]
    with pytest.raises(ValueError, match="has 5 rows, and a step takes 6"):
        batch(6)


@pytest.mark.slow
def test_the_plain_loop_needs_neither_trl_nor_datasets(bench, monkeypatch):
    for name in ("trl", "datasets", "fastpref.trl", "fastpref._tools.bench.step_trl"):
        monkeypatch.setitem(sys.modules, name, None)
    assert bench("--loop=plain --lengths=equal --pairs=2 --micro-batch=1 --layers=1") == ["transformers", *SAVINGS] * 2


@pytest.mark.parametrize("lengths", ["ultrafeedback", "hh"])
def test_the_timed_batch_has_the_data_s_usual_padding(lengths):
    def share_kept(batches):
        rows = np.array([[[len(pair[name]) for name in pair] for pair in batch] for batch in batches])
        return rows.sum() / (16 * (rows[..., :1] + rows[..., 1:]).max((1, 2)).sum())

    one, six = (step_work.batches_for(step_work.Step(m, "full", lengths, 8, "float32")) for m in ("135M", "1B"))
    assert share_kept(one) == pytest.approx(share_kept(six), rel=0.1)
    assert 0.2 < share_kept(one) < 0.4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--trainer=grpo --lengths=hh", "takes --lengths rollouts"),
        ("--trainer=grpo --pairs=4", "multiple of 8"),
        ("--trainer=reward --loop=plain", "is a DPO step"),
        ("--data=pairs.jsonl", "needs a tokenizer"),
        ("--data=pairs.jsonl --model=a/b --trainer=grpo", "the other trainers take pairs"),
        ("--model=a/b --layers=2", "runs whole"),
        ("--model=/no/such/folder", "cannot be loaded"),
        ("--micro-batch 2 3", "3 does not divide"),
        ("--entropy-coef=0.1", "is for --trainer grpo"),
        ("--model=hybrid --layers=3", "multiple of 4"),
    ],
)
def test_flags_that_do_not_fit_together(capsys, flags, message):
    with pytest.raises(SystemExit):
        sys.exit(main(["bench", "step", *flags.split()]))
    assert message in capsys.readouterr().err
