"""RLPR and `ModelReward` on TRL's trainers in two processes: `torchrun rlpr.py FOLDER STRATEGY...`."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import fastpref
from fastpref import hf
from tests.ranks.trainings import STRATEGIES, let_accelerate_shard_on_a_cpu
from tests.support.rlpr import (
    assert_baselines_resume,
    assert_same_update,
    baselines_of,
    by_prompt,
    rlpr_reward,
    scripted,
    strict_filter,
    trained,
    with_bos,
)
from tests.support.zero_3 import skip_the_extension


def data_parallel(folder):
    assert_baselines_resume(folder / "resume", per_device_train_batch_size=2)

    # Three groups of two lie over two ranks of three rows, so one group is split between them.
    sizes = {"per_device_train_batch_size": 3}
    trainer = scripted(folder / "filled", ["flat", "flat too", "Cee", "Dee"], by_prompt, **sizes)
    fastpref.trl.filter_prompts(fastpref.trl.patch(trainer), strict_filter(), max_rounds=5)
    generate, batches = trainer._generate_and_score_completions, []
    trainer._generate_and_score_completions = lambda rows: batches.append(generate(rows)) or batches[-1]
    found = trained(trainer)
    ids, mask = batches[0]["prompt_ids"], batches[0]["prompt_mask"].bool()
    texts = [with_bos().decode(row[keep], skip_special_tokens=True) for row, keep in zip(ids, mask, strict=True)]
    torch.distributed.all_gather_object(everyone := [None, None], texts)
    prompts = everyone[0] + everyone[1]
    assert prompts[0::2] == prompts[1::2]
    assert set(prompts) <= {"Cee", "Dee"}
    torch.testing.assert_close(found, trained(scripted(folder / "plain", prompts[0::2], by_prompt, **sizes)))

    # Rank 0 holds only a dropped prompt.
    trainer = scripted(folder / "idle", ["flat", "Be"], by_prompt, per_device_train_batch_size=2)
    plain = scripted(folder / "alone", ["Be"], by_prompt, per_device_train_batch_size=1)
    assert_same_update(fastpref.trl.filter_prompts(trainer, strict_filter()), plain)


def rewarded(folder, lora, **strategy):
    """The logs and baselines of two steps, in which the ranks need different numbers of passes."""

    def rewards(model, tokenizer):
        # Under ZeRO-3, this is loaded sharded.
        judge = transformers.AutoModelForSequenceClassification.from_pretrained(model.name_or_path, num_labels=1)
        judge = hf.RewardModel(judge)
        judge.reward_head.weight.data = torch.linspace(-1, 1, 32)[None]
        return [
            rlpr_reward(model, tokenizer, batch_tokens=40),
            fastpref.trl.ModelReward(judge, tokenizer, batch_tokens=40),
        ]

    settings = {"per_device_train_batch_size": 2, "max_steps": 2, "lora": lora}
    trainer = scripted(folder, ["A", "Be" * 12, "Cee" * 8, "D"], rewards, **settings, **strategy)
    fastpref.trl.filter_prompts(fastpref.trl.patch(trainer, pack=True), fastpref.StdFilter()).train()
    weight = next(x for name, x in trainer.model.named_parameters() if "layers" in name)
    assert bool(strategy) == (hasattr(weight, "ds_id") or hasattr(weight, "placements"))
    names = "rlpr/probability", "rewards/reward_model/mean", "grad_norm"
    return [entry[name] for entry in trainer.state.log_history[:2] for name in names], baselines_of(trainer)


def sharded(folder, strategy, expected):
    for lora, true in expected.items():
        for found, values in zip(rewarded(folder / f"{lora}", lora, **strategy), true, strict=True):
            assert found == pytest.approx(values, rel=2e-4)

    # The second step keeps no prompt, so the third finds the weights that a run without that step has.
    def last_norm(name, prompts):
        settings = {"per_device_train_batch_size": 1, "max_steps": len(prompts), "optim_args": "momentum=0.9"}
        trainer = scripted(folder / name, prompts, by_prompt, **settings, **strategy)
        fastpref.trl.filter_prompts(trainer, strict_filter()).train()
        return trainer.state.log_history[len(prompts) - 1]["grad_norm"]

    assert last_norm("three", ["A", "flat", "Be"]) == pytest.approx(last_norm("two", ["A", "Be"]), rel=1e-6)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    let_accelerate_shard_on_a_cpu()
    data_parallel(folder := Path(sys.argv[1]))
    expected = {lora: rewarded(folder / f"whole {lora}", lora) for lora in (False, True)}
    for name in sys.argv[2:]:
        if name == "zero3":
            skip_the_extension()
        with mock.patch.dict(os.environ):  # Accelerate keeps its choice there
            sharded(folder / name, STRATEGIES[name], expected)
    torch.distributed.barrier()
    print("passed", flush=True)
    os._exit(0)  # gloo can abort while the interpreter shuts down
