"""Fold the scan's partial sums into the state.

One program takes BLOCK_M tokens and reads their partials twice, for the maximum and then for the sums, in a fixed
order: there are no atomics, so the bits do not change from run to run. If one of its rows has moved its shift, the
program also rescales what was stored for them. That takes a log-prob below −33, and costs nothing otherwise.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref._engine.head import Head
from fastpref.kernels.fields import FIELDS, LABEL, LOG_ODDS, MOMENT, RAW_SUM, ROW_MAX, SHIFT, SQUARES, SUMEXP_OTHERS
from fastpref.kernels.logits import VARYING
from fastpref.kernels.numerics import MASKED, narrow, shift_for
from fastpref.kernels.settings import Tile

_BLOCK_M, _TILES = 16, 128


@triton.jit
def _rescale(pointers: tl.tensor, wanted: tl.tensor, factors: tl.tensor) -> None:
    scaled = tl.load(pointers, wanted, 0.0).to(tl.float32) * factors[:, None]
    tl.store(pointers, narrow(scaled, pointers.dtype.element_ty), wanted)


@triton.jit(do_not_specialize=[*VARYING, "tiles"], do_not_specialize_on_alignment=["labels"])
def _merge(
    partials: tl.tensor,
    state: tl.tensor,
    labels: tl.tensor,
    stored: tl.tensor,
    summed: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    stored_stride: tl.tensor,
    out_scale: tl.tensor,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STATS: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live, fields, plane = rows < n, state + rows * FIELDS, tiles * n
    label, old_shift = tl.load(fields + LABEL, live, 0.0), tl.load(fields + SHIFT, live, 0.0)
    row_max = tl.load(fields + ROW_MAX, live, MASKED)
    for first in range(0, tiles, TILES):
        j = first + tl.arange(0, TILES)[:, None]
        row_max = tl.maximum(row_max, tl.max(tl.load(partials + j * n + rows, (j < tiles) & live, MASKED), 0))
    shift = shift_for(label, row_max, out_scale)

    carry = tl.exp((old_shift - shift) * out_scale)
    sumexp_others = tl.load(fields + SUMEXP_OTHERS, live, 0.0) * carry
    if STATS:
        moment = tl.load(fields + MOMENT, live, 0.0) * carry + sumexp_others * (old_shift - shift)
        squares = tl.load(fields + SQUARES, live, 0.0) * carry * carry
        raw_sum = tl.load(fields + RAW_SUM, live, 0.0)
    for first in range(0, tiles, TILES):
        j = first + tl.arange(0, TILES)[:, None]
        slot, wanted = partials + j * n + rows, (j < tiles) & live
        offset = shift_for(label[None, :], tl.load(slot, wanted, MASKED), out_scale) - shift[None, :]
        factor = tl.exp(offset * out_scale)
        sums = tl.load(slot + plane, wanted, 0.0) * factor
        sumexp_others += tl.sum(sums, 0)
        if STATS:
            moment += tl.sum(tl.load(slot + 2 * plane, wanted, 0.0) * factor + sums * offset, 0)
            squares += tl.sum(tl.load(slot + 3 * plane, wanted, 0.0) * factor * factor, 0)
            raw_sum += tl.sum(tl.load(slot + 4 * plane, wanted, 0.0), 0)

    tl.debug_barrier()  # several threads hold each row, and all must have read its old fields
    tl.store(fields + ROW_MAX, row_max, live)
    tl.store(fields + SHIFT, shift, live)
    tl.store(fields + SUMEXP_OTHERS, sumexp_others, live)
    tl.store(fields + LOG_ODDS, (label - shift) * out_scale - tl.log(sumexp_others), live)
    if STATS:
        tl.store(fields + MOMENT, moment, live)
        tl.store(fields + SQUARES, squares, live)
        tl.store(fields + RAW_SUM, raw_sum, live)

    if stored is not None:
        stored_rows = stored + rows.to(tl.int64) * stored_stride
        moved, lanes = live & (shift > label), tl.arange(0, BLOCK_N)[None, :]
        if tl.max(moved.to(tl.int32)) > 0:
            for tile in range(tiles):
                tile_shift = shift_for(label, tl.load(partials + tile * n + rows, live, MASKED), out_scale)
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
    head: Head,
    partials: Tensor,
    labels: Tensor,
    state: Tensor,
    stored: Tensor | None,
    summed: Tensor | None,
    tile: Tile,
) -> None:
    """Update `state`, and with it `stored` and `summed`, as `Backend.scan` describes."""
    planes, tiles, n = partials.shape
    _merge[(-(-n // _BLOCK_M),)](
        partials=partials,
        state=state,
        labels=labels,
        stored=stored,
        summed=summed,
        n=n,
        tiles=tiles,
        vocab_size=head.vocab_size,
        start=head.start,
        hidden_size=head.weight.shape[1],
        stored_stride=0 if stored is None else stored.stride(0),
        out_scale=head.out_scale,
        BLOCK_M=_BLOCK_M,
        TILES=_TILES,
        BLOCK_N=tile.block_n,
        STATS=planes > 2,
        SOFTCAP=head.softcap is not None,
    )
