"""Scale, round and scatter rows in one trip through memory: the only elementwise work around the gradient matmuls.

One program moves BLOCK_M rows. In place, a row whose factor is exactly 1 is neither read nor written. So the usual
`loss.backward()` of a single-pass loss does not read its weight gradient again.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import narrow

_BLOCK_M, _BLOCK_K = 16, 512


@triton.jit(do_not_specialize=["n", "factor_stride"], do_not_specialize_on_alignment=["factors", "index"])
def _scale_rows(
    source: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    index: tl.tensor,
    n: tl.tensor,
    hidden_size: tl.tensor,
    factor_stride: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IN_PLACE: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    live = rows < n
    factor = tl.load(factors + rows * factor_stride, live, 1.0)
    targets = rows if index is None else tl.load(index + rows, live, 0)
    if IN_PLACE:
        live &= factor != 1.0
    for step in range(tl.cdiv(hidden_size, BLOCK_K)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        wanted = live & (k < hidden_size)
        scaled = tl.load(source + rows * hidden_size + k, wanted, 0.0).to(tl.float32) * factor
        tl.store(out + targets * hidden_size + k, narrow(scaled, out.dtype.element_ty), wanted)


def scale_rows(source: Tensor, factors: Tensor, out: Tensor, index: Tensor | None = None) -> None:
    """`out[index] = source * factors[:, None]`, for contiguous matrices."""
    n, hidden_size = source.shape
    _scale_rows[(-(-n // _BLOCK_M),)](
        source=source,
        factors=factors,
        out=out,
        index=index,
        n=n,
        hidden_size=hidden_size,
        factor_stride=factors.stride(0),
        BLOCK_M=_BLOCK_M,
        BLOCK_K=_BLOCK_K,
        IN_PLACE=out is source,
        num_warps=8,
        enable_fp_fusion=True,
    )
