"""Reference log-probs that are computed ahead of the training."""

import copy
import json
import math
import random
import weakref

import datasets
import peft
import pytest
import torch
import transformers

import fastpref
from fastpref import hf
from tests.support.helpers import ROOT
from tests.support.models import tiny, with_lora
from tests.support.scored import scored_by
from tests.support.trainers import ROWS, assert_same_logs, build, logs_of

pytestmark = pytest.mark.slow
COLUMNS = ["ref_chosen_logps", "ref_rejected_logps"]


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(("kind", "lora"), [("DPO", None), ("DPO", {}), ("KTO", None)])
def test_precomputed_values_come_from_the_policy_s_path(tmp_path, kind, lora, pack):
    settings = {"dtype": torch.bfloat16, "bf16": True, "learning_rate": 0.0, "precompute_ref_log_probs": True}
    logs = logs_of(fastpref.trl.patch(build(kind, tmp_path, lora=lora, **settings), pack=pack))
    rewards = [value for entry in logs for name, value in entry.items() if name.endswith("rewards/chosen")]
    assert len(rewards) == 4
    assert max(map(abs, rewards)) < 1e-5


def test_our_values_and_trl_s_are_cached_apart(tmp_path):
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "rows")

    def trainer():
        rows = datasets.load_from_disk(tmp_path / "rows")
        return build("DPO", tmp_path, rows=rows, dtype=torch.bfloat16, precompute_ref_log_probs=True)

    def values(built):
        return list(built.train_dataset["ref_chosen_logps"])

    stock, ours = values(trainer()), values(fastpref.trl.patch(trainer()))
    assert ours != stock
    assert ours == pytest.approx(stock, rel=0.01)
    assert (values(trainer()), values(fastpref.trl.patch(trainer()))) == (stock, ours)


def test_patching_after_training_keeps_the_first_reference(tmp_path):
    trainer = fastpref.trl.patch(build("DPO", tmp_path, precompute_ref_log_probs=True))
    before = list(trainer.train_dataset["ref_chosen_logps"])
    trainer.train()
    assert list(fastpref.trl.patch(trainer, pack=True).train_dataset["ref_chosen_logps"]) == before


def test_a_stream_cannot_be_precomputed(tmp_path):
    trainer = fastpref.trl.patch(build("DPO", tmp_path, precompute_ref_log_probs=True))
    with pytest.raises(ValueError, match="not supported with IterableDataset"):
        trainer.evaluate(datasets.Dataset.from_list(ROWS).to_iterable_dataset())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds the model that `build` makes."""
    torch.manual_seed(0)
    tiny(vocab_size=258).save_pretrained(folder := tmp_path_factory.mktemp("reference"))
    return folder


@pytest.fixture(scope="module")
def scored(folder):
    return scored_by(folder, ROWS)


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def trainer_of(tmp_path, rows, stream=False, **settings):
    data = datasets.Dataset.from_list(rows) if isinstance(rows, list) else rows
    return build("DPO", tmp_path, rows=data.to_iterable_dataset() if stream else data, **settings)


def assert_untrained(trainer, rows=None):
    """The policy is its reference, so any reward is an error in the stored columns."""
    metrics = trainer.evaluate(rows)
    assert [metrics[f"eval_{name}"] for name in ("loss", "rewards/chosen", "rewards/rejected")] == pytest.approx(
        [math.log(2), 0, 0], abs=2e-5
    )


@pytest.mark.parametrize(("stream", "lora"), [(False, None), (True, None), (False, {})])
def test_rows_that_fit_train_without_the_reference(tmp_path, scored, stream, lora):
    rows = random.Random(0).sample(scored, 6)
    trainer = trainer_of(tmp_path, rows, stream, lora=lora)
    reference, trainer.compute_ref_log_probs = weakref.ref(trainer.ref_model or torch.nn.ReLU()), None
    fastpref.trl.patch(fastpref.trl.patch(trainer), pack=True)
    assert reference() is None
    assert_same_logs(logs_of(trainer), logs_of(trainer_of(tmp_path, rows, stream, lora=lora)))


@pytest.mark.parametrize("stream", [False, True])
def test_rows_that_no_longer_fit_are_scored_again(tmp_path, scored, stream, caplog):
    changes = [{"chosen": " blue"}, {"prompt": "Q"}, {"ref_chosen_logps": None}, {"fastpref_logps": None}]
    rows = [row | change for row, change in zip(scored, changes + [{}] * 4, strict=True)]
    patched = fastpref.trl.patch(fastpref.trl.patch(trainer_of(tmp_path, rows, stream, max_length=38)), pack=True)
    assert ("scores every batch" if stream else "scores 5 of the 8 train rows again") in caplog.text
    assert (patched.ref_model is not None) == stream
    plain = [{name: row[name] for name in ROWS[0]} for row in rows]
    assert_same_logs(logs_of(patched), logs_of(trainer_of(tmp_path, plain, stream, max_length=38)))


def test_tool_calls_that_the_loader_rewrites(tmp_path, folder):
    def call(heat):
        return [{"role": "assistant", "content": "", "tool_calls": [{"function": {"arguments": {"heat": heat}}}]}]

    template = "{% for m in messages %}{{ m.content }}{{ m.tool_calls[0].function if m.tool_calls }}{% endfor %}"
    rows = [
        {"prompt": [{"role": "user", "content": "Oven"}], "chosen": call(x), "rejected": call(0.5)} for x in (180, 9.5)
    ]
    data = datasets.Dataset.from_list(scored_by(folder, rows, template))
    assert "180.0" in json.dumps(data[0])
    trainer = fastpref.trl.patch(trainer_of(tmp_path, scored_by(folder, ROWS)))
    trainer.processing_class.chat_template = template
    assert_untrained(trainer, data)


def test_rows_that_arrive_later_are_checked(tmp_path, scored):
    patched, stock = fastpref.trl.patch(trainer_of(tmp_path, scored[:4])), trainer_of(tmp_path, ROWS[:4])
    for trainer in (patched, stock):
        trainer.train_dataset = trainer.train_dataset.map(lambda row: {"chosen_ids": row["chosen_ids"][1:]})
    assert_same_logs(logs_of(patched), logs_of(stock))
    sets = {"scored": scored[4:], "edited": [scored[4], scored[5] | {"chosen": " x"}], "plain": ROWS[4:]}
    sets = {name: datasets.Dataset.from_list(rows) for name, rows in sets.items()}
    ours, theirs = ([v for k, v in each.evaluate(sets).items() if k.endswith("_loss")] for each in (patched, stock))
    assert len(ours) == 3
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert patched.ref_model is None

    patched.model.save_pretrained(tmp_path / "model")  # over the reference's checkpoint
    assert patched.evaluate(sets["scored"])["eval_loss"] == pytest.approx(theirs[0], abs=1e-4)
    for rows in (sets["edited"], sets["edited"].to_iterable_dataset()):
        with pytest.raises(ValueError, match=r"Row 1 of the eval data \(' x<eos>'\) has other tokens"):
            patched.evaluate(rows)


@pytest.mark.parametrize("record", ["kept", "removed"])
def test_rows_of_another_model(tmp_path, folder, scored, record):
    other = tiny(vocab_size=258, initializer_range=0.2)

    def trainer(rows=scored, reference=None):
        rows = rows if record == "kept" else [row | {"fastpref_logps": None} for row in rows]
        return trainer_of(tmp_path, rows, models=(load(folder), reference or copy.deepcopy(other)))

    for reference in (other, load(folder, rms_norm_eps=0.01)):
        with pytest.raises(ValueError, match=r"Row 0 of the train data .* not the trainer's reference.*'stored'"):
            fastpref.trl.patch(trainer(reference=reference))
    assert_untrained(fastpref.trl.patch(trainer(), reference="stored"))
    ignoring = fastpref.trl.patch(trainer(), reference="model")
    assert ignoring.evaluate()["eval_loss"] == pytest.approx(trainer().evaluate()["eval_loss"], abs=1e-4)
    with pytest.raises(ValueError, match=r"Row 1 of the train data .* is cut to the trainer's max_length"):
        fastpref.trl.patch(
            trainer_of(tmp_path, scored, max_length=30, models=(load(folder), other)), reference="stored"
        )


def test_the_same_model_in_another_form(tmp_path, folder, scored, caplog):
    (adapted := with_lora(load(folder))).save_pretrained(tmp_path / "adapter")
    rows, merged = scored_by(tmp_path / "adapter", ROWS), copy.deepcopy(adapted).merge_and_unload()
    policy = peft.PeftModel.from_pretrained(load(folder), tmp_path / "adapter", is_trainable=True)
    assert_untrained(fastpref.trl.patch(trainer_of(tmp_path, rows, models=(policy, None))))
    fresh = with_lora(load(folder), init_lora_weights=True)
    assert_untrained(fastpref.trl.patch(trainer_of(tmp_path, scored, models=(fresh, None))))
    fastpref.trl.patch(trainer_of(tmp_path, scored, dtype=torch.bfloat16))
    assert "fastpref:" not in caplog.text
    assert_untrained(fastpref.trl.patch(trainer_of(tmp_path, rows, models=(merged, copy.deepcopy(merged)))))
    assert_untrained(fastpref.trl.patch(trainer_of(tmp_path, scored_by(folder, ROWS, dtype="bfloat16"))))
    with pytest.raises(ValueError, match="it had other weights, an adapter"):
        fastpref.trl.patch(trainer_of(tmp_path, rows, lora={}))


def test_rows_of_format_1(tmp_path, folder):
    old = ROOT / "tests" / "stored" / "scored_rows_1"
    rows = hf.load_rows(old / "scored.jsonl")

    def patched(rows, other=old, stream=False, **options):
        return fastpref.trl.patch(trainer_of(tmp_path, rows, stream, models=(load(old), load(other))), **options)

    trainer = patched(rows[::-2])
    assert trainer.ref_model is None
    assert_untrained(trainer)
    assert_untrained(trainer, datasets.Dataset.from_list(rows[:3]))
    assert_untrained(patched([row | {"prompt": "Today. " + row["prompt"]} for row in rows]))
    assert_untrained(patched(rows, stream=True))
    trusting = trainer_of(tmp_path, rows, models=(load(old), load(folder)))
    trusting.eval_dataset = trusting.train_dataset
    assert_untrained(fastpref.trl.patch(trusting, reference="stored"))
    with pytest.raises(ValueError, match="only as a whole, unchanged file"):
        patched(rows[1:], folder, reference="stored")
    with pytest.raises(ValueError, match="'model', which is not the trainer's reference"):
        patched(rows, folder)


def test_what_cannot_be_right_is_refused(tmp_path, scored):
    with pytest.raises(ValueError, match=r"Row 0 of the train data .* format_version 3"):
        fastpref.trl.patch(trainer_of(tmp_path, [row | {"fastpref_logps": {"format_version": 3}} for row in scored]))
    with pytest.raises(ValueError, match="ld_alpha"):
        fastpref.trl.patch(trainer_of(tmp_path, scored, ld_alpha=0.5))
    with pytest.raises(ValueError, match="reference='stored' without"):
        fastpref.trl.patch(build("DPO", tmp_path), reference="stored")
    with pytest.raises(ValueError, match="has freed that model"):
        fastpref.trl.patch(fastpref.trl.patch(trainer_of(tmp_path, scored)), reference="model")
