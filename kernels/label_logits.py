"""Start each token's state with its label's raw logit.

One program multiplies BLOCK_M hidden states by their labels' weight rows and keeps the diagonal. A plain dot product
would be less work, but tensor cores round differently from it, always in the same direction. The label's logit
would be biased against the others, and that adds up over a sequence. Reads 2 × n × H elements, and writes the state.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.logits import VARYING, first_product, tile_for
from fastpref.kernels.numerics import MASKED, at_least_masked, multiply, tanh
from fastpref.kernels.operands import Operands, StateLayout
from fastpref.kernels.settings import chip_of

_BLOCK_M = 64  # the fewest rows for which Hopper uses the same matmul instruction as in the scan


@triton.jit(do_not_specialize=VARYING, do_not_specialize_on_alignment=["labels"])
def _label_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    labels: tl.tensor,
    state: tl.tensor,
    n: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    tanh_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK_M)
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + lanes
    columns = tl.load(labels + rows, rows < n, -1) - start
    here = (columns >= 0) & (columns < vocab_size)
    product = first_product(bias, columns, here, BLOCK_M)
    for step in range(tl.cdiv(hidden_size, BLOCK_K)):
        k = (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
        wanted = here[:, None] & (k < hidden_size)
        h = tl.load(hidden + rows[:, None] * hidden_size + k, wanted, 0.0)
        w = tl.load(weight + columns[:, None] * stride_v + k.to(tl.int64) * stride_h, wanted, 0.0)
        product = multiply(h, w, product, PRECISION)
    diagonal = tl.sum(tl.where(lanes[:, None] == lanes[None, :], product, 0.0), 1)
    label = (diagonal if tanh_scale is None else tanh(diagonal * tanh_scale))[:, None]

    field = tl.arange(0, STATE.size)[None, :]
    fresh = tl.where(field == STATE.label, label, tl.where(field == STATE.row_max, MASKED, 0.0))
    fresh = tl.where(field == STATE.shift, at_least_masked(label), fresh)
    tl.store(state + rows[:, None] * STATE.size + field, fresh, rows[:, None] < n)


def start_state(operands: Operands, layout: StateLayout) -> Tensor:
    """A new state. A label outside this part of the head gets the raw logit 0."""
    hidden = operands.hidden
    chip, (n, hidden_size) = chip_of(hidden.device), hidden.shape
    tile = tile_for(operands, storing=False)
    state = hidden.new_empty((n, layout.size), dtype=torch.float32)
    _label_logits[(-(-n // _BLOCK_M),)](
        hidden=hidden,
        weight=operands.weight,
        bias=operands.bias,
        labels=operands.labels,
        state=state,
        n=n,
        vocab_size=operands.weight.shape[0],
        start=operands.start,
        hidden_size=hidden_size,
        stride_v=operands.weight.stride(0),
        stride_h=operands.weight.stride(1),
        tanh_scale=operands.tanh_scale,
        STATE=layout,
        BLOCK_M=_BLOCK_M,
        BLOCK_K=tile.block_k,
        PRECISION=chip.precision,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )
    return state
