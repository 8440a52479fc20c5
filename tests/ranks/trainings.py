"""Whole trainings in two processes on a CPU: `torchrun --nproc-per-node 2 trainings.py FOLDER STRATEGY...`."""

import os
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import datasets
import pytest
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fastpref
from fastpref._serve import serve_trainer
from fastpref.hf._adapter import TALLY
from tests.ranks import scored_rows
from tests.support.trainers import LONG, ROWS, assert_same_logs, build, logs_of, with_system_prompt
from tests.support.zero_3 import skip_the_extension

ZERO_3 = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "zero_allow_untested_optimizer": True,
    **dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"), "auto"),
}
STRATEGIES = {
    "ddp": {},
    "fsdp2": {"fsdp": True, "fsdp_config": {"version": 2}},
    "zero3": {"deepspeed": ZERO_3, "use_cpu": False},
}


def let_accelerate_shard_on_a_cpu():
    """Accelerate selects FSDP and DeepSpeed only for accelerators, though both run on a CPU."""
    initialise = AcceleratorState.__init__

    def sharded(self, *arguments, fsdp_plugin=None, **keywords):
        initialise(self, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = sharded
    PartialState._prepare_backend = lambda *unused: ("gloo", DistributedType.MULTI_CPU)


def assert_sharded(trainer, strategy):
    for model in (trainer.model, trainer.ref_model):
        weight = next(p for name, p in model.named_parameters() if name.endswith("q_proj.weight"))
        if strategy == "zero3":
            assert weight.ds_tensor.numel() == weight.ds_numel // 2
    if strategy == "fsdp2":
        weight = next(trainer.model.model.layers.parameters())
        assert weight.to_local().numel() == weight.numel() // 2


def main(strategy, folder):
    def trainer(name, kind="DPO", **settings):
        unset_hf_deepspeed_config()  # or the last trainer's would shard the model that `build` is about to save
        return build(kind, folder / name, per_device_eval_batch_size=2, **STRATEGIES[strategy], **settings)

    def packed(name, kind="DPO", **settings):
        return fastpref.trl.patch(trainer(name, kind, **settings), pack=True)

    saving = {"save_strategy": "steps", "save_steps": 1, "per_device_train_batch_size": 1, "optim_args": "momentum=0.9"}
    stock = logs_of(trainer("stock", **saving))
    patched = packed("patched", **saving)
    assert_same_logs(logs_of(patched), stock)
    assert_sharded(patched, strategy)
    serve_trainer(served := trainer("resumed", **saving))  # as under `fastpref run`
    resumed = logs_of(served, str(folder / "patched" / "run" / "checkpoint-1"))
    last = served.state.log_history[2]
    assert last["fastpref/tokens_fed"] < last["fastpref/tokens_padded"]
    for step in (1, 2, 4):  # the two steps after the checkpoint, and the evaluation
        counts = {name: stock[step][name] for name in stock[step] if name.endswith("num_tokens")}  # TRL restarts it
        assert resumed[step] | counts == pytest.approx(stock[step], rel=2e-4, abs=2e-5)

    refused = trainer("refused", max_steps=1)
    refused.model.lm_head.register_forward_hook(lambda head, states, logits: logits.roll(1, -1))
    serve_trainer(refused)
    refused.train()
    assert "fastpref/tokens_fed" not in refused.state.log_history[0]

    unset_hf_deepspeed_config()
    rows = scored_rows.scored_rows(folder / "stock" / "model", folder)
    scored_rows.check(partial(trainer, "scored", **saving | {"save_strategy": "no"}), rows, stock)

    if torch.distributed.get_rank() == 0:  # ranks share what TRL precomputes through the data set's folder
        datasets.Dataset.from_list(ROWS).save_to_disk(folder / "rows")
    torch.distributed.barrier()
    precomputing = {"precompute_ref_log_probs": True, "rows": datasets.load_from_disk(folder / "rows")}
    others = {
        "ddp": [
            ("GRPO", {"rows": with_system_prompt("GRPO"), "model_changes": LONG, "entropy_coef": 0.1}),
            ("Reward", {}),
        ],
        "fsdp2": [("DPO", precomputing), ("Reward", {})],
        "zero3": [("DPO", precomputing)],
    }
    # The ranks' rows begin differently, so only one of them may have a prefix to store.
    mixed = datasets.concatenate_datasets([with_system_prompt("DPO").take(5), datasets.Dataset.from_list(ROWS[5:])])
    carrying = {"rows": mixed, "model_changes": LONG, "per_device_train_batch_size": 1}
    carrying |= {"gradient_accumulation_steps": 4}
    stock, fed = logs_of(trainer("stock carried", **carrying)), []
    for carry_mib in (0, 64):
        before, patched = TALLY.fed, fastpref.trl.patch(trainer("carried", **carrying), pack=True, carry_mib=carry_mib)
        assert_same_logs(logs_of(patched), [dict(entry) for entry in stock])
        torch.distributed.all_reduce(count := torch.tensor(TALLY.fed - before))
        fed.append(count)
    assert fed[1] < fed[0]

    for kind, settings in others[strategy]:
        stock = logs_of(trainer(f"stock {kind}", kind, **settings))
        assert_same_logs(logs_of(packed(f"patched {kind}", kind, **settings)), stock)


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    let_accelerate_shard_on_a_cpu()
    for strategy in sys.argv[2:]:
        if strategy == "zero3":
            skip_the_extension()
        with mock.patch.dict(os.environ):  # Accelerate keeps its choice there
            main(strategy, Path(sys.argv[1]) / strategy)
        print("passed", strategy, flush=True)
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads may abort while the interpreter shuts down
