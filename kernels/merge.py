"""Fold the scan's partial sums into the state: the update step of an online softmax.

One program takes BLOCK_M tokens and reads their partials twice, for the maximum and then for the sums, in a fixed
order: there are no atomics, so the bits do not change from run to run. If one of its rows has moved its shift, the
program also rescales what was stored for them. Only a row with a log-prob below −33 moves its shift. The last
merge writes the log-probs as well, which saves a launch.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.logits import VARYING
from fastpref.kernels.numerics import MASKED, log1p, narrow, shift_for
from fastpref.kernels.operands import Operands, StateLayout
from fastpref.kernels.settings import Tile

_BLOCK_M, _TILES = 16, 128


@triton.jit
def _rescale(pointers: tl.tensor, wanted: tl.tensor, factors: tl.tensor) -> None:
    scaled = tl.load(pointers, wanted, 0.0).to(tl.float32) * factors[:, None]
    tl.store(pointers, narrow(scaled, pointers.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=[*VARYING, "tiles"], do_not_specialize_on_alignment=["labels", "logprobs", "index"])
def _merge(
    partials: tl.tensor,
    state: tl.tensor,
    labels: tl.tensor,
    stored: tl.tensor,
    summed: tl.tensor,
    logprobs: tl.tensor,
    index: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    stored_stride: tl.tensor,
    out_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STATS: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live, fields, plane = rows < n, state + rows * STATE.size, tiles * n
    label, old_shift = tl.load(fields + STATE.label, live, 0.0), tl.load(fields + STATE.shift, live, 0.0)
    row_max = tl.load(fields + STATE.row_max, live, MASKED)
    for first in range(0, tiles, TILES):
        j = first + tl.arange(0, TILES)[:, None]
        row_max = tl.maximum(row_max, tl.max(tl.load(partials + j * n + rows, (j < tiles) & live, MASKED), 0))
    shift = shift_for(label, row_max, out_scale, STATE.headroom)

    carry = tl.exp((old_shift - shift) * out_scale)
    sumexp_others = tl.load(fields + STATE.sumexp_others, live, 0.0) * carry
    if STATS:
        moment = tl.load(fields + STATE.moment, live, 0.0) * carry + sumexp_others * (old_shift - shift)
        squares = tl.load(fields + STATE.squares, live, 0.0) * carry * carry
        raw_sum = tl.load(fields + STATE.raw_sum, live, 0.0)
    for first in range(0, tiles, TILES):
        j = first + tl.arange(0, TILES)[:, None]
        slot, wanted = partials + j * n + rows, (j < tiles) & live
        offset = shift_for(label[None, :], tl.load(slot, wanted, MASKED), out_scale, STATE.headroom) - shift[None, :]
        factor = tl.exp(offset * out_scale)
        sums = tl.load(slot + plane, wanted, 0.0) * factor
        sumexp_others += tl.sum(sums, 0)
        if STATS:
            moment += tl.sum(tl.load(slot + 2 * plane, wanted, 0.0) * factor + sums * offset, 0)
            squares += tl.sum(tl.load(slot + 3 * plane, wanted, 0.0) * factor * factor, 0)
            raw_sum += tl.sum(tl.load(slot + 4 * plane, wanted, 0.0), 0)

    tl.debug_barrier()  # several threads hold each row, and all must have read its old fields
    tl.store(fields + STATE.row_max, row_max, live)
    tl.store(fields + STATE.shift, shift, live)
    tl.store(fields + STATE.sumexp_others, sumexp_others, live)
    log_odds = (label - shift) * out_scale - tl.log(sumexp_others)
    tl.store(fields + STATE.log_odds, log_odds, live)
    if logprobs is not None:
        targets = rows if index is None else tl.load(index + rows, live, 0)
        tl.store(logprobs + targets, tl.minimum(log_odds, 0.0) - log1p(tl.exp(-tl.abs(log_odds))), live)
    if STATS:
        tl.store(fields + STATE.moment, moment, live)
        tl.store(fields + STATE.squares, squares, live)
        tl.store(fields + STATE.raw_sum, raw_sum, live)

    if stored is not None:
        stored_rows = stored + rows.to(tl.int64) * stored_stride
        moved, lanes = live & (shift > label), tl.arange(0, BLOCK_N)[None, :]
        if tl.max(moved.to(tl.int32)) > 0:
            for tile in range(tiles):
                tile_shift = shift_for(
                    label, tl.load(partials + tile * n + rows, live, MASKED), out_scale, STATE.headroom
                )
                pointers = stored_rows[:, None] + tile * BLOCK_N + lanes
                _rescale(pointers, moved[:, None], tl.exp((tile_shift - shift) * out_scale))
            if summed is not None:
                for k in range(0, hidden_size, BLOCK_N):
                    sum_pointers = summed + rows.to(tl.int64)[:, None] * hidden_size + k + lanes
                    _rescale(sum_pointers, moved[:, None] & (k + lanes < hidden_size), carry)
            tl.debug_barrier()
        if summed is None:
            column = tl.load(labels + rows, live, -1) - start
            entry = sumexp_others * (label * label - 1.0) if SOFTCAP else -sumexp_others
            tl.store(
                stored_rows + column, narrow(entry, stored.dtype.element_ty), (column >= 0) & (column < vocab_size)
            )


def merge(
    operands: Operands,
    partials: Tensor,
    state: Tensor,
    layout: StateLayout,
    stored: Tensor | None,
    summed: Tensor | None,
    logprobs: Tensor | None,
    index: Tensor | None,
    tile: Tile,
) -> None:
    """Add `partials` to `state`, and bring the `stored` exponentials to each row's final shift.

    `summed` is a running sum of products with earlier exponentials, and is rescaled with them. Without it this scan is
    the last one, and the label's column of `stored` gets −sumexp_others, times a softcap's derivative. The
    log-probs go to the rows `index` of the contiguous `logprobs`, or to all of them.
    """
    planes, tiles, n = partials.shape
    _merge[(-(-n // _BLOCK_M),)](
        partials=partials,
        state=state,
        labels=operands.labels,
        stored=stored,
        summed=summed,
        logprobs=logprobs,
        index=None if logprobs is None else index,
        n=n,
        tiles=tiles,
        vocab_size=operands.weight.shape[0],
        start=operands.start,
        hidden_size=operands.weight.shape[1],
        stored_stride=0 if stored is None else stored.stride(0),
        out_scale=operands.out_scale,
        STATE=layout,
        BLOCK_M=_BLOCK_M,
        TILES=_TILES,
        BLOCK_N=tile.part_n,
        STATS=planes > 2,
        SOFTCAP=operands.tanh_scale is not None,
        enable_fp_fusion=True,
    )
