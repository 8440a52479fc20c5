"""A checkpointed, packed step of a reward model under DDP and FSDP2, saved and opened again, against one process."""

import copy
import os
import sys
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fastpref
from fastpref import hf
from tests.support.helpers import assert_values

IDS = torch.tensor([[5, 6, 7, 1], [8, 9, 3, 1]])
PAIRS = [{"prompt_ids": [5 + i] * (9 + i), "chosen_ids": [7, 1], "rejected_ids": [8 + i, 9, 1]} for i in range(4)]


def step(model, pairs):
    fastpref.margin_ranking_loss(*model(hf.collate_pairs(pairs)).view(-1, 2).unbind(1)).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0).step()


def check(accelerator, base, *, lora, sharded):
    torch.manual_seed(0)
    single = hf.RewardModel(transformers.AutoModelForCausalLM.from_pretrained(base)).train()
    if lora:
        single = peft.get_peft_model(single, peft.LoraConfig(target_modules="all-linear", lora_alpha=20))
    (model := copy.deepcopy(single)).gradient_checkpointing_enable()
    folder, own = base.parent / f"saved-{lora}-{sharded}", PAIRS[accelerator.process_index :: 2]
    if sharded:
        fully_shard(model.reward_head, mesh=(mesh := init_device_mesh("cpu", (2,))))
        for module in (*model.backbone.layers, model):
            fully_shard(module, mesh=mesh)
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


if __name__ == "__main__":
    accelerator = accelerate.Accelerator(cpu=True)
    for lora in (False, True):
        for sharded in (False, True):
            check(accelerator, Path(sys.argv[1]), lora=lora, sharded=sharded)
    accelerator.wait_for_everyone()
    print("passed", flush=True)
    os._exit(0)  # gloo's threads sometimes abort the interpreter's shutdown
