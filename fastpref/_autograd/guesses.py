"""The single pass's guesses at the gradient of a loss whose later tokens are not scored yet, and their checks."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._engine.grads import GradOutputs

_ROUNDING = 64  # in epsilons: two evaluations of one gradient may differ by this much, relative to its size
_MOST = len(GradOutputs._fields)  # of the values are differentiable


class Guesses:
    """`values` are the loss's flat arguments, which begin as `GradOutputs` do. The pass fills them in `order`."""

    def __init__(
        self, loss_fn: Callable[..., Tensor], values: Sequence[Tensor], shape: torch.Size, order: Tensor, *, check: bool
    ) -> None:
        self._loss_fn, self._values, self._shape, self._order, self._check = loss_fn, values, shape, order, check
        self._done = 0
        self.made: list[Tensor | None] = [torch.zeros_like(values[0]), None, None]

    def advance(self, n: int) -> GradOutputs | None:
        """The guess for the next `n` tokens, which are now scored. None if the guesses cannot be relied on."""
        index = self._order[self._done : self._done + n]
        self._done += n
        if (gradient := self._gradient(self._values)) is None:
            return None
        own = [None if grad is None else grad.index_select(0, index) for grad in gradient]
        for i, (made, guess) in enumerate(zip(self.made, own, strict=True)):
            if guess is not None:
                self.made[i] = (torch.zeros_like(self._values[0]) if made is None else made).index_copy_(
                    0, index, guess
                )
        if self._check and not self._agrees(self._probe() if self._done == n else gradient):
            return None
        return GradOutputs(self._values[0].new_zeros(n) if own[0] is None else own[0], *own[1:])

    def _probe(self) -> list[Tensor | None] | None:
        """The gradient with other stand-ins for the later tokens. It finds most coupling before a matmul is wasted."""
        return self._gradient(_with_stand_ins(self._values, self._order[self._done :]))

    def _agrees(self, gradient: list[Tensor | None] | None) -> bool:
        """Whether `gradient` bears out every guess so far."""
        if gradient is None:
            return False
        index = self._order[: self._done]
        found, made = ([None if x is None else x[index] for x in each] for each in (gradient, self.made))
        return not _differs(found, made, index.device)

    def _gradient(self, values: Sequence[Tensor]) -> list[Tensor | None] | None:
        return _gradient(self._loss_fn, values, self._shape)


class Survey(NamedTuple):
    """What a loss's gradient at a few stand-ins suggests. A wrong impression costs time, and changes no result."""

    reads: list[bool]  # which of `GradOutputs` it differentiates
    is_linear: bool  # as a weighted sum is
    by_token: bool  # a token's gradient depends on that token alone, as in GRPO


def survey(loss_fn: Callable[..., Tensor], blank: Sequence[Tensor], shape: torch.Size) -> Survey | None:
    """None if the loss refuses the stand-ins. Waits for the device."""
    everywhere = torch.arange(shape.numel(), device=(device := blank[0].device))
    samples = blank, _with_stand_ins(blank, everywhere), _with_stand_ins(blank, everywhere[::3])
    first, second, mixed = (_gradient(loss_fn, each, shape) for each in samples)
    if first is None or second is None or mixed is None:
        return None
    spliced = [
        a if a is None or b is None else b.where(everywhere % 3 == 0, a) for a, b in zip(first, second, strict=True)
    ]
    varies, couples = torch.stack([_differs(first, second, device), _differs(mixed, spliced, device)]).tolist()
    return Survey([each is not None for each in second], not varies, not couples)


def _with_stand_ins(values: Sequence[Tensor], index: Tensor) -> list[Tensor]:
    stand_ins = (index % 7 + 1).to(values[0].dtype) / 8
    return [each.index_copy(0, index, stand_ins * factor) for each, factor in zip(values, (-1, 1, 1, -2), strict=False)]


def _differs(gradient: Sequence[Tensor | None], guesses: Sequence[Tensor | None], device: torch.device) -> Tensor:
    left = (residual(grad, guess, 1.0) for grad, guess in zip(gradient, guesses, strict=True))
    found = [each.any() for each in left if each is not None]
    return reduce(Tensor.logical_or, found) if found else torch.zeros((), dtype=torch.bool, device=device)


def _gradient(
    loss_fn: Callable[..., Tensor], values: Sequence[Tensor], shape: torch.Size
) -> list[Tensor | None] | None:
    # The hooks hide this short-lived graph from those of activation checkpointing.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaves = [each.detach().requires_grad_(i < _MOST) for i, each in enumerate(values)]
        try:
            loss = loss_fn(*(leaf.view(shape) for leaf in leaves))
            return [*torch.autograd.grad(loss, leaves[:_MOST], allow_unused=True), None, None][:_MOST]
        except Exception:  # it may refuse the stand-ins; any other error recurs when the caller evaluates it
            return None


def residual(grad: Tensor | None, guess: Tensor | None, scale: Tensor | float | None) -> Tensor | None:
    """`grad − scale · guess`, and exactly 0 where that is only rounding. None stands for 0."""
    if guess is None or scale is None:
        return grad
    guess = guess * scale
    if grad is None:
        return -guess
    size, left = guess.abs(), grad - guess
    return left.masked_fill_(
        left.abs() < (size + size.nan_to_num(0, 0).mean()) * _ROUNDING * torch.finfo(size.dtype).eps, 0
    )
