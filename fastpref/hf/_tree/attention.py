"""Attention over a prefix tree, on PyTorch's kernels.

The tree is cut into segments: consecutive queries of one row, with the keys that they see. A call gathers its segments'
keys when it runs, and again in the backward pass, so no copy is saved. There are three kinds of call:

- FlashAttention on an NVIDIA GPU takes segments of any length.
- The CPU's flash kernel takes one segment, or one prefix for all that hang from it.
- For everything else, segments are padded to one shape, as a bucket.

A GPU makes one call, and more only where a tensor of that call would outgrow `_room`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from fastpref._engine.rows import upload
from fastpref.hf._tree.tree import PrefixTree

aten = torch.ops.aten

GPU_ROOM, CPU_ROOM = 2**27, 2**20  # elements that a call's tensor may have, however few the queries are
_NEAR = 32  # on a CPU, up to this many earlier keys cost less as dummy queries than as a call of their own


class Reach(NamedTuple):
    """How far back a layer's queries see."""

    window: int | None = None  # this many keys, their own included
    chunk: int | None = None  # to the last multiple of this position


class _Segment(NamedTuple):
    """Its queries are the last of its keys, so causality aligns to the lower right."""

    queries: slice
    keys: np.ndarray

    @property
    def size(self) -> int:
        return int(self.queries.stop - self.queries.start)


class TreeAttention:
    """One batch's attention. The layers of a pass share the plan of its calls."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree, self._longest = tree, int(tree.lengths.max())
        self._plans: dict[object, Any] = {}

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
        """`[tokens, heads, head_dim]` each, in and out. `sinks` has a logit for each query head.

        Every node has a key and a value. The queries may be fewer, and are then those of the last nodes.
        """
        device, head_dim, value_dim = query.device, query.shape[-1], value.shape[-1]
        dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else query.dtype
        query, key, value = (x.to(dtype) for x in (query, key, value))
        scale = head_dim**-0.5 if scale is None else scale
        reach = Reach(*(size if size is not None and size < self._longest else None for size in reach))
        if softcap is None and not dropout and value_dim <= head_dim and _has_flash(query):
            if value_dim < head_dim:  # as in latent attention; the flash kernels need one size
                value = functional.pad(value, (0, head_dim - value_dim))
            query, key, value = (x if x.stride(-1) == 1 else x.contiguous() for x in (query, key, value))
            blocks = self._planned(_cpu_blocks if _on_cpu(query) else _varlen_blocks, reach, query)
            out: Tensor = _Flash.apply(query, key, value, sinks, blocks, scale)
            return out[..., :value_dim]

        fused = softcap is None and sinks is None and not _on_cpu(query)
        if fused and dtype == torch.bfloat16 and _before_ampere(query):  # whose SDPA would build the scores
            query, key, value = query.float(), key.float(), value.float()
        buckets, order = self._planned(_buckets, reach, query, key.shape[1], fused)
        if _on_cpu(query):  # only a GPU sums an embedding's gradient in float32 by itself
            key, value = (x.to(torch.promote_types(dtype, torch.float32)) for x in (key, value))
        arguments = *(x.flatten(0, 1) for x in (query, key, value)), sinks, scale, softcap, dropout
        with torch.autocast(device.type, enabled=False):
            parts = [
                checkpoint(each.attend, *arguments, use_reentrant=False, preserve_rng_state=bool(dropout))
                for each in buckets
            ]
        return functional.embedding(order, torch.cat(parts) if len(parts) > 1 else parts[0]).to(dtype)

    def _planned(self, plan: Any, reach: Reach, query: Tensor, *others: object) -> Any:
        name = plan, reach, query.shape, query.dtype, query.device, others
        if name not in self._plans:
            self._plans[name] = plan(self._tree, reach, query, *others)
        return self._plans[name]


def _on_cpu(query: Tensor) -> bool:
    return query.device.type == "cpu"


def _before_ampere(query: Tensor) -> bool:
    return query.is_cuda and torch.cuda.get_device_capability(query.device) < (8, 0)


def _has_flash(query: Tensor) -> bool:
    """Never on AMD: AOTriton before 0.15 measures a window from the upper left, and gives wrong results silently."""
    suits = query.element_size() == 2 and query.shape[-1] % 8 == 0 and query.shape[-1] <= 256
    return _on_cpu(query) or (suits and query.is_cuda and torch.version.hip is None and not _before_ampere(query))


def _room(query: Tensor) -> int:
    """The most elements in a tensor of one call. It grows with the batch, so that the number of calls does not."""
    return max(CPU_ROOM, query.numel() // 4) if _on_cpu(query) else max(GPU_ROOM, 4 * query.numel())


def _segments(tree: PrefixTree, reach: Reach, count: int, tile: int | None = None) -> Iterator[_Segment]:
    """Of the last `count` nodes, those that each row adds, cut at every chunk's end and after every `tile` of them."""
    query = count - tree.num_tokens  # negative among the nodes that have none
    for start, position, length in np.stack([tree.starts, tree.shared, tree.lengths], 1).tolist():
        skipped = min(max(-query, 0), length - position)
        query, position = query + skipped, position + skipped
        while position < length:
            first, stop = 0, min(length, position + (tile or length))
            if reach.window is not None:
                first = max(0, position + 1 - reach.window)
            if reach.chunk is not None:
                first = position - position % reach.chunk
                stop = min(stop, first + reach.chunk)
            yield _Segment(slice(query, query + stop - position), tree.nodes[start + first : start + stop])
            query, position = query + stop - position, stop


class _VarlenFlash(NamedTuple):
    """The two operators behind `varlen_attn`."""

    sizes: tuple[Tensor | int, ...]  # the offsets of the queries and of the keys, and the most of each
    window: int | None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._flash_attention_forward(q, k, v, *self.sizes, 0.0, True, False, **self._options(scale))
        return out, lse.T

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Any:
        no_dropout = q.new_empty(2, dtype=torch.uint64), q.new_empty(0)  # the random state, which is not read
        tensors = grad, q, k, v, out, lse.T.contiguous()
        return aten._flash_attention_backward(*tensors, *self.sizes, 0.0, True, *no_dropout, **self._options(scale))

    def _options(self, scale: float) -> dict[str, float]:
        return {"scale": scale, "window_size_left": (self.window or 0) - 1, "window_size_right": 0}


class _CpuFlash(NamedTuple):
    """The kernel behind `scaled_dot_product_attention` on a CPU, which also returns its log-sum-exp.

    It aligns causality to the upper left, so dummy queries go in front until there are as many as keys. The key heads
    are its batch, and a group's query heads read one key head through a stride of 0: nothing is repeated, and its
    backward pass can give every query head a thread.
    """

    causal: bool
    window: int | None = None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Any:
        dummies, (queries, keys, values), options = self._arguments([q], k, v, scale)
        found = aten._scaled_dot_product_flash_attention_for_cpu(queries, keys, values, **options)
        return [x[:, :, dummies:].movedim(2, 0).flatten(1, 2) for x in found]

    def backward(self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float) -> Any:
        dummies, (grad, q, out, lse, k, v), options = self._arguments([grad, q, out, lse], k, v, scale)
        of_q, *others = aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, out, lse, **options)
        of_keys = (x.sum(1, dtype=lse.dtype).transpose(0, 1) for x in others)
        return of_q[:, :, dummies:].movedim(2, 0).flatten(1, 2), *of_keys

    def _arguments(self, by_query: list[Tensor], k: Tensor, v: Tensor, scale: float) -> tuple[int, list[Tensor], Any]:
        """The number of dummies, each tensor as `[key heads, group, tokens, ...]`, and the keywords."""
        (count, heads, _), mask = by_query[0].shape, None
        earlier, causal = len(k) - count, self.causal and self.window is None
        if self.window is not None:
            seen = k.new_ones((count, len(k)), dtype=torch.bool).tril_(earlier).triu_(earlier - self.window + 1)
            mask = k.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
        if dummies := earlier * causal:
            by_query = [functional.pad(x, (0, 0) * (x.ndim - 1) + (dummies, 0)) for x in by_query]
        grouped = [x.unflatten(1, (k.shape[1], -1)).movedim(0, 2) for x in (*by_query, k, v)]
        tensors = [x.expand(-1, heads // k.shape[1], *x.shape[2:]) for x in grouped]
        return dummies, tensors, {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask, "scale": scale}


class _Block(NamedTuple):
    """One call of a flash kernel."""

    queries: slice
    keys: slice | Tensor
    kernel: _VarlenFlash | _CpuFlash
    merges: bool = False  # an earlier block has the same queries, with other keys

    def take(self, x: Tensor) -> Tensor:
        return x[self.keys] if isinstance(self.keys, slice) else x.index_select(0, self.keys)

    def add(self, total: Tensor, part: Tensor) -> None:
        if isinstance(self.keys, slice):
            total[self.keys].add_(part)
        else:
            total.index_add_(0, self.keys, part.to(total.dtype))


def _varlen_blocks(tree: PrefixTree, reach: Reach, query: Tensor) -> list[_Block]:
    runs, room = list[list[_Segment]](), 0
    for each in _segments(tree, reach, len(query)):
        if len(each.keys) > room:
            runs.append([])
            room = _room(query) // query[0].numel()  # in backward, each query head has a gradient of the keys
        runs[-1].append(each)
        room -= len(each.keys)
    blocks = []
    for run in runs:
        sizes = np.array([(0, 0), *((each.size, len(each.keys)) for each in run)])
        query_offsets, key_offsets = (upload(column.cumsum().astype(np.int32), query.device) for column in sizes.T)
        kernel = _VarlenFlash((query_offsets, key_offsets, *sizes.max(0).tolist()), reach.window)
        keys = _index(np.concatenate([each.keys for each in run]), query.device)
        blocks.append(_Block(slice(run[0].queries.start, run[-1].queries.stop), keys, kernel))
    return blocks


def _cpu_blocks(tree: PrefixTree, reach: Reach, query: Tensor) -> list[_Block]:
    """A long prefix is a block apart, which needs no mask. Consecutive segments that hang from it share that block."""
    tile = reach.window and min(512, max(reach.window, 64))
    own, prefixes = [], list[_Segment]()
    for each in _segments(tree, reach, len(query), tile):
        queries, earlier, apart = each.queries, len(each.keys) - each.size, 0
        if reach.window is None and earlier > max(_NEAR, each.size // 16):
            apart = earlier
            if prefixes and prefixes[-1].queries.stop == queries.start:
                keys = prefixes[-1].keys  # a node has one path to the root, so runs that end in the same are equal
                if 0 <= earlier - len(keys) <= _NEAR and each.keys[len(keys) - 1] == keys[-1]:
                    queries, apart = slice(prefixes.pop().queries.start, queries.stop), len(keys)
            prefixes.append(_Segment(queries, each.keys[:apart]))
        own.append(_Block(each.queries, _index(each.keys[apart:], query.device), _CpuFlash(True, reach.window)))
    return own + [_Block(queries, _index(keys, query.device), _CpuFlash(False), True) for queries, keys in prefixes]


def _index(nodes: np.ndarray, device: torch.device) -> slice | Tensor:
    """A slice where the nodes are consecutive, which copies nothing."""
    if (np.diff(nodes) == 1).all():
        return slice(int(nodes[0]), int(nodes[-1]) + 1)
    return upload(nodes, device)


class _Flash(torch.autograd.Function):
    """Blocks with the same queries are merged by their log-sum-exp, and a sink is one more term in that sum.

    Given the whole softmax's output and log-sum-exp, a flash kernel's backward pass gives its block's exact share.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[_Block], scale: float
    ) -> Tensor:
        out = query.new_empty(query.shape)
        lse = query.new_empty(query.shape[:2], dtype=torch.promote_types(query.dtype, torch.float32))
        with torch.autocast(query.device.type, enabled=False):
            for block in blocks:
                own = block.queries
                part, part_lse = block.kernel.forward(query[own], block.take(key), block.take(value), scale)
                if block.merges:
                    share = torch.sigmoid(part_lse - lse[own])[..., None]
                    part = out[own].to(lse.dtype).lerp_(part.to(lse.dtype), share)
                    part_lse = torch.logaddexp(lse[own], part_lse)
                if len(blocks) == 1:
                    out, lse = part, part_lse
                else:
                    out[own], lse[own] = part, part_lse
            if sinks is not None:
                out *= torch.sigmoid(lse - sinks)[..., None]
                lse = torch.logaddexp(lse, sinks.to(lse.dtype))
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.blocks, ctx.scale = blocks, scale
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        grad, grad_query, grad_sinks = grad.contiguous(), torch.empty_like(query), None
        grad_key, grad_value = (x.new_zeros(x.shape, dtype=lse.dtype) for x in (key, value))
        with torch.autocast(query.device.type, enabled=False):
            for block in ctx.blocks:
                own = block.queries
                tensors = grad[own], query[own], block.take(key), block.take(value), out[own], lse[own]
                of_query, of_key, of_value = block.kernel.backward(*tensors, ctx.scale)
                if len(ctx.blocks) == 1:
                    grad_query = of_query
                else:
                    grad_query[own] = grad_query[own] + of_query if block.merges else of_query
                block.add(grad_key, of_key)
                block.add(grad_value, of_value)
            if ctx.needs_input_grad[3]:
                grad_sinks = -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0).to(sinks.dtype)
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None


class _Bucket(NamedTuple):
    """Segments side by side. Each is padded with its own last token, so no other row enters it."""

    queries: Tensor  # [segments, heads, queries], into the flattened tokens and heads
    keys: Tensor  # [segments, key heads, keys], likewise. SDPA gets one for each query head: with a mask it must.
    masks: Tensor  # [keys, keys], a view of one band: row i is for the query whose own key is i before the last
    behind: Tensor  # [segments * queries], each query's row of `masks`
    fused: bool

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, scale: float, softcap: float | None, dropout: float
    ) -> Tensor:
        """A row for each query and head, as they lie in memory. Without SDPA, this is a model's eager attention."""
        q = functional.embedding(self.queries, q)
        k, v = (functional.embedding(self.keys, x).to(q.dtype) for x in (k, v))
        mask = self.masks.index_select(0, self.behind).unflatten(0, (len(q), 1, -1))
        if self.fused:
            out = functional.scaled_dot_product_attention(q, k, v, mask, dropout, scale=scale)
            return out.transpose(1, 2).flatten(0, 2)
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        grouped, cap = q.view(len(k), -1, q.shape[-1]), softcap or 1
        scores = torch.baddbmm(q.new_empty(()), grouped, k.mT, beta=0, alpha=scale / cap)
        scores = mask.add((scores.tanh_() if softcap else scores).view(*q.shape[:3], -1), alpha=cap)
        if sinks is not None:
            scores = torch.cat([scores, sinks.to(q.dtype)[:, None, None].expand(*q.shape[:3], 1)], -1)
        weights = scores.softmax(-1) if sinks is None else scores.softmax(-1)[..., :-1]
        return (functional.dropout(weights, dropout).reshape(len(v), -1, v.shape[1]) @ v).flatten(0, 1)


def _buckets(
    tree: PrefixTree, reach: Reach, query: Tensor, key_heads: int, fused: bool
) -> tuple[list[_Bucket], Tensor]:
    """The buckets, and `[tokens, heads]` indices into their joined results."""
    (count, heads, head_dim), room, device = query.shape, _room(query), query.device
    own_heads = np.arange(heads)[:, None]
    read_heads = own_heads * key_heads // heads if fused else own_heads[:key_heads]
    planes = 1 if fused else heads  # of a segment's mask, or of its scores
    sizes, lengths = np.array([(each.size, len(each.keys)) for each in _segments(tree, reach, count)]).T
    # Short tiles waste less on padding, but each copies its keys, which costs as much as `overhead` more queries.
    tallest, overhead = (128, 32) if _on_cpu(query) else (4096, 128)
    tiles = np.arange(16, max(16, min(tallest, room // (planes * lengths.max()))) + 1, 16)
    tile = int(tiles[(np.ceil(sizes[:, None] / tiles).sum(0) * (tiles + overhead)).argmin()])
    waiting = sorted(_segments(tree, reach, count, tile), key=lambda each: -len(each.keys))

    buckets, order, done = [], np.empty((count, heads), np.int64), 0
    while waiting:
        width = -(-len(waiting[0].keys) // 16) * 16  # SDPA would copy a mask whose rows are not aligned
        most = max(1, room // (width * max(tile * planes, len(read_heads) * head_dim)))
        run, waiting = waiting[:most], waiting[most:]
        columns = np.array([(each.queries.start, each.size, len(each.keys)) for each in run])
        starts, sizes, lengths = columns.T[..., None]
        steps = np.minimum(np.arange(tile), sizes - 1)
        keys = np.stack([each.keys.take(np.arange(width), mode="clip") for each in run])
        real, rows = np.arange(tile) < sizes, done + np.arange(len(run) * tile * heads)
        places = rows.reshape(-1, tile, heads) if fused else rows.reshape(-1, heads, tile).swapaxes(1, 2)
        order[(starts + steps)[real]], done = places[real], done + places.size
        band = np.full(2 * width - 1, -np.inf, np.float32)
        band[max(0, width - (reach.window or width)) : width] = 0
        buckets.append(
            _Bucket(
                upload((starts + steps)[:, None] * heads, device) + upload(own_heads, device),
                upload(keys[:, None] * key_heads, device) + upload(read_heads, device),
                upload(band, device).to(query.dtype).unfold(0, width, 1),
                upload((width - 1 - (lengths - sizes + steps)).ravel(), device),
                fused,
            )
        )
    return buckets, upload(order, device)
