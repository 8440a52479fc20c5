"""The `Backend` steps on two heads, in plain PyTorch. A tile is a whole step of columns."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fastpref._engine.backends.torch_blocks import exp, put_at_labels, raw_logits
from fastpref._engine.divergence_state import DivergenceState, TwoHeads, anchored, direction, merged, mixture_terms
from fastpref._engine.head import COLUMN_STEP, Head, padded
from fastpref._engine.matmuls import difference_dtype, wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import MASKED
from fastpref._engine.two_head_store import planes, steps_of
from fastpref._engine.workspace import cut, cut_evenly

_BLOCKS_ALIVE = 10


def scan_both(heads: TwoHeads, rows: Rows, sums: Tensor | None, stored: Tensor | None, *, scratch_bytes: int) -> None:
    for block, columns in _blocks(rows, heads.policy.vocab_size, scratch_bytes):
        chunk, part = heads.part(columns), rows.part(block)
        (x, top), (y, ref_top) = _tiles(chunk.policy, part), _tiles(chunk.ref, part.of_reference())
        gap = x - y
        e, ref_e = exp(x, 1, in_place=False), exp(y, 1, in_place=False)
        sumexp, gap_sum = _sum(e), _sum((ref_e if heads.kind == "forward_kl" else e) * gap)
        if sums is not None:
            excess = gap.abs().neg_().expm1_().mul_(torch.maximum(e, ref_e)).copysign_(gap)
            tiles = torch.cat([top, ref_top, sumexp, _sum(ref_e), _sum(e.mul_(x)), _sum(excess), gap_sum], 2)
            sums[block] = merged(torch.cat([sums[block, None], tiles], 1), heads.kind)
        if stored is not None:
            if heads.kind == "reverse_kl":
                anchor = ref_top - gap_sum / sumexp
                level, gap, ref_top = x, gap.sub_(ref_top - anchor), anchor
            else:
                level = torch.maximum(x, y)
            out = planes(stored[steps_of(columns), block].transpose(0, 1), rows.hidden.dtype, heads.kind)
            for plane, values in ((out.level, level), (out.gap, gap)):
                plane.copy_(values.clamp_(torch.finfo(plane.dtype).min, torch.finfo(plane.dtype).max))
            out.anchors[..., :2] = torch.cat([top, ref_top], 2)


def mixture_sums(
    heads: TwoHeads, rows: Rows, state: Tensor, stored: Tensor, sums: Tensor, *, scratch_bytes: int
) -> None:
    for block, columns in _blocks(rows, stored.shape[0] * COLUMN_STEP, scratch_bytes):
        logprobs = _logprobs(heads, rows.hidden.dtype, state[block], stored[steps_of(columns), block])
        sums[block] += torch.stack([each.sum(1) for each in mixture_terms(*logprobs, heads.beta)], 1)


def divergence_grads(
    heads: TwoHeads, rows: Rows, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor, *, scratch_bytes: int
) -> None:
    for block, columns in _blocks(rows, heads.policy.vocab_size, scratch_bytes):
        head, (a, b, w, c) = heads.policy.part(columns), terms[block].split(1, 1)
        log_p, log_q, gap = _logprobs(heads, rows.hidden.dtype, state[block], stored[steps_of(columns), block])
        grad = direction(log_p, log_q, gap, heads).mul_(w).addcmul_(exp(log_p, 1, in_place=False), (log_p * b).add_(a))
        if head.softcap is not None:
            fields = DivergenceState.of(state[block, None])
            raw = log_p.add_(fields.log_total).add_(fields.top).div_(head.out_scale).clamp_(-1, 1)
            grad.mul_(raw.square_().neg_().add_(1))
        grad = grad[:, : head.vocab_size]
        put_at_labels(grad, head, rows.part(block), c)
        out[block, columns] = grad


def _tiles(head: Head, rows: Rows) -> tuple[Tensor, Tensor]:
    """`[n, steps, COLUMN_STEP]` logits, `anchored`. They are `MASKED` in the label's column and beyond the edge."""
    head = head._replace(weight=head.weight.contiguous())  # or equal heads in two layouts would round differently
    logits = raw_logits(head, rows.hidden, difference_dtype(rows.hidden)).mul_(head.out_scale).clamp_(min=MASKED)
    put_at_labels(logits, head, rows, logits.new_full((1, 1), MASKED))
    if beyond := padded(head.vocab_size) - head.vocab_size:
        logits = torch.nn.functional.pad(logits, (0, beyond), value=MASKED)
    return anchored(logits.view(len(logits), -1, COLUMN_STEP), wide(rows.hidden.dtype))


def _logprobs(heads: TwoHeads, dtype: torch.dtype, state: Tensor, stored: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """log p, log q and δ, each `[n, columns]`. The reverse KL neither stores nor needs log q."""
    level, gap, anchors = planes(stored.transpose(0, 1), dtype, heads.kind)
    level, gap = (plane.to(state.dtype, memory_format=torch.contiguous_format, copy=True) for plane in (level, gap))
    fields = DivergenceState.of(state[:, None, None])
    x, y = anchors[..., :1] - fields.top, anchors[..., 1:2] - fields.ref_top
    if heads.kind == "reverse_kl":
        log_p = log_q = level.add_(x - fields.log_total)
    else:
        log_p = gap.clamp(max=0).add_(level).add_(x - fields.log_total)
        log_q = level.sub_(gap.clamp(min=0)).add_(y - (fields.log_total - fields.log_ratio))
    return log_p.flatten(1), log_q.flatten(1), gap.add_(x - y - fields.log_ratio).flatten(1)


def _sum(tiles: Tensor) -> Tensor:
    return tiles.sum(2, keepdim=True)


def _blocks(rows: Rows, vocab_size: int, scratch_bytes: int) -> Iterator[tuple[slice, slice]]:
    most = 2**18 if rows.hidden.is_cpu else 2**24
    elements = max(min(scratch_bytes // (_BLOCKS_ALIVE * wide(rows.hidden.dtype).itemsize), most), 2**13)
    blocks = cut_evenly(rows.n, min(math.isqrt(elements), elements // COLUMN_STEP))
    width = max(elements // blocks[0].stop // COLUMN_STEP, 1) * COLUMN_STEP
    return ((block, columns) for block in blocks for columns in cut(vocab_size, width))
