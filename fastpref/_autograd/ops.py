"""The operator of the score, frozen_head and cached schedules. No shape depends on a label, so it compiles whole.

`positions` are those of the scored rows. A compiled graph cannot hold them, so there each operator finds them itself,
and what is saved for backward has room for every row.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from fastpref._autograd.inputs import Settings
from fastpref._autograd.schedule import log
from fastpref._autograd.shared import WAITS, as_operator_outputs, blank_gradients, refuse_second_derivative, scored_rows
from fastpref._engine import forward, sparse
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.batch import ScoredBatch
from fastpref._engine.context import running_on
from fastpref._engine.grads import GradOutputs
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, Results
from fastpref._engine.workspace import cache_size, cached_columns


@torch.library.custom_op("fastpref::logprobs", mutates_args=(), tags=WAITS)
def logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ids: Tensor | None,
    positions: Tensor | None,
    temperature: Tensor | None,
    settings: Sequence[Number],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The `Results` and the log-probs of `ids`. For backward: their raw logits, the state, and the Jacobian or e."""
    call, size = Settings.unpack(temperature, settings), labels.shape[0]
    head, scored = call.head(weight, bias), scored_rows(labels, positions, weight, call)
    backend = call.load_backend(weight, len(scored))
    log.debug(call.schedule)
    if len(scored) == 0:
        return tuple(out.zero_() for out in _outputs(hidden, weight, bias, labels, ids, positions, None, settings))

    with running_on(hidden.device):
        rows, room = Rows(hidden, labels, None, ids).select(scored), size if positions is None else len(scored)
        saved = backend.new_operand(hidden, _saved_size(hidden, weight, room, call))
        results = Results.allocate(hidden, stats=call.stats, filled=rows.n == size)
        if call.schedule == "score":
            state, used = forward.score(backend, head, rows, call.workspace, results), saved
        elif call.schedule == "frozen_head":
            used = _as_rows(backend, saved, rows.n, weight, call)
            state = forward.frozen_head(backend, head, rows, call.workspace, results, used)
        else:
            used = _as_rows(backend, saved, rows.n, weight, call)
            state = forward.cached(backend, head, rows, call.workspace, results, used)
            if positions is None:  # nothing reads the padding, but a compiled graph's outputs must be reproducible
                used[:, head.vocab_size :].zero_()
        id_logprobs, id_logits = state.new_empty(0), state.new_empty(0)
        if rows.ids is not None:
            raw = backend.gather_logits(head, rows.hidden, rows.ids)
            id_logprobs = rows.spread(sparse.id_logprobs(head, state, rows.ids, raw), size)
            id_logits = rows.spread(raw, size)
        if positions is None:
            saved[used.numel() :].zero_()
            state = torch.nn.functional.pad(state, (0, 0, 0, room - rows.n))
    return *results, id_logprobs, id_logits, state, saved


@logprobs.register_fake
def _outputs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ids: Tensor | None,
    positions: Tensor | None,
    temperature: Tensor | None,
    settings: Sequence[Number],
) -> tuple[Tensor, ...]:
    call, room = Settings.unpack(None, settings), (labels if positions is None else positions).shape[0]
    state = hidden.new_empty((room, FIELDS), dtype=wide(hidden.dtype))
    results = Results.allocate(hidden, stats=call.stats, filled=True)
    saved = hidden.new_empty(_saved_size(hidden, weight, room, call))
    id_shape = 0 if ids is None else ids.shape
    return *results, state.new_empty(id_shape), state.new_empty(id_shape), state, saved


@torch.library.custom_op("fastpref::logprobs_backward", mutates_args=(), tags=WAITS)
def logprobs_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    wanted: list[bool],
    labels: Tensor,
    ids: Tensor | None,
    positions: Tensor | None,
    id_logits: Tensor,
    state: Tensor,
    saved: Tensor,
    grad_outputs: Sequence[Tensor | None],
    temperature: Tensor | None,
    settings: Sequence[Number],
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of hidden, weight and bias, from those of the log-probs, the entropy and the ids' log-probs."""
    call, (grad_logprobs, grad_entropy, grad_ids) = Settings.unpack(temperature, settings), grad_outputs
    n = len(scored := scored_rows(labels, positions, weight, call))
    backend = call.load_backend(weight, n)
    batch = ScoredBatch(
        backend,
        call.head(weight, bias),
        call.workspace,
        Rows(hidden, labels, None, ids),
        scored,
        state[:n],
        exp_logits=_as_rows(backend, saved, n, weight, call) if call.schedule == "cached" else None,
        jacobian=_as_rows(backend, saved, n, weight, call) if call.schedule == "frozen_head" else None,
        id_logits=id_logits,
    )
    grad_output = GradOutputs(state.new_zeros(labels.shape) if grad_logprobs is None else grad_logprobs, grad_entropy)
    with running_on(hidden.device):
        return as_operator_outputs(batch.gradients(grad_output, grad_ids, wanted), hidden)


def _saved_size(hidden: Tensor, weight: Tensor, room: int, call: Settings) -> int:
    if call.schedule == "cached":
        return cache_size(room, weight.shape[0], hidden.dtype.itemsize, call.workspace)
    return room * hidden.shape[1] if call.schedule == "frozen_head" else 0


def _as_rows(backend: Backend, saved: Tensor, n: int, weight: Tensor, call: Settings) -> Tensor:
    if call.schedule == "cached":
        return backend.as_operand(saved, n, cached_columns(saved.numel(), n, weight.shape[0]))
    return saved[: n * weight.shape[1]].view(n, weight.shape[1])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *tensors, temperature, ctx.settings = inputs
    _, entropy, others, id_logprobs, *for_backward = output
    ctx.save_for_backward(*tensors, *for_backward, temperature)
    ctx.has = Settings.unpack(None, ctx.settings).stats, id_logprobs.ndim == 2
    unused = [out for out, present in zip((entropy, id_logprobs), ctx.has, strict=True) if not present]
    ctx.mark_non_differentiable(others, *for_backward, *unused)
    ctx.set_materialize_grads(False)  # so that an entropy that is only logged arrives as None


def _differentiate(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
    hidden, weight, bias, *others, temperature = ctx.saved_tensors
    grad_logprobs, grad_entropy, _, grad_ids, *_ = grad_outputs
    (has_entropy, has_ids), wanted = ctx.has, list(ctx.needs_input_grad[:3])
    given = [grad_logprobs, grad_entropy if has_entropy else None, grad_ids if has_ids else None]
    grads = logprobs_backward(hidden, weight, bias, wanted, *others, given, temperature, ctx.settings)
    return *(grad if want else None for grad, want in zip(grads, wanted, strict=True)), *[None] * 5


logprobs.register_autograd(_differentiate, setup_context=_save)
logprobs_backward.register_fake(blank_gradients)
logprobs_backward.register_autograd(refuse_second_derivative)
