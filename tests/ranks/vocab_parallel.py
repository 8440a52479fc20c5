"""A head that is split over two processes on gloo, against the whole head. test_vocab_parallel.py runs this."""

import math
import os
from datetime import timedelta
from itertools import product

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor

import fastpref
from fastpref import reference
from tests.support.helpers import assert_gradient, assert_values, problem
from tests.support.matmuls import count_matmuls


def with_ids(labels):
    ids = torch.stack([labels.abs() // 2, labels, labels * 0 - 1, labels * 0 + 299], -1)
    return ids.masked_fill(labels[..., None] < 0, -1)


VALUES = {
    "statistics": lambda lib, h, w, y, **o: torch.stack(lib.token_stats(h, w, y, **o)[:2]),
    "ids": lambda lib, h, w, y, **o: lib.gather_logprobs(h, w, with_ids(y), **o),
    "support": lambda lib, h, w, y, **o: lib.token_logprobs(h, w, y, support=with_ids(y), **o),
    "loss": lambda lib, h, w, y, **o: lib.linear_loss(h, w, y, lambda x, e: (x * e).mean(), entropy=True, **o).loss,
}


def plain_shards():
    """Uneven rows, as plain tensors."""
    own = slice(120, None) if dist.get_rank() else slice(120)
    for (name, of), backend, softcap in product(VALUES.items(), ("torch", "cpu", "triton"), (None, 9.0)):
        torch.manual_seed(0)
        hidden, weight, labels = problem(2, 5, ignored=0.2 if softcap or name != "loss" else 1)
        whole = hidden, weight, torch.randn(300, requires_grad=True)
        parts = hidden, *(x.detach()[own].requires_grad_() for x in whole[1:])
        options = {"softcap": softcap, "temperature": 0.7}
        ours = of(
            fastpref, *parts[:2], labels, bias=parts[2], process_group=dist.group.WORLD, backend=backend, **options
        )
        theirs = of(reference, hidden.double(), weight.double(), labels, bias=whole[2], **options)
        assert_values(ours, theirs)
        noise = torch.randn_like(ours)
        grads, true_grads = torch.autograd.grad(ours, parts, noise), torch.autograd.grad(theirs, whole, noise)
        for grad, true_grad in zip(grads, (true_grads[0], true_grads[1][own], true_grads[2][own]), strict=True):
            assert_gradient(grad, true_grad)


def a_banned_label():
    torch.manual_seed(0)
    (hidden, weight, labels), bias = problem(6), torch.zeros(300)
    bias[:150], labels[0] = -math.inf, 3
    weights, biases = (x.chunk(2)[dist.get_rank()] for x in (weight, bias))
    ours = fastpref.token_stats(hidden, weights, labels, bias=biases, process_group=dist.group.WORLD)
    assert_values(ours.entropy, reference.token_stats(hidden, weight, labels, bias=bias).entropy)
    assert ours.logprobs[0] == -math.inf


def two_heads_and_the_top_k():
    """The first rank has fewer rows than k, and only the second knows of the ban."""
    own, group = slice(20, None) if dist.get_rank() else slice(20), {"process_group": dist.group.WORLD}
    torch.manual_seed(0)
    (hidden, weight, labels), (ref_hidden, ref_weight, _) = problem(7, ignored=0.2), problem(7, depth=8)
    whole = fastpref.ReferenceHead(ref_hidden, ref_weight)
    part, shard = whole._replace(weight=ref_weight[own]), weight.detach()[own].requires_grad_()
    for kind, backend in zip(("reverse_kl", "forward_kl", "jsd"), ("cpu", "torch", "triton"), strict=True):
        ours = torch.stack(fastpref.token_divergence(hidden, shard, labels, part, kind=kind, backend=backend, **group))
        theirs = torch.stack(reference.token_divergence(hidden.double(), weight, labels, whole, kind=kind))
        assert_values(ours, theirs)
        grads, true_grads = (
            torch.autograd.grad(ours.sum(), (hidden, shard)),
            torch.autograd.grad(theirs.sum(), (hidden, weight)),
        )
        assert_gradient(grads[0], true_grads[0]), assert_gradient(grads[1], true_grads[1][own])
        top, true_top = (
            fastpref.topk_logprobs(hidden, shard, 32, backend=backend, **group),
            reference.topk_logprobs(hidden, weight, 32),
        )
        assert torch.equal(top.ids, true_top.ids)
        assert_values(top.logprobs, true_top.logprobs)
    part = part._replace(bias=torch.zeros(300).index_fill(0, torch.tensor(99), -math.inf)[own])
    assert torch.equal(fastpref.token_divergence(hidden, shard, labels, part, **group).divergence.isinf(), labels >= 0)


def two_heads_at_the_floor(kind, frozen, at_hand, workspace_mib, matmuls):
    """With an uneven split, only the answer is checked: the ranks must take the same steps all the same."""
    torch.manual_seed(0)
    hidden, weight, labels = problem(8, 8, vocabulary=1024, dtype=torch.bfloat16, ignored=0.1)
    own = slice(512 if matmuls else 200, None) if dist.get_rank() else slice(512 if matmuls else 200)
    part, whole = weight.detach()[own].requires_grad_(not frozen), weight.detach().double().requires_grad_()
    wide = hidden.detach().double().requires_grad_()

    def loss_fn(t):
        return (t.logprobs.mean(1) / 9).exp().sum() + t.divergence.sum()

    def backward(library, hidden, weight, **options):
        inputs = hidden, weight, labels, fastpref.ReferenceHead(wide.detach().to(hidden).flip(0), weight)
        if at_hand:
            library.linear_divergence_loss(*inputs, loss_fn, kind=kind, **options).loss.backward()
        else:
            loss_fn(library.token_divergence(*inputs, kind=kind, **options)).backward()

    with pytest.MonkeyPatch.context() as patch:
        multiplied = count_matmuls(patch)
        backward(fastpref, hidden, part, process_group=dist.group.WORLD, workspace_mib=workspace_mib)
    backward(reference, wide, whole)
    assert matmuls in (None, multiplied(part, labels))
    assert_gradient(hidden.grad, wide.grad)
    if not frozen:
        assert_gradient(part.grad, whole.grad[own])


def sequence_parallelism():
    """Each rank owns half of the tokens, and their gradient must be summed over the ranks exactly once."""
    mesh, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
    torch.manual_seed(0)
    hidden, weight, labels = problem(8, ignored=0.2)
    heads = (
        (weight.detach().chunk(2)[rank], {"process_group": mesh.get_group()}),
        (distribute_tensor(weight.detach(), mesh, [Shard(0)]), {}),
    )
    ways = (
        (lambda own: own.full_tensor(grad_placements=[Partial()]), False),  # Megatron's all-gather and reduce-scatter
        (lambda own: own.full_tensor(), True),
        (lambda own: own, True),
        (lambda own: own.redistribute(mesh, [Replicate()]), True),
        (lambda own: own.redistribute(mesh, [Replicate()]), False),
    )
    for of, (head, options), (gather, reduce) in product(VALUES.values(), heads, ways):
        expected = torch.autograd.grad(of(reference, hidden, weight, labels).sum(), hidden)[0]
        own = distribute_tensor(hidden.detach(), mesh, [Shard(0)]).requires_grad_()
        of(fastpref, gather(own), head, labels, reduce_hidden_grad=reduce, **options).sum().backward()
        assert_gradient(own.grad.full_tensor(), expected)


def a_group_of_one_rank_makes_no_collective(monkeypatch):
    alone = [dist.new_group([rank]) for rank in range(2)][dist.get_rank()]
    monkeypatch.delattr(dist, "all_reduce"), monkeypatch.delattr(dist, "all_gather")
    inputs = problem(5)
    assert torch.equal(fastpref.token_logprobs(*inputs, process_group=alone), fastpref.token_logprobs(*inputs))


def mistakes():
    torch.manual_seed(0)
    (hidden, weight, labels), options = problem(5), {"process_group": dist.group.WORLD}
    with pytest.raises(ValueError, match="same hidden states"):
        fastpref.token_logprobs(hidden + dist.get_rank(), weight, labels, **options)
    own = distribute_tensor(hidden.detach(), init_device_mesh("cpu", (2,)), [Shard(0)]).requires_grad_()
    for gathered in (own.full_tensor(grad_placements=[Partial()]), torch.cat(all_gather(hidden))[:5]):
        with pytest.raises(ValueError, match="summed twice"):
            fastpref.token_logprobs(gathered.double(), weight, labels, **options)
    with pytest.raises(ValueError, match="V=600"):
        fastpref.token_logprobs(hidden, weight, labels + 600, **options)
    with pytest.raises(TypeError, match="get_group"):
        fastpref.token_logprobs(hidden, weight, labels, process_group=init_device_mesh("cpu", (2,)))


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    plain_shards(), a_banned_label(), two_heads_and_the_top_k(), sequence_parallelism(), mistakes()
    for kind, frozen in product(("reverse_kl", "jsd"), (False, True)):
        for at_hand, workspace_mib, matmuls in [
            (False, 640, 4 - frozen),
            (True, 0.05, 4 - frozen),
            (False, 0.05, 4 if frozen else None),
        ]:
            two_heads_at_the_floor(kind, frozen, at_hand, workspace_mib, matmuls)
        two_heads_at_the_floor(kind, frozen, True, 0.05, None)
    with pytest.MonkeyPatch.context() as patch:
        a_group_of_one_rank_makes_no_collective(patch)
    print("passed", flush=True)
    dist.destroy_process_group()
    os._exit(0)  # gloo's threads can outlive the group, and then sometimes abort the interpreter's shutdown
