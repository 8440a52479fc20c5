"""Scenarios for two processes on gloo, each checked against the result of one. test_distributed.py runs them."""

import copy
import os
import sys
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import fastpref
from fastpref import hf, reference
from fastpref._tools.tiny import byte_tokenizer
from fastpref._tools.verify.cases import schedules_run
from tests.support.helpers import assert_gradient, assert_values, problem
from tests.support.models import V, tiny, with_lora
from tests.support.zero_3 import engine_for

CALLS = ("stats", "pairs", "loss", "packed loss", "support")
WORKSPACE_MIB = 0.02  # holds one pair's exponentials, but not two


def shard(model, own_head=False, **options):
    mesh = init_device_mesh("cpu", (2,))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh, **options)
    if own_head:
        tied = model.lm_head.weight is model.model.embed_tokens.weight
        fully_shard([model.model.embed_tokens, model.lm_head] if tied else model.lm_head, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def loss_on(model, rank, call, idle):
    """Rank 1 has other lengths than rank 0, or nothing to score."""
    ids = torch.randint(2, V, (4, 8 + rank), generator=torch.Generator().manual_seed(rank))
    ids[2:, :3] = ids[:2, :3]
    labels = ids * 0 - 100 if idle and rank else ids

    def loss_fn(logprobs, entropy):
        return fastpref.dpo_loss(*logprobs.sum(1).chunk(2)).loss + 0.01 * entropy.sum()

    if call == "pairs":
        stop = 3 if idle and rank else None
        return fastpref.dpo_loss(*hf.pair_logprobs(model, ids[:1, :3], ids[:1, 3:stop], ids[1:2, 4:stop])).loss
    if call == "stats":
        return loss_fn(*hf.model_stats(model, ids, labels)[:2])
    if call == "support":  # the entropy then comes from another operator than the log-probs
        return hf.model_stats(model, ids, labels, support=ids[..., None]).entropy.sum()
    options = {"units": torch.tensor([[0], [1], [0], [1]]), "entropy": True, "workspace_mib": WORKSPACE_MIB}
    return hf.model_loss(model, ids, labels, loss_fn, pack=call == "packed loss", **options).loss


def assert_same_step(wrapped, single, call, idle, backward=torch.Tensor.backward, gradient_of=None):
    single.zero_grad()
    losses = [loss_on(single, rank, "stats" if "loss" in call else call, idle) for rank in range(2)]
    (sum(losses) / 2).backward()
    with schedules_run() as ran:
        backward(loss := loss_on(wrapped, dist.get_rank(), call, idle))
    assert ("single_pass" in ran) == ("loss" in call) or idle
    assert_values(loss, losses[dist.get_rank()])
    for ours, theirs in zip(wrapped.parameters(), single.parameters(), strict=True):
        if theirs.requires_grad:
            grad = ours.grad if gradient_of is None else gradient_of(ours)
            assert_gradient(grad.full_tensor() if hasattr(grad, "full_tensor") else grad, theirs.grad, 1e-4)


def data_parallel():
    engines = {
        "ddp": DistributedDataParallel,
        "ddp that finds unused": lambda model: DistributedDataParallel(model, find_unused_parameters=True),
        "ddp with lora": DistributedDataParallel,
        "fsdp": shard,
        "fsdp with the head apart": lambda model: shard(model, own_head=True),
        "fsdp of the root alone": lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (2,))),
    }
    for (name, engine), tied in product(engines.items(), (False, True)):
        print(name, f"{tied=}", flush=True)
        torch.manual_seed(0)
        single = tiny("granite", tie_word_embeddings=tied)
        single.gradient_checkpointing_enable({"use_reentrant": False})
        single = (with_lora(single) if "lora" in name else single).train()
        wrapped = engine(copy.deepcopy(single))
        for call, idle in zip(CALLS, (tied, tied, not tied, not tied, False), strict=True):
            wrapped.zero_grad()
            assert_same_step(wrapped, single, call, idle)


def a_model_that_changes():
    """Every rank measures the transform again, and the pass that is thrown away leaves the wrapper in order."""
    for engine in (DistributedDataParallel, shard, lambda model: shard(model, own_head=True)):
        torch.manual_seed(0)
        wrapped = engine(core := copy.deepcopy(single := tiny("granite").train()))
        for scaling in (3.0, 1.5, 2.0):
            single.config.logits_scaling = core.config.logits_scaling = scaling
            wrapped.zero_grad()
            assert_same_step(wrapped, single, "packed loss", idle=False)


def fsdp_casts_do_not_round_the_logprobs():
    torch.manual_seed(0)
    single, ids = tiny("granite"), torch.randint(V, (2, 9))
    wrapped = shard(copy.deepcopy(single), own_head=True)
    casting = copy.deepcopy(single)
    for unit in (casting.lm_head, casting):
        fully_shard(
            unit, mesh=init_device_mesh("cpu", (2,)), mp_policy=MixedPrecisionPolicy(output_dtype=torch.bfloat16)
        )
    assert_values(hf.model_logprobs(casting, ids, ids), hf.model_logprobs(single, ids, ids), 1e-5)
    with pytest.raises(ValueError, match="FSDP2 parameter"):
        fastpref.token_logprobs(torch.randn(3, 32) + dist.get_rank(), wrapped.lm_head.weight, ids[0, :3])


def vocabulary_parallel():
    mesh = init_device_mesh("cpu", (2,))
    sizes, reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, *others, **options: (
        sizes.append(tensor.numel()) or reduce(tensor, *others, **options)
    )
    for backend, vocabulary, temperature in product(("torch", "triton"), (600, 301), (1, 0.05)):
        torch.manual_seed(0)
        hidden, weight, labels = problem(4, 5, vocabulary=vocabulary, ignored=0.2)
        whole = hidden, weight, torch.randn(vocabulary, requires_grad=True)
        parts = hidden, *(distribute_tensor(x.detach(), mesh, [Shard(0)]).requires_grad_() for x in whole[1:])
        options = {"temperature": temperature, "softcap": 9.0}
        ours = fastpref.token_stats(*parts[:2], labels, bias=parts[2], backend=backend, **options)
        theirs = reference.token_stats(hidden.double(), weight.double(), labels, bias=whole[2], **options)
        for found, expected in zip(ours, theirs, strict=True):
            assert_values(found, expected)
        grads = (
            torch.autograd.grad((x.logprobs + x.entropy).sum(), leaves)
            for x, leaves in ((ours, parts), (theirs, whole))
        )
        for grad, true_grad in zip(*grads, strict=True):
            assert_gradient(grad.full_tensor() if hasattr(grad, "full_tensor") else grad, true_grad)
        for y in (labels, labels * 0 - 100):
            losses = [fastpref.linear_dpo_loss(hidden, w, y, ref_hidden=hidden * 0.9).loss for w in (parts[1], weight)]
            assert_values(*losses)
            assert_gradient(*(torch.autograd.grad(loss, hidden)[0] for loss in losses))
    assert max(sizes) == hidden.numel()


def a_head_s_adapter_as_a_unit_is_refused():
    """We read its weight and never call it, so nothing would gather that."""
    model, ids = with_lora(tiny(), target_modules=["lm_head"]), torch.tensor([[5, 6, 7]])
    for unit in (model.get_output_embeddings().lora_B["default"], model):
        fully_shard(unit)
    with pytest.raises(ValueError, match="FSDP units of their own"):
        hf.model_logprobs(model, ids, ids)


def std_filter():
    torch.manual_seed(0)
    shared, single = (fastpref.StdFilter(1, 0.5, 1, 3, distributed=distributed) for distributed in (True, False))
    for rewards in torch.rand(6, 5, 4):
        own = slice(2) if dist.get_rank() else slice(2, 5)
        assert shared.keep(rewards[own]).tolist() == single.keep(rewards)[own].tolist()
        shared.step(), single.step()
    assert shared.threshold == pytest.approx(single.threshold, abs=1e-12)
    assert single.threshold > 0


def global_token_count():
    torch.manual_seed(0)
    hidden, weight, labels = problem(4, 6, ignored=0.4)
    batch, own = (labels, torch.full((4, 6), -8.0), torch.randn(4)), slice(1) if dist.get_rank() else slice(1, 4)
    dist.all_reduce(count := (labels[own] != -100).sum())
    fastpref.linear_rlpr_loss(hidden[own], weight, *(x[own] for x in batch), num_tokens=count / 2).loss.backward()
    dist.all_reduce(weight.grad)
    assert_gradient(
        weight.grad / 2, torch.autograd.grad(fastpref.linear_rlpr_loss(hidden, weight, *batch).loss, weight)[0]
    )


def sharded_scorer():
    torch.manual_seed(0)
    single = tiny(vocab_size=258)
    inputs = ["Q"], [["<answer>", "a<answer>"] if dist.get_rank() else ["no tags"]], ["1"]
    options = {"mode": "R1_nothink", "batch_tokens": 1}
    ours = hf.RLPRScorer(shard(copy.deepcopy(single)), byte_tokenizer(), synchronize=True, **options)(*inputs)
    assert_values(ours.probability, hf.RLPRScorer(single, byte_tokenizer(), **options)(*inputs).probability, 1e-7)


def zero_3():
    import deepspeed

    for tied in (False, True):
        torch.manual_seed(0)
        model = copy.deepcopy(single := tiny("granite", tie_word_embeddings=tied).train())
        engine = engine_for(model)
        with pytest.raises(ValueError, match="ZeRO-3"):
            fastpref.token_logprobs(torch.ones(1, 32), model.lm_head.weight, torch.tensor([0]))
        for call, idle in zip(CALLS, (tied, tied, not tied, not tied, False), strict=True):
            assert_same_step(engine, single, call, idle, engine.backward, deepspeed.utils.safe_get_full_grad)
            engine.step()


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    for call in sys.argv[1:]:
        name, *arguments = call.split("=")
        globals()[name](*arguments)
        print("passed", name, flush=True)
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can outlive the group, and then sometimes abort the interpreter's shutdown
