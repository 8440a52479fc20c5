"""A policy and a reference in two processes on gloo: `torchrun --nproc-per-node 2 two_models.py FOLDER STRATEGY...`."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fastpref
from fastpref import hf
from tests.ranks.models import shard
from tests.ranks.trainings import STRATEGIES, let_accelerate_shard_on_a_cpu
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import V, tiny, with_lora
from tests.support.own_losses import assert_same_logs, build, logs_of
from tests.support.zero_3 import engine_for


def losses(model, teacher, rank):
    """Rank 1 has other lengths, and at last nothing to score. In so small a workspace, backward scans again."""
    ids = torch.randint(2, V, (4, 8 + rank), generator=torch.Generator().manual_seed(rank))
    ids[2:, :3] = ids[:2, :3]
    small = {"workspace_mib": 0.03, "pack": True}
    yield hf.model_divergence_loss(model, teacher, ids, ids, lambda t: t.divergence.sum(), kind="jsd", **small).loss
    found = hf.model_divergence(model, teacher, ids, ids, **small)
    yield (found.divergence - found.logprobs).sum()
    top = hf.model_topk_logprobs(teacher or model, ids, ids.masked_fill(torch.tensor(rank == 1), -100), k=3)
    yield (hf.model_gather_logprobs(model, ids, top.ids) * top.logprobs.exp()).sum()


def through_models(strategy):
    wrap = {"ddp": DistributedDataParallel, "fsdp2": lambda model: shard(model, own_head=True), "zero3": engine_for}[
        strategy
    ]
    for lora in (False, True):
        torch.manual_seed(0)
        single, teacher = (with_lora(tiny()), None) if lora else (tiny(), tiny("granite", hidden_size=48))
        model, ref = copy.deepcopy(single.train()), teacher and wrap(copy.deepcopy(teacher))
        if lora and strategy == "fsdp2":
            wrap(model.base_model.model)
        else:
            model = wrap(model)
        for loss, *expected in zip(
            losses(model, ref, dist.get_rank()), *(losses(single, teacher, r) for r in (0, 1)), strict=True
        ):
            single.zero_grad(), (sum(expected) / 2).backward()
            assert_values(loss, expected[dist.get_rank()])
            model.backward(loss) if strategy == "zero3" else loss.backward()
            for ours, theirs in zip(model.parameters(), single.parameters(), strict=True):
                if theirs.requires_grad:
                    assert_gradient(gradient_of(ours), theirs.grad, 1e-4)
            model.step() if strategy == "zero3" else model.zero_grad()


def gradient_of(weight):
    if hasattr(weight, "ds_id"):
        return sys.modules["deepspeed"].utils.safe_get_full_grad(weight)
    return weight.grad.full_tensor() if hasattr(weight.grad, "full_tensor") else weight.grad


def distillation(strategy, folder):
    def trainer():
        unset_hf_deepspeed_config()  # or the last trainer's would shard the models as they are made
        return build("Distillation", folder, max_steps=2, gradient_accumulation_steps=1, **STRATEGIES[strategy])

    stock = logs_of(trainer())
    assert_same_logs(logs_of(fastpref.trl.patch(trainer(), pack=True)), stock, packed=True)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=300))
    let_accelerate_shard_on_a_cpu()
    for strategy in sys.argv[2:]:
        through_models(strategy)
        with mock.patch.dict(os.environ):  # Accelerate keeps its choice there
            distillation(strategy, Path(sys.argv[1]))
        print("passed", strategy, flush=True)
    dist.barrier()
    os._exit(0)  # gloo's threads may abort while the interpreter shuts down
