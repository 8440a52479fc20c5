"""Prefixes that a patched trainer carries across its micro-batches, against the stock trainer."""

import pytest
import torch
import transformers

import fastpref
from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from fastpref.hf._adapter import TALLY
from tests.support.helpers import assert_values
from tests.support.models import tiny
from tests.support.trainers import LONG, assert_same_logs, build, logs_of, with_system_prompt

pytestmark = pytest.mark.slow
SYSTEM = 50  # tokens
ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4}
ROLLOUTS = ONE_ROW | {"num_generations": 4}


def trainer_of(kind, folder, **settings):
    return build(kind, folder, rows=with_system_prompt(kind), model_changes=LONG, **settings)


def assert_same_weights(patched, stock):
    for ours, theirs in zip(patched.model.parameters(), stock.model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def prefixes_fed(trainer):
    """For each optimiser step, how often each model was fed the system prompt."""
    counts = []

    class Count(transformers.TrainerCallback):
        def on_step_begin(self, *unused, **others):
            counts.append({})

    def note(layer, inputs):
        ids, training = inputs[0], trainer.model.training and trainer.is_in_train
        if counts and training and ids.shape[1] >= SYSTEM and ids[0, :6].tolist() == start:
            adapted = not any(getattr(x, "_disable_adapters", False) for x in trainer.model.modules())
            counts[-1][layer, adapted] = counts[-1].get((layer, adapted), 0) + len(ids)

    start = byte_tokenizer().encode("Answer")
    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        model.get_input_embeddings().register_forward_pre_hook(note)
    trainer.add_callback(Count())
    return counts


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", ONE_ROW),
        ("DPO", ONE_ROW | {"lora": {}, "loss_type": ["sigmoid", "sft"]}),
        ("KTO", {"gradient_accumulation_steps": 4}),
        ("SFT", ONE_ROW | {"completion_only_loss": False}),
        ("Reward", ONE_ROW),
    ],
    ids=str,
)
def test_a_system_prompt_runs_at_most_twice_in_a_step(tmp_path, kind, settings):
    stock = logs_of(trainer_of(kind, tmp_path, **settings))
    counts = prefixes_fed(patched := fastpref.trl.patch(trainer_of(kind, tmp_path, **settings), pack=True))
    assert_same_logs(logs_of(patched), stock)
    assert [max(step.values()) for step in counts] == [2, 2, 2]
    assert all(min(step.values()) == (1 if kind in ("DPO", "KTO") else 2) for step in counts)  # a reference's, once


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("GRPO", ROLLOUTS | {"gradient_accumulation_steps": 8, "lora": {}}),
        ("GRPO", ROLLOUTS | {"loss_type": "bnpo", "entropy_coef": 0.1, "per_device_train_batch_size": 2}),
        ("GRPO", ROLLOUTS | {"top_entropy_quantile": 0.5, "num_iterations": 2, "steps_per_generation": 8}),
        ("RLOO", ROLLOUTS | {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    ],
    ids=str,
)
def test_rollouts_carry_their_prompt(tmp_path, kind, settings):
    stock = trainer_of(kind, tmp_path, **settings)
    stock_logs = logs_of(stock)
    patched, fed, padded = (
        fastpref.trl.patch(trainer_of(kind, tmp_path, **settings), pack=True),
        TALLY.fed,
        TALLY.padded,
    )
    assert_same_logs(logs_of(patched), stock_logs)
    assert TALLY.fed - fed < 0.5 * (TALLY.padded - padded)
    assert_same_weights(patched, stock)


def test_a_scaled_loss_and_an_interrupted_run(tmp_path):
    def trainer():
        built = trainer_of("SFT", tmp_path, max_grad_norm=0.0, **ONE_ROW)
        built.accelerator.backward = lambda loss, **others: (1024 * loss).backward()  # as float16 training does
        built.args.learning_rate /= 1024
        return built

    class Interrupt(transformers.TrainerCallback):
        def on_substep_end(self, *unused, **others):
            raise KeyboardInterrupt

    patched = fastpref.trl.patch(trainer(), pack=True)
    patched.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        patched.train()
    assert patched._fastpref_steps._step is None
    patched.remove_callback(Interrupt)
    patched.train(), (stock := trainer()).train()
    assert_same_weights(patched, stock)


def test_scorers_carry_a_prompt_when_its_group_exceeds_their_budget():
    model, tokenizer, prompt = tiny(vocab_size=258, **LONG), byte_tokenizer(), "Name a colour. " * 6
    texts = [f"<answer>{word}</answer>" for word in ("red", "tan", "sky", "ash")]
    reward_model = hf.RewardModel(tiny(vocab_size=258, **LONG))
    torch.nn.init.normal_(reward_model.reward_head.weight)

    def rewards(budget):
        before = TALLY.fed
        found = fastpref.trl.ModelReward(reward_model, tokenizer, batch_tokens=budget)([prompt] * 4, texts)
        return torch.tensor(found), TALLY.fed - before

    def probabilities(budget):
        scorer = hf.RLPRScorer(model, tokenizer, mode="R1_nothink", batch_tokens=budget)
        scorer.baselines([prompt], ["red"])
        before = TALLY.fed
        return scorer([prompt], [[f"{i} {text}" for i, text in enumerate(texts)]], ["red"]).rewards, TALLY.fed - before

    for score in (rewards, probabilities):
        (whole, once), (apart, fed) = score(999), score(1)
        assert_values(apart, whole, 1e-4)
        assert fed == once
