"""Which backend a call gets."""

import functools
import importlib
import importlib.util
import warnings
from typing import Literal, cast, get_args

import torch

from fastpref._engine.backends.protocol import Backend

BackendName = Literal["auto", "triton", "torch", "cpu"]
NAMES = get_args(BackendName)

_WORTH_A_BUILD = 2**30  # multiply-adds: 38 tokens at the head of a 135M model


def choose(name: str, device: torch.device, dtype: torch.dtype, multiply_adds: int = 0) -> str:
    """`"triton"`, `"cpu"` or `"torch"`. Kernels that were asked for by name and cannot run are an error.

    `multiply_adds` is the size of the call's work: scored tokens × V × H.
    """
    return _choose(name, device, dtype, multiply_adds >= _WORTH_A_BUILD)


def load(name: str, device: torch.device, dtype: torch.dtype, multiply_adds: int = 0) -> Backend:
    return _module(choose(name, device, dtype, multiply_adds))


@functools.cache
def _module(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"{__name__}.{name}_backend"))


@functools.cache
def _choose(name: str, device: torch.device, dtype: torch.dtype, is_large: bool) -> str:
    if name == "auto":
        if device.type == "cuda" and _obstacle_to_triton(device, dtype) is None:
            return "triton"
        # Elsewhere ATen has no micro-kernel, and calls BLAS for each tile.
        has_micro_kernel = torch.backends.cpu.get_cpu_capability().startswith("AVX")
        suits = is_large and device.type == "cpu" and dtype != torch.float64 and has_micro_kernel
        return "cpu" if suits and _builds_or_warns() else "torch"
    if name != "torch" and (obstacle := (_obstacle_to_cpu if name == "cpu" else _obstacle_to_triton)(device, dtype)):
        raise ValueError(f"backend={name!r} {obstacle}. Use backend='torch' or 'auto'.")
    return name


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


def _obstacle_to_cpu(device: torch.device, dtype: torch.dtype) -> str | None:
    if dtype == torch.float64:
        return "does not compute in float64"
    if device.type != "cpu":
        return f"needs CPU tensors, and these are on {device}"
    return (failure := _build_failure()) and f"cannot run: its kernels {failure}"


@functools.cache
def _build_failure() -> str | None:
    from fastpref.kernels.cpu.build import BuildError

    try:
        _module("cpu")
    except BuildError as error:
        return str(error)
    return None


@functools.cache
def _builds_or_warns() -> bool:
    if failure := _build_failure():
        warnings.warn(f"fastpref uses its slower PyTorch backend, because the CPU kernels {failure}.", stacklevel=2)
    return failure is None
