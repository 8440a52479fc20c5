"""Matrix products that sum in float32 or wider, whatever the inputs. A GPU's are in `cublas`."""

import functools

import torch
from torch import Tensor

from fastpref._engine import cublas
from fastpref._engine.workspace import cut

_SLAB = 512  # without a mixed-precision matmul, operands are widened this many rows and columns at a time


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def difference_dtype(operand: Tensor) -> torch.dtype:
    """What two heads' logits are summed in. Their gradient is their difference, about 0.01 at a KL of 1e-4.

    A float32 sum is off by some 1e-5 at a real model's logits, which only bfloat16's tolerance hides. On a GPU, float16
    stays on the tensor cores, and so does float32 if the user allows TF32. Apple's GPUs have no float64.
    """
    if operand.is_cpu:
        is_exact = operand.dtype != torch.bfloat16
    else:
        is_exact = operand.is_cuda and operand.dtype == torch.float32 and not cublas.allows_tf32()
    return torch.float64 if is_exact else wide(operand.dtype)


def has_bfloat16_instructions() -> bool:
    """Whether oneDNN multiplies bfloat16 in hardware here. The variables that hold it or ATen to less are respected."""
    return _has_avx512_bfloat16() and bool(torch.backends.mkldnn.enabled)


@functools.cache
def _has_avx512_bfloat16() -> bool:
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.cpu._is_avx512_bf16_supported()
        and torch.backends.mkldnn.is_available()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def product(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b`, as exact as if the operands were in `dtype`, which by default is the wide one."""
    out = a.new_empty((a.shape[0], b.shape[1]), dtype=dtype or wide(a.dtype))
    is_native = a.dtype == out.dtype or (cublas.multiplies(a) and out.dtype == torch.float32)
    multiply = multiply_into if is_native else _multiply_widened
    multiply(out, a, b, add=False, scratch_bytes=2 * out.nbytes)
    return out


def multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool, scratch_bytes: int) -> None:
    """`out = a @ b`, or `out += a @ b`, rounded once. `out` has the operands' dtype or the wide one."""
    stays_narrow = a.is_cpu and a.dtype == torch.bfloat16 and has_bfloat16_instructions()
    if cublas.multiplies(a):
        cublas.multiply_into(out, a, b, add=add)
    elif a.dtype == wide(a.dtype) or (stays_narrow and out.dtype == a.dtype):
        out.addmm_(a, b, beta=int(add))
    elif stays_narrow:  # a CPU matmul returns 8 bits, so a second one finds the next 8
        rounded = a @ b
        (out.add_ if add else out.copy_)(rounded)
        out.add_(rounded.addmm_(a, b, beta=-1))
    else:
        _multiply_widened(out, a, b, add=add, scratch_bytes=scratch_bytes)


def _multiply_widened(out: Tensor, a: Tensor, b: Tensor, *, add: bool, scratch_bytes: int) -> None:
    dtype = wide(out.dtype)
    width = min(max(scratch_bytes // (2 * 4 * _SLAB), _SLAB), 8 * _SLAB) * 4 // dtype.itemsize
    for rows in cut(out.shape[0], _SLAB):
        for columns in cut(out.shape[1], width):
            block = out[rows, columns]
            total = block.to(dtype) if add else torch.zeros_like(block, dtype=dtype)
            for inner in cut(a.shape[1], _SLAB):
                total.addmm_(a[rows, inner].to(dtype), b[inner, columns].to(dtype))
            block.copy_(total)
