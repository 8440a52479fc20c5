"""OpenRLHF without a GPU. As a script under `fastpref run`, it runs OpenRLHF's commands and records their logs."""

import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import einops
import torch
from transformers import modeling_flash_attention_utils as flash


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


def command(name, arguments):
    """What `openrlhf.cli.<name>` gives TensorBoard, in float32 and with the CPU wherever it names CUDA."""
    module = load("openrlhf.utils.deepspeed.deepspeed")
    strategy, mesh, board = module.DeepspeedStrategy, module.init_device_mesh, mock.Mock()
    configs = {name: in_float32(getattr(strategy, name)) for name in ("get_ds_train_config", "get_ds_eval_config")}
    sys.modules["torch.utils.tensorboard"] = board
    with (
        mock.patch.multiple(strategy, **configs),
        mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None),  # gloo needs no compiler
        mock.patch.object(module, "init_device_mesh", lambda device, *shape, **names: mesh("cpu", *shape, **names)),
        mock.patch.multiple(torch.cuda, set_device=mock.Mock(), synchronize=mock.Mock(), current_device=lambda: "cpu"),
        mock.patch.object(sys, "argv", [name, *arguments]),
    ):
        runpy.run_module(f"openrlhf.cli.{name}", run_name="__main__")
    logs = {}
    for (key, value, step), _ in board.SummaryWriter().add_scalar.call_args_list:
        logs.setdefault(step, {})[key] = value
    return list(logs.values())


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    actor, commands, results = load("openrlhf.models").Actor, json.loads(sys.argv[-1]), []
    for start, pack in [(actor.__init__.__wrapped__, ""), (actor.__init__, "0"), (actor.__init__, "1")]:  # stock first
        os.environ["PYTHON_FASTPREF_PACK"] = pack
        with mock.patch.multiple(actor, __init__=start, forward=actor.forward):
            results.append({name: command(name, arguments) for name, arguments in commands.items()})
    if torch.distributed.get_rank() == 0:
        Path(sys.argv[-2]).write_text(json.dumps(results), encoding="utf-8")
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can outlive the group, and then sometimes abort the interpreter's shutdown
