"""What the operators have in common."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpref._autograd.inputs import Settings
from fastpref._engine.grads import Grads
from fastpref._engine.rows import scored_positions

WAITS = (torch.Tag.cudagraph_unsafe,)
"""The tags of an operator that reads values on the host, which a CUDA graph would not do again when it is replayed."""


def scored_rows(labels: Tensor, positions: Tensor | None, weight: Tensor, call: Settings) -> np.ndarray:
    if positions is None:
        return scored_positions(labels.cpu(), call.ignore_index, weight.shape[0])
    return positions.cpu().numpy()  # a hook on saved tensors may have moved them


def as_operator_outputs(grads: Grads, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return None, so a gradient that is not wanted is empty."""
    hidden, weight, bias = (like.new_empty(0) if grad is None else grad for grad in grads)
    return hidden, weight, bias


def blank_gradients(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool], *others: Any
) -> tuple[Tensor, ...]:
    """The shape function of a backward operator."""
    pairs = zip((hidden, weight, bias), wanted, strict=True)
    return tuple(x.new_empty(x.shape) if x is not None and want else hidden.new_empty(0) for x, want in pairs)


def refuse_second_derivative(*unused: Any) -> None:
    raise RuntimeError("fastpref's log-probs have no second derivative. Use fastpref.reference for one.")
