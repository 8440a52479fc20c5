"""The operator of the score, frozen_head and cached schedules for two heads. `ops` explains `positions`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from fastpref._autograd.inputs import Comparison, Settings
from fastpref._autograd.schedule import log
from fastpref._autograd.shared import WAITS, as_operator_outputs, blank_gradients, refuse_second_derivative, scored_rows
from fastpref._engine.context import running_on
from fastpref._engine.divergence_state import STATE_FIELDS
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows, upload
from fastpref._engine.two_head_store import as_store, least_share, store_bytes, stored_columns
from fastpref._engine.two_heads import TwoHeadPass


@torch.library.custom_op("fastpref::divergence", mutates_args=(), tags=WAITS)
def divergence(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ref_hidden: Tensor,
    ref_weight: Tensor,
    ref_bias: Tensor | None,
    labels: Tensor,
    positions: Tensor | None,
    temperature: Tensor | None,
    settings: Sequence[Number],
    comparison: Sequence[Number],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The four `divergence_state.RESULTS`. For backward: the state, and a Jacobian or a store."""
    call, other = Settings.unpack(temperature, settings), Comparison.unpack(comparison)
    n = len(scored := scored_rows(labels, positions, weight, call))
    heads = other.heads(call.head(weight, bias), ref_weight, ref_bias)
    both = TwoHeadPass(call.load_backend(weight, n), heads, call.workspace)
    log.debug(call.schedule)
    state, saved = _for_backward(hidden, weight, labels if positions is None else positions, call, other)
    out = state.new_zeros((4, labels.shape[0]))
    if positions is None:  # a compiled graph's outputs must be reproducible, even where nothing reads them
        state.zero_(), saved.zero_()
    if n:
        with running_on(hidden.device):
            rows = Rows(hidden, labels, ref_hidden=ref_hidden).select(scored)
            if call.schedule == "frozen_head":
                state[:n] = both.in_blocks(rows, out, saved[:n])
            elif saved.numel():
                state[:n] = both.forward(rows, out, as_store(saved, n, weight.shape[0], hidden.dtype))
            else:
                state[:n] = both.score(rows, out)
    return out[0].clone(), out[1].clone(), out[2].clone(), out[3].clone(), state, saved


@divergence.register_fake
def _outputs(hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Tensor, ...]:
    *_, labels, positions, _, settings, comparison = others
    call, other = Settings.unpack(None, settings), Comparison.unpack(comparison)
    state, saved = _for_backward(hidden, weight, labels if positions is None else positions, call, other)
    return *(state.new_empty(labels.shape) for _ in range(4)), state, saved


@torch.library.custom_op("fastpref::divergence_backward", mutates_args=(), tags=WAITS)
def divergence_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: list[bool],
    ref_hidden: Tensor,
    ref_weight: Tensor,
    ref_bias: Tensor | None,
    labels: Tensor,
    positions: Tensor | None,
    temperature: Tensor | None,
    state: Tensor,
    saved: Tensor,
    grad_outputs: Sequence[Tensor | None],
    settings: Sequence[Number],
    comparison: Sequence[Number],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of hidden, weight and bias, from those of the log-probs, the entropy and the divergence."""
    call, (grad_logprobs, *others) = Settings.unpack(temperature, settings), grad_outputs
    n = len(scored := scored_rows(labels, positions, weight, call))
    heads = Comparison.unpack(comparison).heads(call.head(weight, bias), ref_weight, ref_bias)
    both = TwoHeadPass(call.load_backend(weight, n), heads, call.workspace)
    given = GradOutputs(state.new_zeros(labels.shape) if grad_logprobs is None else grad_logprobs, *others)
    with running_on(hidden.device):
        # The Jacobian is the divergence's alone. A compiled graph passes zeros for the outputs that it does not use.
        if call.schedule == "frozen_head" and n and not given._replace(divergence=None).active(scored).any():
            grads, slots = Grads.allocate(heads.policy, hidden, n, wanted), upload(scored, hidden.device)
            factors = given.logprobs if given.divergence is None else given.divergence
            assert grads.hidden is not None
            both.backend.scale_rows(saved[:n], factors[slots], grads.hidden, slots)
        else:
            stored = as_store(saved, n, weight.shape[0], hidden.dtype) if call.schedule == "cached" else None
            batch = Rows(hidden, labels, ref_hidden=ref_hidden)
            grads = both.gradients(batch, scored, state[:n], given, wanted, stored=stored)
    return as_operator_outputs(grads, hidden)


def _for_backward(
    hidden: Tensor, weight: Tensor, rows: Tensor, call: Settings, other: Comparison
) -> tuple[Tensor, Tensor]:
    """Memory for the state of as many as `rows`, and for what their schedule keeps."""
    room, vocab_size, dtype = rows.shape[0], weight.shape[0], hidden.dtype
    state = hidden.new_empty((room, STATE_FIELDS), dtype=wide(dtype))
    if call.schedule == "frozen_head":
        return state, hidden.new_empty((room, hidden.shape[1]))
    columns = stored_columns(room, vocab_size, dtype, call.workspace) if call.schedule == "cached" else 0
    size = store_bytes(room, columns, dtype) if columns >= least_share(other.kind) * vocab_size else 0
    return state, hidden.new_empty(size, dtype=torch.uint8)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, ctx.settings, ctx.comparison = inputs
    ctx.save_for_backward(*tensors, *output[4:])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
    (hidden, weight, bias, *others), wanted = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
    given = list(grad_outputs[:3])
    grads = divergence_backward(hidden, weight, bias, wanted, *others, given, ctx.settings, ctx.comparison)
    return *(grad if want else None for grad, want in zip(grads, wanted, strict=True)), *[None] * 8


divergence.register_autograd(_differentiate, setup_context=_save)
divergence_backward.register_fake(blank_gradients)
divergence_backward.register_autograd(refuse_second_derivative)
