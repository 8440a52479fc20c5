"""The operators of the score, frozen_head and cached schedules for two heads. `ops` explains `positions`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.types import Number

from fastpref._autograd.inputs import Comparison, Inputs, Reference, Settings, Shard
from fastpref._autograd.pass_steps import two_head_pass
from fastpref._autograd.schedule import log
from fastpref._autograd.shared import WAITS, as_operator_outputs, blank_gradients, refuse_second_derivative, scored_rows
from fastpref._autograd.vocab_parallel import finished
from fastpref._engine import forward
from fastpref._engine.context import running_on
from fastpref._engine.divergence_state import STATE_FIELDS
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows, upload
from fastpref._engine.softmax_state import Results
from fastpref._engine.two_head_store import as_store, least_share, store_bytes, stored_columns
from fastpref._engine.two_heads import TwoHeadPass


class _Call(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    ref: Reference
    labels: Tensor
    positions: Tensor | None
    settings: Settings
    shard: Shard | None = None

    def forward(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
        log.debug(self.settings.schedule)
        (both, batch, scored), (state, saved) = self._pass(), self.for_backward()
        out = state.new_zeros((4, batch.n))
        if self.positions is None:  # a compiled graph's outputs must be reproducible, even where nothing reads them
            state.zero_(), saved.zero_()
        if n := len(scored):
            with running_on(self.hidden.device):
                rows = batch.select(scored)
                if self.settings.schedule == "frozen_head":
                    state[:n] = both.in_blocks(rows, out, self._jacobians(saved, n))
                elif saved.numel():
                    state[:n] = both.forward(rows, out, as_store(saved, n, len(self.weight), self.hidden.dtype))
                else:
                    state[:n] = both.score(rows, out)
        return out[0].clone(), out[1].clone(), out[2].clone(), out[3].clone(), state, saved

    def backward(
        self, state: Tensor, saved: Tensor, grad_outputs: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Grads:
        (both, batch, scored), (first, *others) = self._pass(), grad_outputs
        n, given = len(scored), GradOutputs(state.new_zeros(batch.n) if first is None else first, *others)
        with running_on(self.hidden.device):
            has_jacobians = self.settings.schedule == "frozen_head" and n
            if has_jacobians and (grad := self._from_jacobians(both, batch, scored, saved, given)) is not None:
                return Grads(grad, None, None)
            is_stored = self.settings.schedule == "cached"
            stored = as_store(saved, n, len(self.weight), self.hidden.dtype) if is_stored else None
            return both.gradients(batch, scored, state[:n], given, wanted, stored=stored)

    def for_backward(self) -> tuple[Tensor, Tensor]:
        """Memory for the state, and for what the schedule keeps."""
        hidden, comparison, call = self.hidden, self.ref.comparison, self.settings
        room, dtype = (self.labels if self.positions is None else self.positions).shape[0], hidden.dtype
        state, vocab_size = hidden.new_empty((room, STATE_FIELDS), dtype=wide(dtype)), self.weight.shape[0]
        if call.schedule == "frozen_head":
            shape = sum(comparison.prepared), room, hidden.shape[1]
            return state, hidden.new_empty(shape, dtype=dtype if self.shard is None else state.dtype)
        width = vocab_size if self.shard is None else self.shard.mean_size
        columns = stored_columns(room, width, dtype, call.workspace) if call.schedule == "cached" else 0
        size = store_bytes(room, columns, dtype) if columns >= least_share(comparison.kind) * width else 0
        return state, hidden.new_empty(size, dtype=torch.uint8)

    def _pass(self) -> tuple[TwoHeadPass, Rows, np.ndarray]:
        scored = scored_rows(self.labels, self.positions, self.weight, self.settings)
        both = two_head_pass(self.weight, self.bias, self.ref, self.settings, len(scored), self.shard)
        return both, Rows(self.hidden, self.labels, ref_hidden=self.ref.hidden), scored

    def _jacobians(self, saved: Tensor, n: int) -> list[Tensor | None]:
        each = iter(saved[:, :n])
        return [next(each) if prepared else None for prepared in self.ref.comparison.prepared]

    def _from_jacobians(
        self, both: TwoHeadPass, batch: Rows, scored: np.ndarray, saved: Tensor, given: GradOutputs
    ) -> Tensor | None:
        """The hidden gradient, or None if that takes both heads' logits again."""
        jacobians, slots = self._jacobians(saved, len(scored)), upload(scored, self.hidden.device)
        # A compiled graph passes zeros for the outputs that it does not use.
        lacking = [grad if jacobian is None else None for grad, jacobian in zip(given, jacobians, strict=True)]
        flags = [slots.new_zeros((), dtype=torch.bool) if grad is None else grad[slots].any() for grad in lacking]
        logprobs, *others = torch.stack(flags).tolist()
        if any(others) or (logprobs and self.shard is not None):
            return None
        total = given.logprobs.new_zeros((len(scored), saved.shape[2]))
        for grad, jacobian in zip(given, jacobians, strict=True):
            if grad is not None and jacobian is not None:
                total.addcmul_(jacobian, grad[slots, None])
        if logprobs:  # they need the policy's head alone
            rows, head = batch.select(scored)._replace(slots=None), both.heads.policy
            jacobian, unused = torch.empty_like(rows.hidden), Results.allocate(rows.hidden, stats=False, filled=True)
            state = forward.frozen_head(both.backend, head, rows, both.workspace, unused, jacobian)
            total.addcmul_(jacobian, both.backend.gradient_terms(head, state, given.logprobs[slots], None)[:, :1])
        return batch._replace(slots=slots).spread(total.to(saved.dtype), batch.n)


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
    """The four `divergence_state.RESULTS`. For backward: the state, and Jacobians or a store."""
    ref = Reference(ref_hidden, ref_weight, ref_bias, Comparison.unpack(comparison))
    return _Call(hidden, weight, bias, ref, labels, positions, Settings.unpack(temperature, settings)).forward()


@divergence.register_fake
def _outputs(hidden: Tensor, weight: Tensor, bias: Tensor | None, *others: Any) -> tuple[Tensor, ...]:
    *own, labels, positions, _, settings, comparison = others
    ref = Reference._make([*own, Comparison.unpack(comparison)])
    state, saved = _Call(hidden, weight, bias, ref, labels, positions, Settings.unpack(None, settings)).for_backward()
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
    ref = Reference(ref_hidden, ref_weight, ref_bias, Comparison.unpack(comparison))
    call = _Call(hidden, weight, bias, ref, labels, positions, Settings.unpack(temperature, settings))
    return as_operator_outputs(call.backward(state, saved, grad_outputs, wanted), hidden)


class ShardedDivergence(torch.autograd.Function):
    """The twin of `divergence` for a vocabulary that is split over ranks. The reference is split as the policy is."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, inputs: Inputs) -> tuple[Tensor, ...]:
        assert inputs.ref is not None
        ctx.comparison, ctx.others = inputs.ref.comparison, (inputs.positions, inputs.settings, inputs.shard)
        *values, state, saved = _Call(hidden, weight, bias, inputs.ref, inputs.labels, *ctx.others).forward()
        ctx.save_for_backward(hidden, weight, bias, *inputs.ref[:3], inputs.labels, state, saved)
        ctx.mark_non_differentiable(values[3])
        ctx.set_materialize_grads(False)
        return tuple(values)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Any, ...]:
        hidden, weight, bias, *ref, labels, state, saved = ctx.saved_tensors
        call = _Call(hidden, weight, bias, Reference._make([*ref, ctx.comparison]), labels, *ctx.others)
        return *finished(call.backward(state, saved, grad_outputs[:3], ctx.needs_input_grad[:3]), call.shard), None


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
