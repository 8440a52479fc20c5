"""Recompute tiles of logits and store their gradient, for the columns that the forward pass did not cache.

The state is final by now, so a tile needs no maximum and no sum. A program reads five numbers a row and writes its
tile in the inputs' dtype.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.logits import VARYING, locate, product_tile, raw_logits, store_tile, tile_for, tiling_with_output
from fastpref.kernels.numerics import LOG2E, at_least_masked
from fastpref.kernels.operands import Operands, StateLayout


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
    PARTS: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    ENTROPY: tl.constexpr,
) -> None:
    row_tiles, column_tiles = tl.cdiv(n, BLOCK_M), tl.cdiv(vocab_size, BLOCK_N)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=bias is None):
        i, j = locate(tile, row_tiles, column_tiles, GROUP)
        row = i * BLOCK_M
        product = product_tile(
            hidden, weight, bias, row, j * BLOCK_N, n, vocab_size, hidden_size, stride_v, stride_h,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, PRECISION,
        )  # fmt: skip
        rows, lanes = (row + tl.arange(0, BLOCK_M))[:, None], tl.arange(0, BLOCK_N // PARTS)[None, :]
        live = rows < n
        label_column = tl.load(labels + rows, live, -1).to(tl.int32) - start
        shift = tl.load(state + rows * STATE.size + STATE.shift, live, 0.0)
        a, c = tl.load(terms + rows * 3, live, 0.0), tl.load(terms + rows * 3 + 2, live, 0.0)
        for part in tl.static_range(PARTS):
            raw, column = raw_logits(product, tanh_scale, part, PARTS), j * BLOCK_N + part * (BLOCK_N // PARTS)
            shifted, factor = raw - shift, a
            if ENTROPY:
                if bias is not None:  # a bias of −inf would give 0 · −inf
                    shifted = at_least_masked(shifted)
                factor = a + tl.load(terms + rows * 3 + 1, live, 0.0) * shifted
            grad = tl.where(lanes == label_column - column, c, tl.exp2(shifted * (out_scale * LOG2E)) * factor)
            if tanh_scale is not None:
                grad -= grad * raw * raw
            store_tile(out, grad, row, column, n, out_stride, TMA)


def logit_grads(
    operands: Operands, state: Tensor, layout: StateLayout, terms: Tensor, out: Tensor, *, entropy: bool
) -> None:
    """Fill `out` with e · (a + b · (raw − shift)), and c in the label's column, where `terms` is `[n, 3]` of (a, b, c).

    A softcap multiplies both by 1 − raw². The padding columns of `out` receive arbitrary values.
    """
    grid, shared = tiling_with_output(operands, out, tile_for(operands, storing=True))
    _logit_grads[grid](**shared, state=state, terms=terms, STATE=layout, ENTROPY=entropy)
