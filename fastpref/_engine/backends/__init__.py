"""Which backend a call gets."""

import functools
import importlib
import importlib.util
from typing import Literal, cast, get_args

import torch
from torch import Tensor

from fastpref._engine.backends.protocol import Backend
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows

BackendName = Literal["auto", "triton", "torch", "cpu"]
NAMES = get_args(BackendName)


@functools.cache
def choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """`"triton"` or `"torch"`, or the reason why the kernels that were asked for cannot run."""
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return "torch"
    obstacle = _obstacle_to_triton(device, dtype)
    if obstacle and name == "triton":
        raise ValueError(f"backend='triton' {obstacle}. Use backend='torch' or 'auto'.")
    return "torch" if obstacle else "triton"


def load(name: str, device: torch.device, dtype: torch.dtype, multiply_adds: int = 0) -> Backend:
    """`multiply_adds` is the size of the call's work: scored tokens × V × H."""
    return cast(Backend, importlib.import_module(f"{__name__}.{choose(name, device, dtype)}_backend"))


def _obstacle_to_triton(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "does not compute in float64"
    if importlib.util.find_spec("triton") is None:
        return "needs Triton, which is not installed"
    from fastpref.kernels.settings import INTERPRETED

    if device.type != "cuda" and not (INTERPRETED and device.type == "cpu"):
        return f"needs GPU tensors, or CPU tensors with TRITON_INTERPRET=1 set at start-up, and these are on {device}"
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return f"needs compute capability 8.0 or later, which {torch.cuda.get_device_name(device)} lacks"
    return None
