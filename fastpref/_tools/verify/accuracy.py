"""How close a kernel's result must be to the float64 reference on the same rounded inputs."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

VALUE_TOLERANCE = 2e-4
GRADIENT_TOLERANCE = {torch.bfloat16: 5e-3, torch.float16: 1e-3, torch.float32: 5e-5, torch.float64: 1e-10}
_LARGEST_OVER_NORM = 3  # one entry may be further off than the norm, but a single bad row must not hide in it


class Finding(NamedTuple):
    quantity: str
    error: float
    tolerance: float

    @classmethod
    def failure(cls, quantity: str) -> "Finding":
        """For a check that gave no result to compare."""
        return cls(quantity, math.inf, VALUE_TOLERANCE)

    @property
    def severity(self) -> float:
        """Above 1 is a failure, and so is NaN."""
        return math.inf if math.isnan(self.error) else self.error / self.tolerance


def compare_values(quantity: str, actual: Tensor, expected: Tensor, tolerance: float = VALUE_TOLERANCE) -> Finding:
    """The largest absolute error. Past 100, where float32 itself is coarser than the tolerance, it is relative."""
    if actual.shape != expected.shape:
        return Finding(quantity, math.inf, tolerance)
    expected = expected.detach().double()
    return Finding(
        quantity, _largest((actual.detach().double() - expected) / (expected.abs() / 100).clamp(min=1)), tolerance
    )


def compare_gradients(quantity: str, actual: Tensor | None, expected: Tensor, tolerance: float) -> Finding:
    """The relative error in norm, or a third of that of the largest entry, whichever is worse."""
    if actual is None or actual.shape != expected.shape:
        return Finding(quantity, math.inf, tolerance)
    error, scale = actual.to(expected.dtype) - expected, _largest(expected)
    if scale == 0:
        return Finding(quantity, math.inf if error.any() else 0.0, tolerance)
    in_norm = float(error.div_(scale).norm() / (expected / scale).norm())
    return Finding(quantity, max(in_norm, _largest(error) / _LARGEST_OVER_NORM), tolerance)


def compare_divergences(kind: str, actual: Tensor, expected: Tensor, dtype: torch.dtype) -> Finding:
    """The relative error in norm, for heads that nearly agree. In bfloat16, JSD is summed from 16-bit stored values."""
    tolerance = 3e-3 if kind == "jsd" and dtype == torch.bfloat16 else 1e-3
    return compare_gradients("divergence", actual.detach(), expected.detach(), tolerance)


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0
