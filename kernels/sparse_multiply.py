"""A sparse matrix in CSR form times a dense one: both gradients of the gathered logits.

One program sums BLOCK_N columns of one output row, from BLOCK_K dense rows at a time. The order is fixed and there are
no atomics, so the bits repeat. It reads one dense row for each entry.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import narrow

_BLOCK_N, _BLOCK_K = 1024, 8  # each of 128 threads owns 8 columns, so no sum crosses threads


@triton.jit(do_not_specialize_on_alignment=["offsets", "index", "values"])
def _sparse_multiply(
    out: tl.tensor,
    offsets: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    dense: tl.tensor,
    width: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    first, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    if ADD and first == end:
        return
    total = tl.zeros((1, BLOCK_N), tl.float32)
    for step in range(first, end, BLOCK_K):
        entries = step + tl.arange(0, BLOCK_K)[:, None]
        sources = tl.load(index + entries, entries < end, -1)
        pointers = dense + sources * row_stride + columns.to(tl.int64) * column_stride
        rows = tl.load(pointers, (sources >= 0) & (columns < width), 0.0).to(tl.float32)
        total += tl.sum(rows * tl.load(values + entries, sources >= 0, 0.0), 0, keep_dims=True)
    target, wanted = out + row * width + columns, columns < width
    if ADD:
        total += tl.load(target, wanted, 0.0).to(tl.float32)
    tl.store(target, narrow(total, out.dtype.element_ty), wanted)


def sparse_multiply_into(
    out: Tensor, offsets: Tensor, index: Tensor, values: Tensor, dense: Tensor, *, add: bool
) -> None:
    """Row i of the contiguous `out` gets Σ values[j] · dense[index[j]], for j from offsets[i] to offsets[i + 1].

    A negative index is skipped. With `add`, a row without entries is not touched.
    """
    n, width = out.shape
    _sparse_multiply[n, -(-width // _BLOCK_N)](
        out=out,
        offsets=offsets.contiguous(),
        index=index.contiguous(),
        values=values.contiguous(),
        dense=dense,
        width=width,
        row_stride=dense.stride(0),
        column_stride=dense.stride(1),
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        ADD=add,
        enable_fp_fusion=True,
    )
