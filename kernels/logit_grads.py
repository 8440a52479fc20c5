"""Recompute tiles of logits and store their gradient, for the columns that the forward pass did not cache.

The state is final by now, so a tile needs no maximum and no sum. A program reads five numbers a row and writes its
tile in the inputs' dtype.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.logits import VARYING, locate, raw_tile, store_tile, tiling
from fastpref.kernels.numerics import LOG2E, MASKED
from fastpref.kernels.operands import Operands, StateLayout
from fastpref.kernels.settings import chip_of


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["labels", "terms"])
def _logit_grads(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    labels: tl.tensor,
    state: tl.tensor,
    terms: tl.tensor,
    n: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    out_stride: tl.tensor,
    out_scale: tl.tensor,
    tanh_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(n, BLOCK_M), tl.cdiv(vocab_size, BLOCK_N)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        i, j = locate(tile, row_tiles, column_tiles, GROUP)
        row, column = i * BLOCK_M, j * BLOCK_N
        raw = raw_tile(
            hidden, weight, bias, row, column, n, vocab_size, hidden_size, stride_v, stride_h, tanh_scale,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, PRECISION,
        )  # fmt: skip
        rows, lanes = (row + tl.arange(0, BLOCK_M))[:, None], tl.arange(0, BLOCK_N)[None, :]
        live = rows < n
        label_lane = tl.load(labels + rows, live, -1).to(tl.int32) - start - column
        shifted = raw - tl.load(state + rows * STATE.size + STATE.shift, live, 0.0)

        factor = tl.load(terms + rows * 3, live, 0.0)
        if ENTROPY:
            if bias is not None:  # a bias of −inf would give 0 · −inf
                shifted = tl.where(shifted < MASKED, MASKED, shifted)
            factor += tl.load(terms + rows * 3 + 1, live, 0.0) * shifted
        grad = tl.exp2(shifted * (out_scale * LOG2E)) * factor
        grad = tl.where(lanes == label_lane, tl.load(terms + rows * 3 + 2, live, 0.0), grad)
        if tanh_scale is not None:
            grad -= grad * raw * raw
        store_tile(out, grad, row, column, n, out_stride, TMA)


def logit_grads(
    operands: Operands, state: Tensor, layout: StateLayout, terms: Tensor, out: Tensor, *, entropy: bool
) -> None:
    """Fill `out` with e · (a + b · (raw − shift)), and c in the label's column, where `terms` is `[n, 3]` of (a, b, c).

    A softcap multiplies both by 1 − raw². The padding columns of `out` receive arbitrary values.
    """
    grid, shared = tiling(operands, out, chip_of(out.device).tile(out.dtype, storing=True))
    _logit_grads[grid](**shared, state=state, terms=terms, STATE=layout, ENTROPY=entropy)
