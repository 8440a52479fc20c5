"""The gradients that enter a backward pass, and those that leave it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.rows import Rows, download


class GradOutputs(NamedTuple):
    """One value a token."""

    logprobs: Tensor
    entropy: Tensor | None = None
    divergence: Tensor | None = None

    def of(self, rows: Rows) -> "GradOutputs":
        return GradOutputs._make(None if grad is None else rows.gather(grad) for grad in self)

    def active(self, positions: np.ndarray) -> np.ndarray:
        """Which of `positions` have a gradient. Waits for the device."""
        copies = download(*(grad for grad in self if grad is not None))
        return np.any([copy.numpy()[positions] != 0 for copy in copies], 0)


class Grads(NamedTuple):
    """None is not wanted."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None

    @classmethod
    def allocate(
        cls, head: Head, hidden: Tensor, n: int, wanted: Sequence[bool], hidden_dtype: torch.dtype | None = None
    ) -> "Grads":
        """Gradients that `n` of the rows of `hidden` will fill. Only what they leave unwritten is zeroed."""

        def buffer(like: Tensor | None, want: bool, filled: bool, dtype: torch.dtype | None = None) -> Tensor | None:
            if like is None or not want:
                return None
            return like.new_empty(like.shape, dtype=dtype) if filled else like.new_zeros(like.shape, dtype=dtype)

        return cls(
            buffer(hidden, wanted[0], n == hidden.shape[0], hidden_dtype),
            buffer(head.weight, wanted[1], n > 0),
            buffer(head.bias, wanted[2], n > 0),
        )
