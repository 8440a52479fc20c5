"""RLPR's reward and filter inside TRL's trainers."""

import importlib.util
import math
from functools import partial

import pytest
import torch

import fastpref
from fastpref import hf
from tests.support.forks import two_ranks
from tests.support.rlpr import (
    assert_baselines_resume,
    assert_same_update,
    baselines_of,
    by_prompt,
    response,
    rlpr_reward,
    scripted,
    strict_filter,
    trained,
    with_bos,
)

pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.slow
CHAT = [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize("kind", ["GRPO", "RLOO"])
@pytest.mark.parametrize(
    ("prompt", "settings", "seen"),
    [
        ("Q: ", {}, "<bos>Q: "),
        ("<bos>Q: ", {}, "<bos><bos>Q: "),
        (CHAT, {"chat_template_kwargs": {"hint": "<think>"}}, "<bos>user: Q\nassistant: <think>"),
    ],
    ids=str,
)
def test_the_reward_sees_the_trainer_s_tokens_and_temperature(tmp_path, kind, prompt, settings, seen):
    trainer = scripted(tmp_path, [prompt] * 2, rlpr_reward, kind=kind, temperature=0.7, **settings)
    encode, expected = partial(with_bos().encode, add_special_tokens=False), 0
    for rollout in range(2):
        ids = torch.tensor([encode(seen + response(rollout, len(encode(seen))).partition("7")[0] + " 7")])
        expected += (trainer.model(ids).logits[0, -2] / 0.7).softmax(0)[ids[0, -1]].item() / 2
    trainer.train()
    log = trainer.state.log_history[0]
    assert (log["rlpr/probability"], log["rlpr/scorable"]) == pytest.approx((expected, 1), rel=1e-4)


def test_the_reward_is_the_scorer_s_even_for_part_of_a_group(tmp_path):
    trainer, tokenizer = scripted(tmp_path, ["Q"], rlpr_reward), with_bos()
    prompts, references = ["One?", "Two?", "Two?"], ["1", "2", "2"]
    texts = ["<answer>1</answer>", "no tags", "So <answer> 3"]
    ids, logs = tokenizer(texts, add_special_tokens=False).input_ids, {}
    found = trainer.reward_funcs[0](prompts, ids, logs.__setitem__, reference=references)
    scorer = hf.RLPRScorer(trainer.model, tokenizer, mode="R1_nothink")
    assert found == pytest.approx(scorer(prompts, [[text] for text in texts], references).rewards[:, 0].tolist())
    assert (logs["rlpr/scorable"], logs["rlpr/format_ok"]) == pytest.approx((2 / 3, 1 / 3))


def test_a_rollout_function_gives_its_own_prompt_tokens(tmp_path):
    def probability(**extra):
        trainer = scripted(tmp_path, ["Q"] * 2, rlpr_reward)
        rollouts = {"prompt_ids": [[5, 6]] * 4, "completion_ids": [with_bos().encode("<answer>")[1:]] * 4}
        trainer.rollout_func = lambda prompts, trainer: rollouts | {"logprobs": None} | extra
        scorer = hf.RLPRScorer(trainer.model, with_bos(), mode="R1_nothink")
        expected = scorer([[5, 6]], [["<answer>"]], ["7"]).probability.item()
        trainer.train()
        return trainer.state.log_history[0]["rlpr/probability"] / expected

    assert probability(prompt_token_ids=[[5, 6]] * 4) == pytest.approx(1)
    with pytest.raises(ValueError, match="prompt_token_ids"):
        probability()


def test_another_temperature_is_refused(tmp_path):
    def with_baselines(model, tokenizer):
        (scorer := hf.RLPRScorer(model, tokenizer)).baselines(["Q"], ["7"])
        return fastpref.trl.RLPRReward(scorer)

    for reward in (partial(rlpr_reward, temperature=1.0), with_baselines):
        with pytest.raises(ValueError, match=r"temperature=1\.0, but the responses were sampled at 0\.7"):
            scripted(tmp_path, ["Q"] * 2, reward, temperature=0.7).train()


def test_baselines_are_saved_with_the_checkpoint(tmp_path):
    assert_baselines_resume(tmp_path)


CHATS = [[{"role": "user", "content": text}] for text in ("A", "Be", "Cee", "Deed", "Unseen")]


@pytest.mark.parametrize("options", [{}, {"stream": True}, {"stream": True, "lora": True, "kind": "RLOO"}], ids=str)
def test_baselines_come_from_the_initial_weights(tmp_path, options):
    shared = {"temperature": 0.7, "chat_template_kwargs": {"hint": "!"}}
    trainer = scripted(tmp_path, CHATS[:4], rlpr_reward, max_steps=2, learning_rate=1.0, **shared, **options)
    expected = hf.RLPRScorer(trainer.model, with_bos(), **shared).baselines(CHATS, ["7"] * 5).tolist()
    trainer.eval_dataset = None
    trainer.train()
    trainer.evaluate(datasets.Dataset.from_list([{"prompt": CHATS[4], "reference": "7"}]))
    assert sorted(baselines_of(trainer).values()) == pytest.approx(sorted(expected), rel=1e-5)
    later = hf.RLPRScorer(trainer.model, with_bos(), **shared).baselines(CHATS, ["7"] * 5).tolist()
    assert later != pytest.approx(expected, rel=5e-4)


def test_a_resumed_stream_needs_the_initial_weights(tmp_path):
    def build():
        trainer = scripted(
            tmp_path, CHATS[:4], rlpr_reward, stream=True, max_steps=2, save_strategy="steps", save_steps=1
        )
        trainer.eval_dataset = None
        return trainer

    (whole := build()).train()
    with pytest.raises(ValueError, match=r"initial weights.*precompute_baselines"):
        build().train(checkpoint := str(tmp_path / "run" / "checkpoint-1"))
    (resumed := build()).reward_funcs[0].precompute_baselines(resumed)
    resumed.train(checkpoint)
    assert baselines_of(resumed) == pytest.approx(baselines_of(whole), rel=1e-5)


def with_a_moved_reference(trainer):
    """So that the KL term has a gradient in the first step."""
    if trainer.ref_model is not None:
        trainer.ref_model.lm_head.weight.data *= 1.5
    return trainer


ALL_TERMS = {"entropy_coef": 0.1, "beta": 0.1}


@pytest.mark.parametrize(
    ("settings", "patch"),
    [
        (ALL_TERMS, {}),
        ({"num_iterations": 2, "max_steps": 2}, {"pack": True}),
        (ALL_TERMS | {"loss_type": "grpo", "scale_rewards": "batch"}, None),
        (ALL_TERMS | {"loss_type": "dr_grpo"}, {"pack": True}),
        ({"loss_type": "sapo"}, None),
        ({"kind": "RLOO", "beta": 0.1}, {"pack": True}),
        ({"kind": "RLOO", "normalize_advantages": True}, None),
    ],
    ids=str,
)
def test_a_dropped_prompt_has_no_part_in_the_update(tmp_path, settings, patch):
    trainer = with_a_moved_reference(scripted(tmp_path, ["flat", "Be"], by_prompt, **settings))
    alone = with_a_moved_reference(scripted(tmp_path, ["Be"], by_prompt, per_device_train_batch_size=2, **settings))
    if patch is not None:
        fastpref.trl.patch(trainer, **patch)
    assert_same_update(fastpref.trl.filter_prompts(trainer, strict_filter()), alone)
    log = trainer.state.log_history[0]
    assert (log["rlpr/kept"], log["reward"], log["frac_reward_zero_std"]) == pytest.approx((0.5, 0.525, 0))
    assert log["reward_std"] == pytest.approx(torch.tensor([0.5, 0.6, 0, 1]).std().item())


@pytest.mark.parametrize(
    ("pack", "settings"),
    [(False, {"entropy_coef": 0.1}), (True, {}), (True, {"loss_type": "grpo"}), (False, {"kind": "RLOO"})],
    ids=str,
)
def test_a_micro_batch_of_dropped_rows_changes_neither_the_update_nor_the_entropy(tmp_path, pack, settings):
    sizes = {"per_device_train_batch_size": 2, "beta": 0.1} | settings
    trainer = scripted(tmp_path, ["flat", "Be", "flat too"], by_prompt, gradient_accumulation_steps=3, **sizes)
    fastpref.trl.patch(fastpref.trl.filter_prompts(with_a_moved_reference(trainer), strict_filter()), pack=pack)
    assert_same_update(trainer, alone := with_a_moved_reference(scripted(tmp_path, ["Be"], by_prompt, **sizes)))
    assert trainer.state.log_history[0]["entropy"] == pytest.approx(alone.state.log_history[0]["entropy"], rel=1e-5)


def test_a_router_s_loss_does_not_depend_on_what_was_dropped(tmp_path):
    settings = {"family": "mixtral", "router_aux_loss_coef": 1.0}
    trainers = (scripted(tmp_path, [dropped, "Be"], by_prompt, **settings) for dropped in ("flat:", "a flat one:"))
    assert_same_update(*(fastpref.trl.filter_prompts(with_a_moved_reference(t), strict_filter()) for t in trainers))


@pytest.mark.parametrize("scaled", [False, True], ids=["packed", "with float16's loss scaling"])
def test_a_step_that_keeps_nothing_leaves_the_weights_alone(tmp_path, scaled):
    def run(steps):
        settings = {"optim": "adamw_torch", "weight_decay": 0.1, "entropy_coef": 0.1, "beta": 0.1}
        trainer = scripted(tmp_path, ["A", "Be", "flat", "flat too"], by_prompt, max_steps=steps, **settings)
        if scaled:
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1.0)
        else:
            fastpref.trl.patch(trainer, pack=True)
        return trained(fastpref.trl.filter_prompts(trainer, strict_filter())), trainer.state.log_history[steps - 1]

    (first, _), (second, log) = run(1), run(2)
    assert torch.equal(first, second)
    assert (log["rlpr/kept"], log["grad_norm"], log["reward"]) == pytest.approx((0, 0, 0.55))
    assert log["reward_std"] > 0
    assert "entropy" not in log


@pytest.mark.parametrize(
    "settings", [{"entropy_coef": 0.1, "beta": 0.1, "scale_rewards": "batch"}, {"kind": "RLOO"}], ids=str
)
def test_resampling_fills_the_batch(tmp_path, settings):
    trainer = with_a_moved_reference(scripted(tmp_path, ["flat", "Be", "a longer one"], by_prompt, **settings))
    loader = trainer.get_train_dataloader()
    trainer.get_train_dataloader = lambda: loader
    trainer.train_dataset = trainer.train_dataset.select([0, 2])  # so that only one prompt can fill the place
    fastpref.trl.filter_prompts(trainer, strict_filter(), max_rounds=3)
    plain = with_a_moved_reference(scripted(tmp_path, ["a longer one", "Be"], by_prompt, **settings))
    assert_same_update(trainer, plain)


def test_resampling_stops_after_max_rounds(tmp_path):
    trainer = scripted(tmp_path, ["flat", "flat too"], by_prompt)
    fastpref.trl.filter_prompts(trainer, fastpref.StdFilter())
    fastpref.trl.filter_prompts(trainer, std_filter := strict_filter(), max_rounds=3).train()
    log = trainer.state.log_history[0]
    assert (log["rlpr/rounds"], log["rlpr/filled"], log["rlpr/kept"], log["grad_norm"]) == (3, 0, 0, 0)
    assert trainer.evaluate()["eval_reward"] == pytest.approx(0.55)
    assert std_filter.state_dict()["step"] == 21


def test_a_reward_of_none_is_left_out_of_the_deviation(tmp_path):
    def reward(**others):
        return [0.9, 0.9, None, 0.9, 0.1, 0.9, 0.1, 0.9]

    trainer = scripted(tmp_path, ["A", "Be"], lambda *_: reward, num_generations=4, per_device_train_batch_size=8)
    (std_filter := strict_filter()).decay = 0
    fastpref.trl.filter_prompts(trainer, std_filter).train()
    assert trainer.state.log_history[0]["rlpr/kept"] == 0.5
    assert std_filter.threshold == pytest.approx(math.sqrt(0.64 / 3) / 2)


def test_the_filter_resumes(tmp_path):
    def run(resume=None):
        std_filter = fastpref.StdFilter(scale=100, ema_start=1, filter_start=3)
        trainer = scripted(tmp_path, ["A", "Be"], by_prompt, max_steps=3, save_strategy="steps", save_steps=2)
        fastpref.trl.filter_prompts(fastpref.trl.patch(trainer), std_filter).train(resume)
        return [entry["rlpr/kept"] for entry in trainer.state.log_history[:3]], std_filter.state_dict()

    whole = run()
    assert whole[0] == [1, 1, 0]
    assert run(str(tmp_path / "run" / "checkpoint-2")) == whole


def test_two_processes(tmp_path):
    strategies = ["fsdp2", *(["zero3"] if importlib.util.find_spec("deepspeed") else [])]
    assert two_ranks("tests/ranks/rlpr.py", tmp_path, *strategies).count("passed") == 2
