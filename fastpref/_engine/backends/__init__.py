"""What a backend provides, and which one a call gets."""

import functools
import importlib
import importlib.util
from typing import Protocol, cast

import torch
from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.rows import Rows

NAMES = ("auto", "triton", "torch")


class Backend(Protocol):
    """The steps that the schedules are made of. `scratch_bytes` is the memory that a step may take for itself."""

    CHUNK_BYTES: int
    """The most memory worth giving to a chunk of exponentials that is used at once, and then overwritten."""

    def start_state(self, head: Head, rows: Rows) -> Tensor:
        """A new state, which knows each label's raw logit."""

    def scan(
        self,
        head: Head,
        rows: Rows,
        state: Tensor,
        *,
        stats: bool,
        scratch_bytes: int,
        stored: Tensor | None = None,
        summed: Tensor | None = None,
    ) -> None:
        """Add these columns to the state, and write their e, times a softcap's derivative, to `stored`.

        `summed` is a running sum of products with earlier values of e, and is rescaled where a shift moves. Without it,
        a scan that stores is taken to be the last, and puts `label_entry` in the label's column instead of 0.
        """

    def logit_grads(
        self, head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
    ) -> None:
        """Recompute these columns, and write the gradient that `gradient_terms` describes."""

    def scale_rows(self, source: Tensor, factors: Tensor, out: Tensor, index: Tensor | None = None) -> None:
        """`out[index] = source * factors[:, None]`, rounded once."""

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
        """`out = a @ b`, or `out += a @ b`, rounded once. `out` has the operands' dtype or the wide one."""


@functools.cache
def choose(name: str, device: torch.device, dtype: torch.dtype) -> str:
    """`"triton"` or `"torch"`, or the reason why the kernels that were asked for cannot run."""
    if name == "torch" or (name == "auto" and device.type != "cuda"):
        return "torch"
    obstacle = _obstacle_to_triton(device, dtype)
    if obstacle and name == "triton":
        raise ValueError(f"backend='triton' {obstacle}. Use backend='torch' or 'auto'.")
    return "torch" if obstacle else "triton"


@functools.cache
def load(name: str, device: torch.device, dtype: torch.dtype) -> Backend:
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
