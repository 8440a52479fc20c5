"""OpenRLHF without a GPU. As a script, it runs OpenRLHF's own training commands and records what they log."""

import importlib
import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import einops
import torch
from transformers import modeling_flash_attention_utils as flash

from tests.project.test_docs import blocks
from tests.support.helpers import ROOT


def load(name):
    """Import a module of OpenRLHF, which imports FlashAttention and vLLM. It runs only the former's padding helpers."""
    padding = SimpleNamespace(
        unpad_input=flash._unpad_input,
        pad_input=flash._pad_input,
        index_first_axis=lambda tensor, indices: tensor[indices],
        rearrange=einops.rearrange,
    )
    importlib.import_module("deepspeed")  # first, so that it finds none of the stand-ins
    stand_ins = {"flash_attn.bert_padding": padding}
    stand_ins |= dict.fromkeys(["flash_attn.utils.distributed", "openrlhf.trainer.ray.vllm_engine"], mock.Mock())
    sys.modules.update(stand_ins)
    return importlib.import_module(name)


def in_float32(configure):
    def configured(*arguments, **options):
        config = configure(*arguments, **options) | {"bf16": {"enabled": False}}
        config.get("optimizer", {}).get("params", {})["torch_adam"] = True  # DeepSpeed's own would be compiled
        return config

    return configured


def command(script, name, arguments):
    """The logs of the manual's script on `openrlhf.cli.<name>`, in float32 and with the CPU wherever it names CUDA."""
    module = load("openrlhf.utils.deepspeed.deepspeed")
    strategy, mesh, logs = module.DeepspeedStrategy, module.init_device_mesh, []
    configs = {name: in_float32(getattr(strategy, name)) for name in ("get_ds_train_config", "get_ds_eval_config")}
    reduce = strategy.all_reduce

    def recording(self, data, op="mean"):
        reduced = reduce(self, data, op)
        logs.extend([reduced] if isinstance(data, dict) else [])
        return reduced

    with (
        mock.patch.multiple(strategy, all_reduce=recording, **configs),
        mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None),  # gloo needs no compiler
        mock.patch.object(module, "init_device_mesh", lambda device, *shape, **names: mesh("cpu", *shape, **names)),
        mock.patch.multiple(torch.cuda, set_device=mock.Mock(), synchronize=mock.Mock(), current_device=lambda: "cpu"),
        mock.patch.object(sys, "argv", [name, *arguments]),
    ):
        exec(script.replace("train_dpo", name), {})
    return logs


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    (packed,) = (block for block in blocks(ROOT / "docs" / "integrations.md") if block.startswith("# deepspeed"))
    before, after = packed.split(patching := "fastpref.openrlhf.patch(Actor, pack=True)")
    scripts, commands = [before + after, before + patching.replace("True", "False") + after, packed], sys.argv[2]
    results = [{name: command(script, name, rest) for name, rest in json.loads(commands).items()} for script in scripts]
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(results), encoding="utf-8")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can outlive the group, and then sometimes abort the interpreter's shutdown
