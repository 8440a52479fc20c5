"""A checkpointed, packed step of a reward model under DDP, FSDP2 and ZeRO-3, saved and opened again."""

import copy
import os
import sys
from pathlib import Path
from unittest import mock

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fastpref
from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from tests.hf.test_reward_life import Ranker
from tests.ranks.trainings import STRATEGIES, let_accelerate_shard_on_a_cpu
from tests.support.helpers import assert_values
from tests.support.zero_3 import skip_the_extension

IDS = torch.tensor([[5, 6, 7, 1], [8, 9, 3, 1]])
PAIRS = [{"prompt_ids": [5 + i] * (9 + i), "chosen_ids": [7, 1], "rejected_ids": [8 + i, 9, 1]} for i in range(4)]


def step(model, pairs):
    fastpref.margin_ranking_loss(*model(hf.collate_pairs(pairs)).view(-1, 2).unbind(1)).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()


def build(base, lora):
    torch.manual_seed(0)
    model = hf.RewardModel(transformers.AutoModelForCausalLM.from_pretrained(base)).train()
    return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=20)) if lora else model


def check(accelerator, base, *, lora, sharded):
    single = build(base, lora)
    (model := copy.deepcopy(single)).gradient_checkpointing_enable()
    folder, own = base.parent / f"saved-{lora}-{sharded}", PAIRS[accelerator.process_index :: 2]
    if sharded:
        fully_shard(model.reward_head, mesh=(mesh := init_device_mesh("cpu", (2,))))
        for module in (*model.backbone.layers, model):
            fully_shard(module, mesh=mesh)
        prompts = ["A", "Be" * 9][: accelerator.process_index + 1]  # so that the ranks need one pass and two
        found, true = (fastpref.trl.ModelReward(each, byte_tokenizer(), batch_tokens=9) for each in (model, single))
        assert found(prompts, prompts) == pytest.approx(true(prompts, prompts), rel=1e-4)
        step(model, own)
        with pytest.raises(ValueError, match="sharded"):
            (model.get_base_model() if lora else model).save_pretrained(folder)
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        if accelerator.is_main_process:
            folder.mkdir()
            save_file(state, folder / "model.safetensors")
    else:
        step(model := accelerator.prepare(model), own)
        accelerator.save_model(model, folder)
    accelerator.wait_for_everyone()
    step(single, PAIRS)
    assert_values(hf.RewardModel.from_pretrained(folder, config=base)(IDS), single(IDS))


def under_trainer(base, folder, strategy, *, lora):
    unset_hf_deepspeed_config()
    step(single := build(base, lora), PAIRS)
    model, settings = build(base, lora), copy.deepcopy(strategy)
    if "deepspeed" in settings:
        settings["deepspeed"]["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = True
    settings = {"use_cpu": True, "remove_unused_columns": False, "report_to": [], "save_strategy": "no"} | settings
    settings |= {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "per_device_train_batch_size": 2}
    arguments = transformers.TrainingArguments(folder, max_steps=1, disable_tqdm=True, **settings)
    trainer = Ranker(model, arguments, lambda rows: {"pairs": hf.collate_pairs(rows)}, PAIRS)
    trainer.train()
    assert any(hasattr(x, "ds_id") or hasattr(x, "placements") for x in trainer.model.parameters())
    trainer.save_model(folder)
    torch.distributed.barrier()
    assert_values(hf.RewardModel.from_pretrained(folder, config=base)(IDS), single(IDS))


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    let_accelerate_shard_on_a_cpu()
    accelerator = accelerate.Accelerator(cpu=True)
    for lora in (False, True):
        for sharded in (False, True):
            check(accelerator, Path(sys.argv[1]), lora=lora, sharded=sharded)
    for name in sys.argv[2:]:
        if name == "zero3":
            skip_the_extension()
        for lora in (False, True):
            with mock.patch.dict(os.environ):  # Accelerate keeps its choice there
                under_trainer(base := Path(sys.argv[1]), base.parent / f"{name}-{lora}", STRATEGIES[name], lora=lora)
    torch.distributed.barrier()
    print("passed", flush=True)
    os._exit(0)  # gloo's threads sometimes abort the interpreter's shutdown
