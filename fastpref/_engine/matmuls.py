"""Matrix products that sum in float32 or wider, whatever the inputs. On a GPU each is one cuBLAS call."""

import torch
from torch import Tensor

from fastpref._engine.workspace import cut

_SLAB = 512  # without a mixed-precision matmul, operands are widened this many rows and columns at a time


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, not rounded to a 16-bit dtype."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=wide(a.dtype))
    multiply_into(out, a, b, add=False)
    return out


def multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`, rounded once. `out` has the operands' dtype or the wide one."""
    if a.is_cuda and out.dtype != a.dtype:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)
    elif a.is_cuda or a.dtype == wide(a.dtype):
        out.addmm_(a, b, beta=int(add))
    else:
        for rows in cut(out.shape[0], _SLAB):
            for columns in cut(out.shape[1], 8 * _SLAB):
                block = out[rows, columns]
                total = block.float() if add else torch.zeros_like(block, dtype=torch.float32)
                for inner in cut(a.shape[1], _SLAB):
                    total.addmm_(a[rows, inner].float(), b[inner, columns].float())
                block.copy_(total)
