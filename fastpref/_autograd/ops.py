"""The registered operators of schedules 1 to 3. Their outputs' shapes depend on no label, so they compile whole."""

from typing import Any

import torch
from torch import Tensor

from fastpref._engine import backends, forward, softmax_state
from fastpref._engine.backward import GradOutputs
from fastpref._engine.context import running_on
from fastpref._engine.gradients import gradients
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows, scored_positions, select
from fastpref._engine.workspace import Workspace, cached_columns


@torch.library.custom_op("fastpref::logprobs", mutates_args=())
def logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    positions: Tensor | None,
    stats: bool,
    jacobian: bool,
    cache_size: int,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    workspace: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Log-probs, entropy, the other statistics, the state, and to save: the Jacobian, or `cache_size` values of e."""
    head, size = Head(weight, bias, logit_scale, softcap, temperature), labels.shape[0]
    steps, budget = backends.load(backend, hidden.device, hidden.dtype), Workspace(workspace)
    scored = scored_positions(labels.cpu(), ignore_index, head.vocab_size) if positions is None else positions.numpy()
    if len(scored) == 0:
        blank = _outputs(hidden, weight, bias, labels, positions, stats, jacobian, cache_size)
        return tuple(out.zero_() for out in blank)

    with running_on(hidden.device):
        rows = select(hidden, labels, scored)
        if jacobian:
            saved = rows.blank(hidden)
            state = forward.frozen_head(steps, head, rows, budget, saved, stats=stats)
        elif cache_size:
            saved, width = hidden.new_empty(cache_size), cached_columns(cache_size, rows.n, head.vocab_size)
            kept = saved[: rows.n * width].view(rows.n, width)
            state = forward.cached(steps, head, rows, budget, kept, stats=stats)
            kept[
                :, head.vocab_size :
            ].zero_()  # nothing reads the padding, but an operator's outputs must be reproducible
            saved[rows.n * width :].zero_()
        else:
            state, saved = forward.score(steps, head, rows, budget, stats=stats), hidden.new_empty(0)
        return (
            *softmax_state.results(state, head.out_scale, head.vocab_size, rows, size, stats=stats),
            rows.spread(state, size),
            saved,
        )


@logprobs.register_fake
def _outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    positions: Tensor | None,
    stats: bool,
    jacobian: bool,
    cache_size: int,
    *settings: Any,
) -> tuple[Tensor, ...]:
    size = labels.shape[0]
    shapes = [(size,), (size if stats else 0,), (size if stats else 0, 3), (size, softmax_state.FIELDS)]
    saved = hidden.new_empty(hidden.shape if jacobian else cache_size)
    return *(hidden.new_empty(shape, dtype=wide(hidden.dtype)) for shape in shapes), saved


@torch.library.custom_op("fastpref::logprobs_backward", mutates_args=())
def logprobs_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: list[bool],
    labels: Tensor,
    state: Tensor,
    saved: Tensor,
    grad_output: Tensor,
    grad_entropy: Tensor | None,
    jacobian: bool,
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    workspace: int,
    backend: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of hidden, weight and bias. Those not `wanted` are empty."""
    head = Head(weight, bias, logit_scale, softcap, temperature)
    steps, scored = backends.load(backend, hidden.device, hidden.dtype), labels != ignore_index
    with running_on(hidden.device):
        if jacobian and grad_entropy is None:
            hidden_grad = torch.empty_like(saved)
            if labels.shape[0]:
                steps.scale_rows(saved, torch.where(scored, grad_output, 0), hidden_grad)
            return hidden_grad, hidden.new_empty(0), hidden.new_empty(0)
        kept = None if jacobian else saved
        batch, both = Rows(hidden, labels), GradOutputs(grad_output, grad_entropy)
        grads = gradients(steps, head, batch, scored, state, both, kept, wanted, Workspace(workspace))
    return tuple(hidden.new_empty(0) if grad is None else grad for grad in grads)  # type: ignore[return-value]


@logprobs_backward.register_fake
def _gradient_outputs(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, wanted: list[bool], *others: Any
) -> tuple[Tensor, ...]:
    pairs = zip((hidden, weight, bias), wanted, strict=True)
    return tuple(x.new_empty(x.shape) if x is not None and want else hidden.new_empty(0) for x, want in pairs)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    hidden, weight, bias, labels, _, ctx.stats, ctx.jacobian, _, *ctx.settings = inputs
    ctx.save_for_backward(hidden, weight, bias, labels, *output[3:])
    ctx.mark_non_differentiable(*output[2 if ctx.stats else 1 :])
    ctx.set_materialize_grads(False)  # so that an entropy that is only logged arrives as None


def _differentiate(ctx: Any, grad_output: Tensor | None, grad_entropy: Tensor | None, *unused: Any) -> tuple[Any, ...]:
    hidden, weight, bias, labels, state, saved = ctx.saved_tensors
    wanted = list(ctx.needs_input_grad[:3])
    grad_output = state.new_zeros(labels.shape) if grad_output is None else grad_output
    grad_entropy = grad_entropy if ctx.stats else None
    grads = logprobs_backward(
        hidden, weight, bias, wanted, labels, state, saved, grad_output, grad_entropy, ctx.jacobian, *ctx.settings
    )
    return *(grad if want else None for grad, want in zip(grads, wanted, strict=True)), *[None] * 11


def refuse_second_derivative(*unused: Any) -> None:
    raise RuntimeError("fastpref's log-probs have no second derivative. Use fastpref.reference for one.")


logprobs.register_autograd(_differentiate, setup_context=_save)
logprobs_backward.register_autograd(refuse_second_derivative)
