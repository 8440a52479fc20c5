"""The output head, as the backends see it."""

from typing import NamedTuple

from torch import Tensor

COLUMN_STEP = 256
"""Vocabulary chunks start at multiples of this and stored rows are padded to it, so no tile straddles either."""


class Head(NamedTuple):
    """A head, or the part of one that starts at vocabulary entry `start`.

    The backends work on *raw* logits: `hidden @ weight.T + bias`, or under a softcap the tanh of `tanh_scale` times
    that. A logit is `out_scale` times its raw logit, so scale and temperature cost nothing per element.
    """

    weight: Tensor
    bias: Tensor | None
    logit_scale: float
    softcap: float | None
    temperature: float
    start: int = 0

    @property
    def vocab_size(self) -> int:
        return self.weight.shape[0]

    @property
    def tanh_scale(self) -> float | None:
        return None if self.softcap is None else self.logit_scale / self.softcap

    @property
    def out_scale(self) -> float:
        return (self.logit_scale if self.softcap is None else self.softcap) / self.temperature

    @property
    def grad_scale(self) -> float:
        """Derivative of a logit by `hidden @ weight.T`, apart from a softcap's factor 1 − raw²."""
        return self.logit_scale / self.temperature

    def to_raw_logits_(self, products: Tensor, columns: Tensor | slice = slice(None)) -> Tensor:
        """In place, from the products with these rows of the weight."""
        if self.bias is not None:
            products.add_(self.bias[columns])
        return products if self.tanh_scale is None else products.mul_(self.tanh_scale).tanh_()

    def part(self, columns: slice) -> "Head":
        bias = None if self.bias is None else self.bias[columns]
        return self._replace(weight=self.weight[columns], bias=bias, start=self.start + columns.start)


def padded(width: int) -> int:
    return (width + COLUMN_STEP - 1) // COLUMN_STEP * COLUMN_STEP
