"""Attention over a prefix tree, block by block, on PyTorch's kernels.

It saves the queries, keys, values, output and log-sum-exp of the tree's N tokens, and no copy. A block's keys are
gathered when it runs, and again in the backward pass. Blocks with the same queries are merged by their log-sum-exp, and
an attention sink is one more term in that sum.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fastpref.hf._packing.kernels import FullScores, Sdpa, Softmax
from fastpref.hf._packing.segments import Block, Reach, cpu_blocks, tiled_blocks, varlen_blocks
from fastpref.hf._packing.tree import PrefixTree


class TreeAttention:
    """One batch's attention. The layers of a pass share its blocks."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self._longest = tree, int(tree.lengths.max())
        self._blocks: dict[tuple[str, Reach, torch.device], list[Block]] = {}

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        reach: Reach,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        """`[N, heads, head_dim]` each, in and out. `sinks` has a logit for each query head."""
        device, head_dim, value_dim = query.device, query.shape[-1], value.shape[-1]
        if torch.is_autocast_enabled(device.type):
            query, key, value = (x.to(torch.get_autocast_dtype(device.type)) for x in (query, key, value))
        if value_dim < head_dim:  # as in latent attention; the flash kernels need one size
            value = torch.nn.functional.pad(value, (0, head_dim - value_dim))
        query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
        reach = Reach(*(size if size is not None and size < self._longest else None for size in reach))
        seed = int(torch.randint(2**62, (), device="cpu")) if dropout else 0
        softmax = Softmax(head_dim**-0.5 if scale is None else scale, reach.window, softcap, dropout, seed)
        blocks = self._blocks_for(_choose_kernel(query, value, softmax, sinks), reach, device)
        out: Tensor = _Attend.apply(query, key, value, sinks, blocks, softmax)
        return out[..., :value_dim]

    def _blocks_for(self, kernel: str, reach: Reach, device: torch.device) -> list[Block]:
        if (kernel, reach, device) not in self._blocks:
            if kernel == "varlen":
                blocks = varlen_blocks(self._tree, reach, device)
            elif kernel == "cpu":
                blocks = cpu_blocks(self._tree, reach)
            else:
                blocks = tiled_blocks(self._tree, reach, device, Sdpa() if kernel == "sdpa" else FullScores())
            self._blocks[kernel, reach, device] = blocks
        return self._blocks[kernel, reach, device]


def _choose_kernel(query: Tensor, value: Tensor, softmax: Softmax, sinks: Tensor | None) -> str:
    if softmax.softcap is not None or softmax.dropout:
        return "scores"
    if query.shape[-1] == value.shape[-1]:
        if query.device.type == "cpu":
            return "cpu"
        if _has_varlen(query):
            return "varlen"
    return "sdpa" if sinks is None else "scores"


def _has_varlen(query: Tensor) -> bool:
    """Never on AMD: AOTriton before 0.15 measures a window from the upper left, and gives wrong results silently."""
    if not query.is_cuda or torch.version.hip is not None:
        return False
    suits = query.dtype in (torch.bfloat16, torch.float16) and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return suits and torch.cuda.get_device_capability(query.device) >= (8, 0)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[Block], softmax: Softmax
    ) -> Tensor:
        out = query.new_empty((*query.shape[:2], value.shape[-1]))
        lse = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        with torch.autocast(query.device.type, enabled=False):
            for queries, keys, kernel, merges in blocks:
                own = _reseeded(softmax, queries)
                part, part_lse = kernel.forward(own, query[queries], _take(key, keys), _take(value, keys))
                if merges:
                    share = torch.sigmoid(part_lse - lse[queries])[..., None]
                    part = out[queries].to(lse.dtype).lerp_(part.to(lse.dtype), share)
                    part_lse = torch.logaddexp(lse[queries], part_lse)
                out[queries], lse[queries] = part, part_lse
            if sinks is not None:
                out *= torch.sigmoid(lse - sinks)[..., None]
                lse = torch.logaddexp(lse, sinks.to(lse.dtype))
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.blocks, ctx.softmax = blocks, softmax
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        grad, grad_query, grad_sinks = grad.contiguous(), torch.empty_like(query), None
        grad_key, grad_value = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (key, value))
        with torch.autocast(query.device.type, enabled=False):
            for queries, keys, kernel, merges in ctx.blocks:
                tensors = query[queries], _take(key, keys), _take(value, keys), out[queries], lse[queries]
                of_query, of_key, of_value = kernel.backward(_reseeded(ctx.softmax, queries), grad[queries], *tensors)
                grad_query[queries] = grad_query[queries] + of_query if merges else of_query
                _add(grad_key, keys, of_key)
                _add(grad_value, keys, of_value)
            if ctx.needs_input_grad[3]:
                grad_sinks = -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0).to(sinks.dtype)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None


def _reseeded(softmax: Softmax, queries: slice) -> Softmax:
    return softmax._replace(seed=softmax.seed + queries.start)


def _take(x: Tensor, keys: slice | Tensor) -> Tensor:
    return x[keys] if isinstance(keys, slice) else x.index_select(0, keys)


def _add(total: Tensor, keys: slice | Tensor, part: Tensor) -> None:
    if isinstance(keys, slice):
        total[keys].add_(part)
    else:
        total.index_add_(0, keys, part.to(total.dtype))
