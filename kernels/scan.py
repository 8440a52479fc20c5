"""The fused matmul and softmax: each tile of logits is summed where it is made, and never reaches memory.

For each row of a tile, a program writes the largest raw logit and the sum of e (8 bytes, or 20 with statistics) for
`merge` to fold into the state. Asked to, it also stores e itself in the inputs' dtype, times a softcap's derivative.
Up to a factor a row, that is the gradient of the logits, so the backward matmuls can read it as it is.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpref._engine.head import Head
from fastpref.kernels.fields import FIELDS, LABEL
from fastpref.kernels.logits import VARYING, locate, raw_tile, store_tile, tiling
from fastpref.kernels.numerics import LOG2E, MASKED, shift_for
from fastpref.kernels.settings import Tile


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["labels"])
def _scan(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    state: tl.tensor,
    partials: tl.tensor,
    n: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    column_stride: tl.tensor,
    depth_stride: tl.tensor,
    out_stride: tl.tensor,
    out_scale: tl.tensor,
    tanh_scale: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    STATS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(n, BLOCK_M), tl.cdiv(vocab_size, BLOCK_N)
    plane = column_tiles * n
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        i, j = locate(tile, row_tiles, column_tiles, GROUP)
        row, column = i * BLOCK_M, j * BLOCK_N
        raw = raw_tile(
            hidden, weight, bias, row, column, n, vocab_size, hidden_size, column_stride, depth_stride, tanh_scale,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, PRECISION,
        )  # fmt: skip
        rows, lanes = row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
        live = rows < n
        label_lane = tl.load(labels + rows, live, -1).to(tl.int32) - start - column
        label = tl.load(state + rows * FIELDS + LABEL, live, 0.0)
        slot = partials + j * n + rows
        if STATS:
            tl.store(slot + 4 * plane, tl.sum(raw, 1), live)

        if RAGGED:  # not a branch on the last tile: ptxas would then wait for each matmul instruction
            raw = tl.where(lanes < vocab_size - column, raw, MASKED)
        # The label's column is masked beside the exponentials, which leave other units idle, unless is_top1 needs a
        # row_max without it.
        is_label = lanes == label_lane[:, None]
        if STATS:
            raw = tl.where(is_label, MASKED, raw)
        row_max = tl.maximum(tl.max(raw, 1), MASKED)
        above = raw - shift_for(label, row_max, out_scale)[:, None]
        e = tl.exp2(above * (out_scale * LOG2E))
        if not STATS:
            e = tl.where(is_label, 0.0, e)
        tl.store(slot, row_max, live)
        tl.store(slot + plane, tl.sum(e, 1), live)
        if STATS:
            if bias is not None:  # it may ban a token with −inf
                above = tl.maximum(above, MASKED)
            tl.store(slot + 2 * plane, tl.sum(e * above, 1), live)
            tl.store(slot + 3 * plane, tl.sum(e * e, 1), live)
        if out is not None:
            if tanh_scale is not None:
                e -= e * raw * raw
            store_tile(out, e, row, column, n, out_stride, TMA)


def partials_shape(head: Head, n: int, tile: Tile, *, stats: bool) -> tuple[int, int, int]:
    """Planes (row_max, sumexp_others, then moment, squares and raw_sum), column tiles and rows."""
    return 5 if stats else 2, -(-head.vocab_size // tile.block_n), n


def scan(
    head: Head, hidden: Tensor, labels: Tensor, state: Tensor, out: Tensor | None, tile: Tile, *, stats: bool
) -> Tensor:
    """The partial sums of each tile. With `out`, e is stored there against each tile's own shift."""
    partials = hidden.new_empty(partials_shape(head, hidden.shape[0], tile, stats=stats), dtype=torch.float32)
    grid, shared = tiling(head, hidden, out, tile)
    ragged = head.vocab_size % tile.block_n != 0
    _scan[grid](**shared, labels=labels, state=state, partials=partials, STATS=stats, RAGGED=ragged)
    return partials
