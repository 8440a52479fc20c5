"""Schedule 4: take each group's gradient while its e is still in the workspace, so that no logit is computed twice.

It serves any loss in which a token's gradient depends only on the tokens of its own unit, such as its pair. After each
group, autograd differentiates the ordinary loss of the whole batch, with the later groups' log-probs still at 0, and
only this group's part of the answer is used.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._api.inputs import Inputs
from fastpref._autograd.ops import refuse_second_derivative
from fastpref._engine import backends, forward, softmax_state
from fastpref._engine.backward import CachedExp, GradOutputs, Grads, backward
from fastpref._engine.context import running_on
from fastpref._engine.gradients import allocate, gradients
from fastpref._engine.groups import plan_groups
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows, take, upload
from fastpref._engine.workspace import Workspace, cache_size, cached_columns


class Plan(NamedTuple):
    groups: list[np.ndarray]
    idle: np.ndarray  # scored positions that are known to get no gradient


def plan(inputs: Inputs, unit_of: Callable[[np.ndarray], np.ndarray], idle: np.ndarray | None = None) -> Plan | None:
    """A plan for located `inputs`, or None where another schedule suits. `idle` is a mask over all positions."""
    if inputs.positions is None or inputs.shard is not None or not inputs.trains_head:
        return None
    scored = inputs.positions.numpy()
    resting = np.zeros(len(scored), bool) if idle is None else idle[scored]
    active, workspace = scored[~resting], Workspace(inputs.options.workspace)
    groups = plan_groups(active, unit_of(active), inputs.vocabulary, inputs.hidden.dtype, workspace)
    return None if groups is None else Plan(groups, scored[resting])


def single_pass(inputs: Inputs, steps: Plan, loss_of: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    """Log-probs, and a zero whose gradient is that of `loss_of(logprobs)`. Add it to the detached loss."""
    logprobs, tap = _SinglePass.apply(inputs.hidden, inputs.weight, inputs.bias, inputs, steps, loss_of)
    return logprobs.view(inputs.shape), tap


class _SinglePass(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        inputs: Inputs,
        steps: Plan,
        loss_of: Callable[[Tensor], Tensor],
    ) -> tuple[Tensor, Tensor]:
        options, labels = inputs.options, inputs.labels
        head, workspace = Head(weight, bias, *options.transform), Workspace(options.workspace)
        backend = backends.load(options.backend, hidden.device, hidden.dtype)
        sizes = [len(group) for group in steps.groups]
        with running_on(hidden.device):
            grads = allocate(head, hidden, sum(sizes), ctx.needs_input_grad[:3])
            table = hidden.new_zeros((labels.shape[0], softmax_state.FIELDS), dtype=wide(hidden.dtype))
            logprobs = table.new_zeros(labels.shape)
            *groups, idle = upload(np.concatenate([*steps.groups, steps.idle]), hidden.device).split(
                [*sizes, len(steps.idle)]
            )

            def record(index: Tensor, state: Tensor) -> None:
                table.index_copy_(0, index, state)
                logprobs.index_copy_(0, index, softmax_state.logprobs(state))

            if len(idle):
                record(idle, forward.score(backend, head, take(hidden, labels, idle), workspace, stats=False))
            written = False
            for index in groups:
                rows = take(hidden, labels, index)
                size = cache_size(rows.n, head.vocab_size, hidden.dtype.itemsize, workspace)
                e = hidden.new_empty((rows.n, cached_columns(size, rows.n, head.vocab_size)))
                record(index, state := forward.cached(backend, head, rows, workspace, e, stats=False))
                grad_output = rows.gather(_gradient(loss_of, logprobs.view(inputs.shape)).reshape(-1))
                written |= _group_backward(backend, head, rows, state, grad_output, e, grads, workspace, add=written)
                del e
            for grad in grads if not written else ():
                if grad is not None:
                    grad.zero_()
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, labels, table, *grads)
        ctx.set_materialize_grads(False)
        return logprobs, table.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, scale: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative()
        hidden, weight, bias, labels, table, *grads = ctx.saved_tensors
        options = ctx.options
        backend = backends.load(options.backend, hidden.device, hidden.dtype)
        with running_on(hidden.device):
            grads = [None if grad is None or scale is None else _scaled(backend, grad, scale) for grad in grads]
            if grad_output is not None:  # the log-probs are used outside the loss as well
                head, scored = Head(weight, bias, *options.transform), labels != options.ignore_index
                wanted, workspace = ctx.needs_input_grad[:3], Workspace(options.workspace)
                more = gradients(
                    backend,
                    head,
                    Rows(hidden, labels),
                    scored,
                    table,
                    GradOutputs(grad_output),
                    None,
                    wanted,
                    workspace,
                )
                grads = [new if old is None else old.add_(new) for old, new in zip(grads, more, strict=True)]
        return *grads, None, None, None


def _gradient(loss_of: Callable[[Tensor], Tensor], logprobs: Tensor) -> Tensor:
    # The hooks hide this short-lived graph from those of activation checkpointing.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
        leaf = logprobs.detach().requires_grad_()
        return torch.autograd.grad(loss_of(leaf), leaf)[0]


def _group_backward(
    backend: backends.Backend,
    head: Head,
    rows: Rows,
    state: Tensor,
    grad_output: Tensor,
    e: Tensor,
    grads: Grads,
    workspace: Workspace,
    *,
    add: bool,
) -> bool:
    """Returns whether anything was written."""
    kept = CachedExp(e)
    # To learn which rows were clipped, a GPU would have to stand idle once a group, so there they ride along.
    if not grad_output.is_cuda and len(active := grad_output.nonzero()[:, 0]) < rows.n:
        if grads.hidden is not None:
            grads.hidden[rows.slots] = 0
        assert rows.slots is not None
        rows = Rows(rows.hidden[active], rows.labels[active], rows.slots[active])
        state, grad_output, kept = state[active], grad_output[active], CachedExp(e, active)
    if rows.n:
        budget = max(workspace.size - e.nbytes, 2 * workspace.scratch_bytes)
        backward(backend, head, rows, state, GradOutputs(grad_output), kept, grads, budget, workspace, add=add)
    return rows.n > 0


def _scaled(backend: backends.Backend, grad: Tensor, scale: Tensor) -> Tensor:
    """In place, unless the graph is retained for another backward pass."""
    out = torch.empty_like(grad) if torch._C._autograd._get_current_graph_task_keep_graph() else grad
    if grad.ndim == 1:
        return torch.mul(grad, scale, out=out)
    backend.scale_rows(grad, scale.expand(grad.shape[0]), out)
    return out
