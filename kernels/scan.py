"""The fused matmul and softmax: each tile of logits is summed where it is made, and never reaches memory.

For each row of a tile, a program writes the largest raw logit and the sum of e (8 bytes, or 20 with statistics) for
`merge` to fold into the state. Asked to, it also stores e itself in the inputs' dtype, times a softcap's derivative.
Up to a factor a row, that is the gradient of the logits, so the backward matmuls can read it as it is.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.logits import VARYING, locate, product_tile, raw_logits, store_tile, tiling_with_output
from fastpref.kernels.numerics import LOG2E, MASKED, shift_for
from fastpref.kernels.operands import Operands, StateLayout
from fastpref.kernels.settings import Tile
from fastpref.kernels.top import Offers, offer


@triton.jit(do_not_specialize=[*VARYING, "room", "k"], do_not_specialize_on_alignment=["labels"])
def _scan(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    state: tl.tensor,
    partials: tl.tensor,
    offers: Offers,
    n: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    out_stride: tl.tensor,
    room: tl.tensor,
    k: tl.tensor,
    out_scale: tl.tensor,
    tanh_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    STATS: tl.constexpr,
    RAGGED: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(n, BLOCK_M), tl.cdiv(vocab_size, BLOCK_N)
    plane = column_tiles * PARTS * n
    flatten: tl.constexpr = bias is None and offers is None
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=flatten):
        i, j = locate(tile, row_tiles, column_tiles, GROUP)
        row = i * BLOCK_M
        product = product_tile(
            hidden, weight, bias, row, j * BLOCK_N, n, vocab_size, hidden_size, stride_v, stride_h,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, PRECISION,
        )  # fmt: skip
        rows, lanes = row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N // PARTS)[None, :]
        live = rows < n
        label_column = tl.load(labels + rows, live, -1).to(tl.int32) - start
        label = tl.load(state + rows * STATE.size + STATE.label, live, 0.0)
        for part in tl.static_range(PARTS):
            raw, column = raw_logits(product, tanh_scale, part, PARTS), j * BLOCK_N + part * (BLOCK_N // PARTS)
            slot = partials + (j * PARTS + part) * n + rows
            if STATS:
                tl.store(slot + 4 * plane, tl.sum(raw, 1), live)

            if RAGGED:  # masks every tile: after a branch on the last one, ptxas serialises the matmul instructions
                raw = tl.where(lanes < vocab_size - column, raw, MASKED)
            # The label's column is left out of the sums. Masking it after the exponential is free, as that unit is the
            # bottleneck. With statistics it is masked first, because is_top1 needs a row_max without it.
            is_label = lanes == (label_column - column)[:, None]
            if STATS:
                raw = tl.where(is_label, MASKED, raw)
            row_max = tl.maximum(tl.max(raw, 1), MASKED)
            shifted = raw - shift_for(label, row_max, out_scale, STATE.headroom)[:, None]
            exp_logits = tl.exp2(shifted * (out_scale * LOG2E))
            if not STATS:
                exp_logits = tl.where(is_label, 0.0, exp_logits)
            tl.store(slot, row_max, live)
            tl.store(slot + plane, tl.sum(exp_logits, 1), live)
            if STATS:
                if bias is not None:  # a bias of −inf would give 0 · −inf
                    shifted = tl.maximum(shifted, MASKED)
                tl.store(slot + 2 * plane, tl.sum(exp_logits * shifted, 1), live)
                tl.store(slot + 3 * plane, tl.sum(exp_logits * exp_logits, 1), live)
            if out is not None:
                if tanh_scale is not None:
                    exp_logits -= exp_logits * raw * raw
                store_tile(out, exp_logits, row, column, n, out_stride, TMA)
            if offers is not None:
                offer(raw, rows, live, start + column, offers, room, k)


def partials_shape(vocab_size: int, n: int, tile: Tile, *, stats: bool) -> tuple[int, int, int]:
    """Planes (row_max, sumexp_others, then moment, squares and raw_sum), column tiles and rows."""
    return 5 if stats else 2, -(-vocab_size // tile.block_n) * tile.parts, n


def scan(
    operands: Operands,
    state: Tensor,
    layout: StateLayout,
    out: Tensor | None,
    tile: Tile,
    *,
    stats: bool,
    offers: Offers | None = None,
    k: int = 0,
) -> Tensor:
    """The partial sums of each tile. With `out`, e is stored there against each tile's own shift.

    With `offers` and no statistics, each tile appends its candidates for the `k` largest raw logits.
    """
    vocab_size = operands.weight.shape[0]
    partials = state.new_empty(partials_shape(vocab_size, state.shape[0], tile, stats=stats))
    grid, shared = tiling_with_output(operands, out, tile)
    ragged = vocab_size % tile.block_n != 0
    shared |= {"offers": offers, "room": 0 if offers is None else offers.logits.shape[1], "k": k}
    _scan[grid](**shared, state=state, partials=partials, STATE=layout, STATS=stats, RAGGED=ragged)
    return partials
