"""The logits' gradient with an entropy term, from the stored exponentials: one elementwise pass instead of a matmul.

A logit is the logarithm of its e, so the gradient e · (a + b · (raw − shift)) is a function of e. One program reads and
writes a BLOCK_M × BLOCK_N block, 4 bytes an element in 16 bits, and so runs at the speed of memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import at_least_masked, log, narrow
from fastpref.kernels.operands import StateLayout
from fastpref.kernels.settings import chip_of

_BLOCK_M, _BLOCK_N = 16, 256
_TINY = tl.constexpr(torch.finfo(torch.float32).tiny)


@triton.jit(do_not_specialize=["n", "vocab_size"], do_not_specialize_on_alignment=["terms"])
def _exp_to_grads(
    stored: tl.tensor,
    out: tl.tensor,
    state: tl.tensor,
    terms: tl.tensor,
    n: tl.tensor,
    vocab_size: tl.tensor,
    stored_stride: tl.tensor,
    out_stride: tl.tensor,
    out_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROUNDING: tl.constexpr,
    FAST_LOG: tl.constexpr,
) -> None:
    column_blocks = tl.cdiv(vocab_size, BLOCK_N)
    rows = (tl.program_id(0) // column_blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    column = tl.program_id(0) % column_blocks * BLOCK_N
    columns = column + tl.arange(0, BLOCK_N)[None, :]
    live, fields = rows < n, state + rows * STATE.size
    source, target = stored + rows * stored_stride + columns, out + rows * out_stride + columns
    whole = column + BLOCK_N <= vocab_size  # a mask over the columns would move one element at a time
    exp_logits = tl.load(source, live, 0.0) if whole else tl.load(source, live & (columns < vocab_size), 0.0)
    exp_logits = exp_logits.to(tl.float32)

    # In a peaked row, the rounding of the largest e would be most of the error, so its exact logarithm is used.
    top = (tl.load(fields + STATE.row_max, live, 0.0) - tl.load(fields + STATE.shift, live, 0.0)) * out_scale
    top = at_least_masked(top)
    x = log(tl.maximum(exp_logits, _TINY), FAST_LOG)
    x = tl.where(x > top - ROUNDING, top, x)
    a, b = tl.load(terms + rows * 3, live, 0.0), tl.load(terms + rows * 3 + 1, live, 0.0) / out_scale
    grad = tl.where(exp_logits < 0, tl.load(terms + rows * 3 + 2, live, 0.0), exp_logits * (a + b * x))
    if whole:
        tl.store(target, narrow(grad, out.dtype.element_ty), live)
    else:
        tl.store(target, narrow(grad, out.dtype.element_ty), live & (columns < vocab_size))


def exp_to_grads(
    stored: Tensor, out: Tensor, state: Tensor, layout: StateLayout, terms: Tensor, *, out_scale: float
) -> None:
    """Write the gradient that `terms` describes. The label's entry is the negative one. `out` may be `stored`."""
    n, vocab_size = stored.shape
    _exp_to_grads[(-(-n // _BLOCK_M) * -(-vocab_size // _BLOCK_N),)](
        stored=stored,
        out=out,
        state=state,
        terms=terms,
        n=n,
        vocab_size=vocab_size,
        stored_stride=stored.stride(0),
        out_stride=out.stride(0),
        out_scale=out_scale,
        STATE=layout,
        BLOCK_M=_BLOCK_M,
        BLOCK_N=_BLOCK_N,
        ROUNDING=torch.finfo(stored.dtype).eps / 2,
        FAST_LOG=chip_of(stored.device).is_nvidia and stored.element_size() == 2,
        enable_fp_fusion=True,
    )
