"""A head whose vocabulary is split over ranks.

Each rank scans its own columns for the same tokens. Three small reductions merge the states, and one sums the hidden
gradient. No logit and no part of the weight crosses ranks.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import pad

from fastpref._autograd import gathered
from fastpref._autograd.inputs import Inputs, Settings, Shard
from fastpref._autograd.schedule import log
from fastpref._engine import sparse
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.batch import ScoredBatch
from fastpref._engine.context import running_on
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, MASKED, Results, SoftmaxState, settle, update_shift, write_logprobs
from fastpref._engine.two_heads import Ranks


class ShardedLogprobs(torch.autograd.Function):
    """The twin of `ops.logprobs`, in the score schedule. Returns the three `Results` and the log-probs of `ids`."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor | None, inputs: Inputs
    ) -> tuple[Tensor, ...]:
        assert inputs.shard is not None
        assert inputs.positions is not None
        log.debug("score")
        call, shard, scored, size = inputs.settings, inputs.shard, inputs.positions.numpy(), hidden.shape[0]
        head, backend = call.head(weight, bias, shard.start), call.load_backend(weight, len(scored))
        state = hidden.new_empty((0, FIELDS), dtype=wide(hidden.dtype))
        results = Results.allocate(hidden, stats=call.stats, filled=len(scored) == size)
        id_logprobs, id_logits = state.new_zeros(0 if ids is None else ids.shape), None
        if len(scored):
            with running_on(hidden.device):
                rows = Rows(hidden, inputs.labels, None, ids).select(scored)
                state = _started_state(backend, head, rows, shard)
                backend.scan(head, rows, state, stats=call.stats, scratch_bytes=call.workspace_bytes)
                state = _merged(state, head, shard)
                write_logprobs(state, results.logprobs, rows.slots)
                if call.stats:
                    backend.write_stats(head, state, shard.vocab_size, results, rows.slots)
                if rows.ids is not None:
                    raw = _reduced(backend.gather_logits(head, rows.hidden, rows.ids), shard)
                    id_logprobs = rows.spread(sparse.id_logprobs(head, state, rows.ids, raw), size)
                    id_logits = rows.spread(raw, size)
        ctx.settings, ctx.shard, ctx.scored = call, shard, scored
        ctx.save_for_backward(hidden, weight, bias, inputs.labels, ids, id_logits, state)
        ctx.mark_non_differentiable(*results[1 + call.stats :], *([id_logprobs] if ids is None else []))
        ctx.set_materialize_grads(False)
        return *results, id_logprobs

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_logprobs: Tensor | None, grad_entropy: Tensor | None, unused: None, grad_ids: Tensor | None
    ) -> tuple[Any, ...]:
        (hidden, weight, bias, labels, ids, id_logits, state), call = ctx.saved_tensors, ctx.settings
        backend, head = call.load_backend(weight, len(ctx.scored)), call.head(weight, bias, ctx.shard.start)
        rows = Rows(hidden, labels, None, ids)
        batch = ScoredBatch(backend, head, call.workspace, rows, ctx.scored, state, id_logits=id_logits)
        given = GradOutputs(state.new_zeros(labels.shape) if grad_logprobs is None else grad_logprobs, grad_entropy)
        with running_on(hidden.device):
            grads = batch.gradients(given, grad_ids, ctx.needs_input_grad[:3], state.dtype)
        return *finished(grads, ctx.shard), None, None


class ShardedLogits(torch.autograd.Function):
    """The twin of `gathered.logits`."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, inputs: Inputs) -> Tensor:
        assert inputs.shard is not None
        ctx.settings, ctx.shard = call, shard = inputs.settings, inputs.shard
        logits = _reduced(gathered.logits_at(call.head(weight, bias, shard.start), hidden, ids, call), shard)
        ctx.save_for_backward(hidden, weight, bias, ids, logits)
        return logits

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, ids, logits = ctx.saved_tensors
        head = ctx.settings.head(weight, bias, ctx.shard.start)
        grads = Grads.allocate(head, hidden, ids.shape[0], ctx.needs_input_grad[:3], logits.dtype)
        gathered.gradients(head, hidden, ids, logits, grad, grads, ctx.settings)
        return *finished(grads, ctx.shard), None, None


def sharded_top(
    backend: Backend, head: Head, rows: Rows, k: int, shard: Shard, call: Settings
) -> tuple[Tensor, Tensor]:
    """`sparse.likeliest` of every rank's own first k."""
    state, own = _started_state(backend, head, rows, shard), min(k, head.vocab_size)
    raw, ids = backend.scan_top(head, rows, state, own, scratch_bytes=call.workspace_bytes)
    raw, ids = pad(raw.clamp(min=MASKED), (0, k - own), value=MASKED), pad(ids, (0, k - own), value=shard.vocab_size)
    raw, ids = (_from_ranks(each, shard).flatten(1) for each in (raw, ids))
    return sparse.likeliest(head, _merged(state, head, shard), raw, ids, k)


def ranks_of(shard: Shard | None) -> Ranks | None:
    return shard and Ranks(partial(_from_ranks, shard=shard), shard.mean_size)


def on_all_ranks(holds: bool, shard: Shard | None, device: torch.device) -> bool:
    """For a decision that rounding might sway, and that the ranks must take together."""
    return holds if shard is None else not _reduced(torch.full((), int(not holds), device=device), shard)


def _from_ranks(values: Tensor, shard: Shard) -> Tensor:
    everyone = [values.new_empty(values.shape) for _ in range(dist.get_world_size(shard.group))]
    dist.all_gather(everyone, values.contiguous(), shard.group)
    return torch.stack(everyone, 1)


def finished(grads: Grads, shard: Shard | None) -> Grads:
    """The ranks' hidden gradients are summed in float32, before autograd rounds them."""
    if grads.hidden is not None and shard is not None and shard.reduce_hidden_grad:
        dist.all_reduce(grads.hidden, group=shard.group)
    return grads


def _reduced(values: Tensor, shard: Shard, *, maximum: bool = False) -> Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(values, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, shard.group)
    return values


def _started_state(backend: Backend, head: Head, rows: Rows, shard: Shard) -> Tensor:
    state = backend.start_state(head, rows)
    fields = SoftmaxState.of(state)
    fields.label.copy_(_reduced(fields.label, shard))  # it is 0 on every rank but the label's
    fields.shift.copy_(fields.label.clamp(min=MASKED))
    return state


def _merged(state: Tensor, head: Head, shard: Shard) -> Tensor:
    update_shift(state, _reduced(SoftmaxState.of(state).row_max, shard, maximum=True), head.out_scale)
    sums = state[:, SoftmaxState._fields.index("sumexp_others") :]  # log_odds is among them, and is settled afresh
    sums.copy_(_reduced(sums, shard))
    settle(state, head.out_scale)
    return state
