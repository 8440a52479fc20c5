"""Packed steps in two processes on gloo, each checked against one-by-one passes. test_packing_ranks.py runs them."""

import copy
import os
import sys
import warnings
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from fastpref import hf
from fastpref.hf._compat import IS_VERSION_4
from tests.hf import test_carry as carrying
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import with_lora
from tests.support.packing import build, one_by_one, padded, random_rows
from tests.support.zero_3 import engine_for

ROLLOUTS = [[*range(10, 40), rollout, 7] for rollout in range(60, 66)]
EMPTY = tuple(torch.full((1, 3), value) for value in (0, -100, 0))
EVEN = (ids := torch.arange(16).view(2, 8)), ids, torch.ones_like(ids)
STEPS = [  # a batch for each rank, chosen so that each would lay its own out in another way
    (padded(random_rows(1, count=9, longest=14)), padded([[5, 6, 7]])),
    (EMPTY, padded(ROLLOUTS)),
    (padded(random_rows(2)), EVEN),
]


def shard(model, *, mixers=False):
    mesh = init_device_mesh("cpu", (2,))
    for module in reversed([*model.modules()]):
        name = type(module).__name__
        if name.endswith(("DecoderLayer", "Block")) or (mixers and name.endswith(("ShortConv", "DeltaNet"))):
            fully_shard(module, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def check(family, wrap, *, reentrant=None, lora=False):
    torch.manual_seed(0)
    single = with_lora(build(family), target_modules="all-linear") if lora else build(family)
    model, passes = copy.deepcopy(single), []
    if reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.get_input_embeddings().register_forward_pre_hook(lambda *unused: passes.append(1))
    wrapped = wrap(model)
    for batches in STEPS:
        single.zero_grad(), wrapped.zero_grad()
        expected = [one_by_one(single, *batch) for batch in batches]
        (sum(values.sum() for values in expected) / 2).backward()
        actual = hf.model_logprobs(wrapped, *batches[dist.get_rank()], pack=True)
        wrapped.backward(actual.sum()) if wrap is engine_for else actual.sum().backward()
        assert_values(actual, expected[dist.get_rank()], 1e-4)
        assert_gradient(gradient_of(wrapped), gradient_of(single), 1e-3)
        dist.all_gather_object(counts := [0, 0], len(passes))
        assert counts[0] == counts[1]
        if wrap is engine_for:
            wrapped.step()
        if wrap is not DistributedDataParallel and dist.get_rank() == 0:  # as a logger does, which brings a new trial
            model.base_model.register_forward_pre_hook(lambda *unused: None)


def check_carrying(family, wrap):
    """One rank's micro-batches share a prompt, and the other's share nothing."""
    torch.manual_seed(0)
    single, rank = carrying.long(family), dist.get_rank()
    wrapped = wrap(copy.deepcopy(single))
    works = [(carrying.PROMPTS[:1], carrying.GROUPS[:1]), ([[first] * 100 for first in (1, 2)], [[[3, 4]]] * 2)]
    true = sum(carrying.expected(single, *work) for work in works) / 2
    with hf.MicroBatches(wrapped, *works[rank], max_tokens=114) as step:
        for batch in step:
            carrying.loss_of(hf.group_logprobs(wrapped, batch), batch.indices).backward()
    assert_gradient(gradient_of(wrapped), true, 1e-3)


def gradient_of(model):
    def whole(weight):
        if hasattr(weight, "ds_id"):
            return sys.modules["deepspeed"].utils.safe_get_full_grad(weight)
        return weight.grad.full_tensor() if hasattr(weight.grad, "full_tensor") else weight.grad

    return torch.cat([whole(weight).flatten() for weight in model.parameters() if weight.requires_grad])


def ddp_and_fsdp2():
    for family in ("mistral", "lfm2", "qwen3_next", "bloom"):
        for wrap in (DistributedDataParallel, shard):
            print(family, wrap.__name__, flush=True)
            check(family, wrap)
            check(family, wrap, reentrant=False, lora=True)
    print("the others", flush=True)
    check("lfm2", lambda model: shard(model, mixers=True), reentrant=False)
    if not IS_VERSION_4:
        check("recurrent_gemma", lambda model: shard(model, mixers=True))  # whose mixers get whole rows
    check_carrying("qwen3_next", lambda model: shard(model, mixers=True))
    check("lfm2", DistributedDataParallel, reentrant=True)
    check("bloom", DistributedDataParallel, reentrant=True)
    check("mamba", DistributedDataParallel)


def under_zero_3():
    check("lfm2", engine_for)
    check("bloom", engine_for)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    globals()[sys.argv[1]]()
    dist.barrier()
    print("passed", flush=True)
    os._exit(0)  # gloo's threads may abort the interpreter's shutdown
