"""The single pass's guesses at the gradient of a loss whose later tokens are not scored yet, and their checks."""

from collections.abc import Callable, Sequence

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
        later = self._order[self._done :]
        stand_ins = (later % 7 + 1).to(self._values[0].dtype) / 8
        signed = zip(self._values, (-stand_ins, stand_ins, stand_ins, -stand_ins), strict=False)
        return self._gradient([values.index_copy(0, later, stand_in) for values, stand_in in signed])

    def _agrees(self, gradient: list[Tensor | None] | None) -> bool:
        """Whether `gradient` bears out every guess so far."""
        if gradient is None:
            return False
        index = self._order[: self._done]
        pairs = [[None if x is None else x[index] for x in pair] for pair in zip(gradient, self.made, strict=True)]
        left = [residual(grad, guess, 1.0) for grad, guess in pairs]
        return not any(each is not None and each.any() for each in left)

    def _gradient(self, values: Sequence[Tensor]) -> list[Tensor | None] | None:
        # The hooks hide this short-lived graph from those of activation checkpointing.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            leaves = [each.detach().requires_grad_(i < _MOST) for i, each in enumerate(values)]
            try:
                loss = self._loss_fn(*(leaf.view(self._shape) for leaf in leaves))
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
