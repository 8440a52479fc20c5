"""The prefix tree, its buckets and attention over it, with no model."""

import re
import time
import timeit
from contextlib import nullcontext
from functools import partial
from itertools import combinations_with_replacement, pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from fastpref.hf._tree import attention
from fastpref.hf._tree.attention import Reach
from fastpref.hf._tree.tree import PrefixTree, by_length, ranges
from tests.support.packing import random_rows


def tree_of(rows):
    return PrefixTree.of(np.concatenate(rows), np.array([len(row) for row in rows]))


@pytest.mark.parametrize("seed", range(20))
def test_each_distinct_prefix_is_one_node(seed):
    rows = random_rows(seed, count=12, vocabulary=3 if seed % 2 else 70_000)
    tree = tree_of(rows)
    prefixes = [tuple(row[: end + 1]) for row in rows for end in range(len(row))]
    first_seen = {prefix: node for node, prefix in enumerate(dict.fromkeys(prefixes))}
    assert tree.nodes.tolist() == [first_seen[prefix] for prefix in prefixes]
    assert tree.tokens.tolist() == [prefix[-1] for prefix in first_seen]
    assert tree.positions.tolist() == [len(prefix) - 1 for prefix in first_seen]


@pytest.mark.parametrize("seed", range(10))
def test_buckets_in_step_are_three_with_the_least_padding(seed):
    lengths = np.random.default_rng(seed).integers(1, 30, 1 + seed)
    buckets, ordered = by_length(np.arange(len(lengths)), lengths, in_step=True), np.sort(lengths)
    assert len(buckets) == 3
    assert sorted(np.concatenate(buckets)) == list(range(len(lengths)))
    splits = (np.split(ordered, cuts) for cuts in combinations_with_replacement(range(len(lengths)), 2))
    least = min(sum(len(part) * part.max(initial=0) for part in parts) for parts in splits)
    assert sum(len(rows) * lengths[rows].max(initial=0) for rows in buckets) == least


@pytest.mark.slow
def test_building_is_linear_up_to_a_million_tokens():
    def seconds(rows):
        lengths = np.arange(1, rows + 1)  # each row continues the one before, which gives the deepest tree
        flat = ranges(0 * lengths, lengths)
        return min(timeit.repeat(lambda: PrefixTree.of(flat, lengths), timer=time.process_time, number=1, repeat=3))

    assert seconds(1414) < 40 * seconds(354)  # for 16 times the tokens


def dense_attention(tree, q, k, v, reach, softcap=None, sinks=None):
    """With one mask over the whole tree."""
    seen, positions = torch.zeros(len(q), len(q), dtype=torch.bool), torch.from_numpy(tree.positions)
    for start, length in zip(tree.starts, tree.lengths, strict=True):
        nodes = torch.from_numpy(tree.nodes[start : start + length])
        seen[nodes[:, None], nodes] = True
    distance = positions[:, None] - positions
    seen &= (distance >= 0) & (distance < (reach.window or torch.inf))
    if reach.chunk:
        seen &= positions[:, None] // reach.chunk == positions // reach.chunk
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5
    scores = scores if softcap is None else softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~seen.to(q.device), -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v)


def assert_attends(seed, reach, *, sinks=False, value_dim=8, stored=0, dtype=torch.float32, device="cpu", **options):
    """The first `stored` nodes have keys and values, but no queries."""
    tree = tree_of(random_rows(seed, count=7, longest=70))
    shapes = [(tree.num_tokens, *shape) for shape in ((4, 8), (2, 8), (2, value_dim))] + [(4,)] * sinks
    inputs = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]
    exact = [x.detach().double().requires_grad_() for x in inputs]
    attend = attention.TreeAttention(tree)
    found = attend(inputs[0][stored:], *inputs[1:3], reach, sinks=inputs[3] if sinks else None, **options)
    expected = dense_attention(tree, *exact[:3], reach, sinks=exact[3] if sinks else None, **options)[stored:]
    grad = torch.randn_like(found)
    ours = [found, *torch.autograd.grad(found, inputs, grad)]
    truth = [expected, *torch.autograd.grad(expected, exact, grad.double())]
    for actual, wanted in zip(ours, truth, strict=True):
        assert (actual - wanted).norm() <= (1e-5 if dtype == torch.float32 else 1.5e-2) * wanted.norm()


REACHES = [Reach(), Reach(window=20), Reach(chunk=50)]


@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention(reach, sinks, dtype, device):
    for seed in range(3):
        assert_attends(seed, reach, sinks=sinks, stored=40 * seed, dtype=dtype, device=device)


@pytest.mark.parametrize("reach", REACHES)
@pytest.mark.parametrize(
    "options", [{"softcap": 1.5}, {"softcap": 1.5, "sinks": True}, {"value_dim": 4}, {"value_dim": 16}], ids=str
)
def test_attention_with_other_options(reach, options, monkeypatch, device):
    assert_attends(3, reach, device=device, dtype=torch.bfloat16, **options)
    monkeypatch.setattr(attention, "CPU_ROOM", 2**14)
    assert_attends(3, reach, device=device, stored=45, **options)


def test_dropout_draws_the_same_in_the_backward_pass():
    tree = tree_of([[1, 2, 3], [1, 2, 4, 5]])
    inputs = [torch.randn(5, 2, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]

    def attend(*inputs, dropout=0.5):
        torch.manual_seed(0)
        return attention.TreeAttention(tree)(*inputs, Reach(), dropout=dropout)

    assert not torch.allclose(attend(*inputs), attend(*inputs, dropout=0.0))
    assert torch.autograd.gradcheck(attend, inputs, fast_mode=True)


class FlashRules:
    """The two GPU operators on a CPU, as FlashAttention defines them. The real schemas check the arguments."""

    calls = 0

    def weights(self, q, k, query_offsets, key_offsets, most_queries, most_keys, options):
        assert query_offsets.dtype == key_offsets.dtype == torch.int32
        assert (query_offsets.diff().max(), key_offsets.diff().max()) == (most_queries, most_keys)
        self.calls += 1
        left, right, seen = options["window_size_left"], options["window_size_right"], []
        for (a, b), (c, d) in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
            ahead = torch.arange(c - d, 0) - torch.arange(a - b, 0)[:, None]  # the last query meets the last key
            seen.append((ahead <= right) & ((ahead >= -left) | (left < 0)))
        scores = torch.einsum("qhd,khd->hqk", q, k.repeat_interleave(2, 1)) * options["scale"]
        return scores.masked_fill(~torch.block_diag(*seen), -torch.inf)

    def on_meta(self, operator, arguments, options):
        operator(*(x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments), **options)

    def _flash_attention_forward(self, *arguments, **options):
        self.on_meta(torch.ops.aten._flash_attention_forward, arguments, options)
        q, k, v, *sizes = arguments[:7]
        scores = self.weights(q, k, *sizes, options)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.repeat_interleave(2, 1)), scores.logsumexp(-1)

    def _flash_attention_backward(self, *arguments, **options):
        self.on_meta(torch.ops.aten._flash_attention_backward, arguments, options)
        grad, q, k, v, out, lse, *sizes = arguments[:10]
        assert lse.is_contiguous()
        p = (self.weights(q, k, *sizes, options) - lse[..., None]).exp()
        k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
        of_scores = p * (torch.einsum("qhd,khd->hqk", grad, v) - (grad * out).sum(-1).T[..., None]) * options["scale"]
        of_keys = torch.einsum("hqk,qhd->khd", of_scores, q), torch.einsum("hqk,qhd->khd", p, grad)
        return torch.einsum("hqk,khd->qhd", of_scores, k), *(x.unflatten(1, (2, 2)).sum(2) for x in of_keys)


@pytest.fixture
def as_gpu(monkeypatch):
    """Called with whether the GPU has FlashAttention for the queries."""
    monkeypatch.setattr(attention, "_on_cpu", lambda query: False)
    return lambda flash: monkeypatch.setattr(attention, "_has_flash", lambda query: flash)


@pytest.mark.parametrize("room", [300 * 32, 2**27])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("reach", REACHES)
def test_a_gpus_calls(reach, sinks, room, as_gpu, monkeypatch):
    monkeypatch.setattr(attention, "aten", rules := FlashRules())
    monkeypatch.setattr(attention, "_room", lambda query: room)
    for flash in (False, True):
        as_gpu(flash)
        assert_attends(1, reach, sinks=sinks, stored=30 * sinks)
        assert bool(rules.calls) == flash


class Launches(TorchDispatchMode):
    """Counts the operators that start work on a device, and finds their largest result."""

    count = largest = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        first = result[0] if isinstance(result, tuple) else result
        if getattr(first, "is_meta", False) and not (func.is_view or re.search("empty|view", func.__name__)):
            self.count, self.largest = self.count + 1, max(self.largest, first.numel())
        return result


def launches(rows, heads, key_heads, head_dim, reach, sinks=False, **options):
    """Of one layer, forward and backward, on tensors without data."""
    tree = tree_of(rows)
    shapes = [(tree.num_tokens, count, head_dim) for count in (heads, key_heads, key_heads)] + [(heads,)] * sinks
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    attend = partial(attention.TreeAttention(tree), *inputs[:3], reach, sinks=inputs[3] if sinks else None, **options)
    grad = torch.empty_like(attend())  # the first layer plans for all
    with Launches() as counted:
        torch.autograd.grad(attend(), inputs, grad)
    return counted


@pytest.fixture
def without_data(monkeypatch):
    """Meta tensors know no autocast, and their SDPA is the maths. A GPU picks the efficient kernel for a mask."""
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device: False)
    monkeypatch.setattr(torch, "autocast", lambda device, enabled: nullcontext())

    def sdpa(q, k, v, mask, dropout, scale):
        assert (k.shape[1], mask.dtype, mask.stride(2) % 16, mask.stride(3)) == (q.shape[1], q.dtype, 0, 1)
        mask = mask.expand(-1, q.shape[1], -1, -1)
        return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, mask, True, dropout, scale=scale)[0]

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", sdpa)


def groups(count, size, prompt, completion):
    random = np.random.default_rng(0)
    prompts = [np.full(random.integers(prompt // 2, prompt), number) for number in range(count)]
    return [np.r_[each, [-1 - row] * random.integers(1, completion)] for each in prompts for row in range(size)]


GPU_CASES = {
    "flash": (True, {}),
    "flash and sinks": (True, {"sinks": True}),
    "float32, T4, AMD or wide heads": (False, {}),
    "sinks without flash": (False, {"sinks": True}),
    "dropout": (True, {"dropout": 0.1}),
    "softcap": (True, {"softcap": 50.0}),
    "softcap and dropout": (True, {"softcap": 50.0, "dropout": 0.1}),
}


@pytest.mark.parametrize("case", GPU_CASES)
def test_a_gpu_makes_at_most_40_operators_a_layer(case, as_gpu, without_data):
    flash, options = GPU_CASES[case]
    as_gpu(flash)
    for rows, reach in (
        (groups(8, 2, 512, 256), Reach()),
        (groups(256, 2, 64, 32), Reach(window=20)),
        (groups(1, 64, 512, 64), Reach()),
    ):
        assert 0 < launches(rows, 8, 4, 256, reach, **options).count <= 40


@pytest.mark.parametrize("case", ["flash", "dropout", "softcap"])
def test_a_gpu_call_holds_no_tensor_beyond_its_room(case, as_gpu, without_data):
    flash, options = GPU_CASES[case]
    as_gpu(flash)
    assert launches(groups(1, 16, 2**15, 16), 16, 4, 128, Reach(), **options).largest <= 4 * 2**15 * 16 * 128


@pytest.mark.parametrize(
    ("hip", "capability", "dtype", "head_dim", "flash"),
    [
        (None, (9, 0), torch.bfloat16, 256, True),
        (None, (9, 0), torch.bfloat16, 512, False),
        (None, (9, 0), torch.float32, 64, False),
        (None, (7, 5), torch.float16, 64, False),
        ("7.0", (9, 4), torch.bfloat16, 64, False),
    ],
)
def test_who_takes_flash_attention(hip, capability, dtype, head_dim, flash, monkeypatch):
    cuda = {"is_cuda": True, "device": torch.device("cuda")}
    query = SimpleNamespace(shape=(9, 4, head_dim), element_size=lambda: dtype.itemsize, **cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert attention._has_flash(query) == flash


def test_a_cpu_reads_a_prompt_once_for_all_later_rollouts():
    tree = tree_of([[*range(100), rollout // 2, rollout] for rollout in (0, 2, 3, 4, 5)])
    prefixes = [block for block in attention._cpu_blocks(tree, Reach(), torch.empty(108, 2, 8)) if block.merges]
    assert [(block.queries, block.keys) for block in prefixes] == [(slice(102, 108), slice(0, 100))]
