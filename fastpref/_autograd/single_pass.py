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
from fastpref._autograd.inputs import Inputs, Settings
from fastpref._autograd.schedule import log
from fastpref._autograd.shared import refuse_second_derivative
from fastpref._engine import forward
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.backward import CachedExp, backward
from fastpref._engine.batch import ScoredBatch
from fastpref._engine.context import running_on
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.groups import group_width, keep_active_rows
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows, upload
from fastpref._engine.softmax_state import Results


def single_pass(
    inputs: Inputs, groups: Sequence[np.ndarray], loss_fn: Callable[..., Tensor], *, check: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Flat log-probs and entropy, and a zero to add to the loss, which tells backward by what the loss was multiplied.

    With `check`, the pass waits for each guess, and only scores the remaining groups once one has proved wrong.
    """
    return _SinglePass.apply(inputs.hidden, inputs.weight, inputs.bias, inputs, groups, loss_fn, check)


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
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert inputs.positions is not None
        log.debug("single_pass")
        call, batch, scored = inputs.settings, Rows(hidden, inputs.labels), inputs.positions.numpy()
        backend, head = call.load_backend(weight, len(scored)), call.head(weight, bias)
        grouped, sizes = np.concatenate(groups), [len(group) for group in groups]
        order = upload(np.concatenate([grouped, np.setdiff1d(scored, grouped, assume_unique=True)]), hidden.device)
        results = Results.allocate(hidden, stats=call.stats, filled=False)
        guesses = Guesses(loss_fn, results[: 1 + call.stats], inputs.shape, order, check=check)
        grads = Grads.allocate(head, hidden, len(grouped), ctx.needs_input_grad[:3])

        indices = order[: len(grouped)].split(sizes)
        states, has_grads = _run_groups(backend, head, call, batch, indices, results, guesses, grads)
        if (done := sum(len(state) for state in states)) < len(scored):
            with running_on(hidden.device):
                states.append(forward.score(backend, head, batch.take(order[done:]), call.workspace, results))

        ctx.settings, ctx.scored = call, scored
        state, guessed = torch.cat(states)[order.argsort()], (*guesses.made, *grads) if has_grads else [None] * 5
        ctx.save_for_backward(hidden, weight, bias, inputs.labels, state, *guessed)
        ctx.mark_non_differentiable(*([] if call.stats else [results.entropy]))
        ctx.set_materialize_grads(False)
        return results.logprobs, results.entropy, state.new_zeros(())

    @staticmethod
    def backward(
        ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, scale: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        hidden, weight, bias, labels, state, guessed_logprobs, guessed_entropy, *grads = ctx.saved_tensors
        call, wanted = ctx.settings, ctx.needs_input_grad[:3]
        backend = call.load_backend(weight, len(ctx.scored))
        batch = ScoredBatch(backend, call.head(weight, bias), call.workspace, Rows(hidden, labels), ctx.scored, state)
        left = residual(grad_logprobs, guessed_logprobs, scale), residual(grad_entropy, guessed_entropy, scale)
        grad_output = GradOutputs(state.new_zeros(labels.shape) if left[0] is None else left[0], left[1])
        with running_on(hidden.device):
            active = batch.active(grad_output)
            if scale is None or guessed_logprobs is None:
                return *batch.from_rows(active, grad_output, wanted), *[None] * 4
            grads = [None if grad is None else _scaled(backend, grad, scale) for grad in grads]
            if active.any():
                for grad, more in zip(grads, batch.from_rows(active, grad_output, wanted), strict=True):
                    if grad is not None:
                        grad.add_(more)
        return *grads, *[None] * 4


def _run_groups(
    backend: Backend,
    head: Head,
    call: Settings,
    batch: Rows,
    groups: Sequence[Tensor],
    results: Results,
    guesses: Guesses,
    grads: Grads,
) -> tuple[list[Tensor], bool]:
    """The states of the groups that were scored, and whether `grads` now holds the product of all the guesses."""
    device, states, written = batch.hidden.device, [], False
    shapes = [
        (len(index), group_width(len(index), head.vocab_size, batch.hidden.dtype, call.workspace)) for index in groups
    ]
    # One buffer serves every group, because a CPU pays for each page of fresh memory.
    buffer = backend.new_operand(batch.hidden, max(n * width for n, width in shapes))
    for index, (n, width) in zip(groups, shapes, strict=True):
        rows, stored = batch.take(index), buffer[: n * width].view(n, width)
        with running_on(device):
            states.append(state := forward.cached(backend, head, rows, call.workspace, results, stored))
        if (grad_output := guesses.advance(n)) is None:  # under the caller's autocast, as the loss itself will be
            log.info("loss_fn couples its units, so backward will recompute the logits")
            return states, False
        with running_on(device):
            # A GPU would stand idle while the host learnt which rows were clipped, so it multiplies them too.
            if device.type != "cuda":
                rows, state, grad_output, stored = keep_active_rows(rows, state, grad_output, stored, grads)
            if rows.n:
                cached = CachedExp(stored, disposable=True)
                backward(backend, head, rows, state, grad_output, cached, grads, call.workspace, add=written)
                written = True
    return states, written


def _scaled(backend: Backend, grad: Tensor, scale: Tensor) -> Tensor:
    """In place, unless the graph is retained for another backward pass."""
    out = torch.empty_like(grad) if torch._C._autograd._get_current_graph_task_keep_graph() else grad
    if grad.ndim == 1:
        return torch.mul(grad, scale, out=out)
    if out is not grad or scale.is_cuda or scale != 1:
        backend.scale_rows(grad, scale.expand(grad.shape[0]), out)
    return out
