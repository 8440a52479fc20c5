"""The single pass: multiply out each group's gradient while its e is in the workspace, and compute no logit twice.

After a group's scan, autograd differentiates the loss of the whole batch, with the later groups' log-probs still at 0.
This group's part of the answer is a guess at its true gradient, and is exact if no unit of the loss spans two groups.
The caller then evaluates the loss as usual. In backward the true gradient arrives, and wherever it differs from the
guess, the difference goes through recomputed logits. So the result is right for any loss.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpref._autograd.guesses import Guesses, residual
from fastpref._autograd.inputs import Inputs, Reference, Shard
from fastpref._autograd.pass_steps import Steps, steps_for
from fastpref._autograd.schedule import log
from fastpref._autograd.shared import refuse_second_derivative
from fastpref._autograd.vocab_parallel import finished, on_all_ranks
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.context import running_on
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.rows import upload


def single_pass(
    inputs: Inputs, groups: Sequence[np.ndarray], loss_fn: Callable[..., Tensor], *, check: bool
) -> tuple[list[Tensor], Tensor]:
    """The flat arguments of `loss_fn`, and a zero to add to the loss, which tells backward by what that was multiplied.

    With `check`, the pass waits for each guess, and only scores the remaining groups once one has proved wrong.
    """
    zero, *values = _SinglePass.apply(inputs.hidden, inputs.weight, inputs.bias, inputs, groups, loss_fn, check)
    return values, zero


class _SinglePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: Inputs,
        groups: Sequence[np.ndarray],
        loss_fn: Callable[..., Tensor],
        check: bool,
    ) -> tuple[Tensor, ...]:
        assert inputs.positions is not None
        log.debug("single_pass")
        scored, grouped, sizes = inputs.positions.numpy(), np.concatenate(groups), [len(group) for group in groups]
        steps = steps_for(hidden, weight, bias, inputs.labels, inputs.ref, inputs.settings, scored, inputs.shard)
        order = upload(np.concatenate([grouped, np.setdiff1d(scored, grouped, assume_unique=True)]), hidden.device)
        values = steps.start()
        guesses = Guesses(loss_fn, values, inputs.shape, order, check=check)
        grads = Grads.allocate(steps.head, hidden, len(grouped), ctx.needs_input_grad[:3], steps.hidden_dtype)

        states, has_grads = _run_groups(steps, order[: len(grouped)].split(sizes), guesses, grads, inputs.shard)
        if (done := sum(len(state) for state in states)) < len(scored):
            with running_on(hidden.device):
                states.append(steps.score(steps.batch.take(order[done:])))

        ctx.settings, ctx.shard, ctx.scored = inputs.settings, inputs.shard, scored
        ctx.comparison = inputs.ref and inputs.ref.comparison
        state, guessed = torch.cat(states)[order.argsort()], (*guesses.made, *grads) if has_grads else [None] * 6
        ctx.save_for_backward(hidden, weight, bias, inputs.labels, state, *(inputs.ref or [None] * 3)[:3], *guessed)
        values = [each.clone() for each in values]  # they may be views of one tensor
        ctx.mark_non_differentiable(*values[3:])
        ctx.set_materialize_grads(False)
        return state.new_zeros(()), *values

    @staticmethod
    def backward(ctx: Any, scale: Tensor | None, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        hidden, weight, bias, labels, state, ref_hidden, ref_weight, ref_bias, *saved = ctx.saved_tensors
        guessed, grads, wanted = saved[:3], saved[3:], ctx.needs_input_grad[:3]
        ref = ctx.comparison and Reference(ref_hidden, ref_weight, ref_bias, ctx.comparison)
        steps = steps_for(hidden, weight, bias, labels, ref, ctx.settings, ctx.scored, ctx.shard)
        first, *others = (residual(grad, guess, scale) for grad, guess in zip(grad_outputs, guessed, strict=False))
        left = GradOutputs(state.new_zeros(labels.shape) if first is None else first, *others)
        with running_on(hidden.device):
            active = left.active(ctx.scored)
            if scale is None or guessed[0] is None:
                return *finished(steps.recompute(state, active, left, wanted), ctx.shard), *[None] * 4
            grads = [None if grad is None else _scaled(steps.backend, grad, scale) for grad in grads]
            if active.any():
                for grad, more in zip(grads, steps.recompute(state, active, left, wanted), strict=True):
                    if grad is not None:
                        grad.add_(more)
        return *finished(Grads(*grads), ctx.shard), *[None] * 4


def _run_groups(
    steps: Steps, groups: Sequence[Tensor], guesses: Guesses, grads: Grads, shard: Shard | None
) -> tuple[list[Tensor], bool]:
    """The states of the groups that were scored, and whether `grads` now holds the product of all the guesses."""
    device, states, written = steps.batch.hidden.device, [], False
    for index, stored in zip(groups, steps.stores([len(index) for index in groups]), strict=True):
        rows = steps.batch.take(index)
        with running_on(device):
            states.append(state := steps.scan(rows, stored))
        guess = guesses.advance(rows.n)  # under the caller's autocast, as the loss itself will be
        if not on_all_ranks(guess is not None, shard, device) or guess is None:
            log.info("loss_fn couples its units, so backward will recompute the logits")
            return states, False
        with running_on(device):
            written |= steps.multiply(rows, state, guess, stored, grads, add=written)
    return states, written


def _scaled(backend: Backend, grad: Tensor, scale: Tensor) -> Tensor:
    """In place, unless the graph is retained for another backward pass."""
    out = torch.empty_like(grad) if torch._C._autograd._get_current_graph_task_keep_graph() else grad
    if grad.ndim == 1:
        return torch.mul(grad, scale, out=out)
    if out is not grad or scale.is_cuda or scale != 1:
        backend.scale_rows(grad, scale.expand(grad.shape[0]), out)
    return out
