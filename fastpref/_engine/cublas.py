"""Matrix products on a GPU. They sum in float32 whatever PyTorch's global flags say about 16-bit operands.

float32 operands follow the user's choice of TF32, as PyTorch's own matmuls do.
"""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

_NARROW_SUMS = {
    torch.bfloat16: ("allow_bf16_reduced_precision_reduction",),
    torch.float16: ("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"),
}
_FLAGS_LOCK = threading.Lock()
_LEAST_SPLIT = 256  # a narrower product is not worth a second launch


def multiplies(operand: Tensor) -> bool:
    """Whether this is on a GPU that multiplies its dtype into float32. A T4 or a V100 has no such bfloat16."""
    return operand.is_cuda and (operand.dtype != torch.bfloat16 or _has_bfloat16(operand.device))


def allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


@functools.cache
def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`, rounded once. `out` has the operands' dtype or float32.

    cuBLAS's fastest kernels want the contiguous extent of `a` to be a multiple of 8. Stored exponentials have aligned
    rows, but an odd vocabulary such as GPT-2's 50,257 ends unaligned. Its last V % 8 columns are multiplied apart.
    """
    rows, inner = a.shape
    with _float32_sums(a.dtype):
        if a.stride(0) == 1 and (split := _split(rows, a.stride(1))):
            _addmm(out[:split], a[:split], b, add)
            _addmm(out[split:], a[split:], b, add)
        elif a.stride(1) == 1 and out.element_size() > 2 and (split := _split(inner, a.stride(0))):
            _addmm(out, a[:, :split], b[:split], add)
            _addmm(out, a[:, split:], b[split:], True)
        else:
            _addmm(out, a, b, add)


def _split(extent: int, stride: int) -> int:
    """Where to divide an extent, or 0 if that would gain nothing."""
    return extent // 8 * 8 if extent % 8 and stride % 8 == 0 and extent > _LEAST_SPLIT else 0


def _addmm(out: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    if out.dtype == a.dtype:
        out.addmm_(a, b, beta=int(add))
    else:
        torch.addmm(out, a, b, out_dtype=out.dtype, beta=int(add), out=out)


@contextmanager
def _float32_sums(dtype: torch.dtype) -> Iterator[None]:
    """Turn off the flags that allow 16-bit sums, for one launch. They belong to the process, hence the lock."""
    flags = torch.backends.cuda.matmul
    with _FLAGS_LOCK:
        allowed = [name for name in _NARROW_SUMS.get(dtype, ()) if getattr(flags, name)]
        try:
            for name in allowed:
                setattr(flags, name, False)
            yield
        finally:
            for name in allowed:
                setattr(flags, name, True)
