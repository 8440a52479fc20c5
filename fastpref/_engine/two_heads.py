"""The schedules' loops for two heads: a divergence, both log-probs and the entropy, and the policy's gradients.

Every gradient is an elementwise function of what the scan stores. Columns that did not fit are scanned again, a chunk
at a time, so there is no separate step that recomputes.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine import divergence_state
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.backward import float16_factors, multiply_out
from fastpref._engine.divergence_state import RESULTS, DivergenceState, TwoHeads, empty_sums
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.groups import cpu_workspace, group_height, group_width
from fastpref._engine.head import COLUMN_STEP, Head
from fastpref._engine.matmuls import difference_dtype, wide
from fastpref._engine.rows import Rows, upload
from fastpref._engine.softmax_state import SoftmaxState
from fastpref._engine.two_head_store import as_one_head, as_store, step_bytes, steps_of, store_bytes, stored_columns
from fastpref._engine.workspace import ROW_STEP, Workspace, chunk_width, cut, cut_fewest, row_blocks

_LEAST_SCRATCH = 384 * 1024  # bytes; a step takes this much even if its share is less, or its blocks would be tiny


class Ranks(NamedTuple):
    """Those that a vocabulary is split over. Each must take the same blocks of rows."""

    gather: Callable[[Tensor], Tensor]  # from `[n, k]` to `[n, ranks, k]`
    width: int  # the mean number of columns, which they all plan for


class _Chunks(NamedTuple):
    columns: list[slice]
    blocks: list[slice]  # of rows
    width: int
    stored_at: Callable[[slice, slice], Tensor]  # from columns and a block to their store, which it may have to scan


class TwoHeadPass(NamedTuple):
    """Methods need at least one row, and rows with `ref_hidden`. `out` is the batch's `[4, N]` of `RESULTS`."""

    backend: Backend
    heads: TwoHeads
    workspace: Workspace
    ranks: Ranks | None = None

    @property
    def hidden_dtype(self) -> torch.dtype | None:
        """Of the hidden gradient, if that is a part which the ranks will sum."""
        return self.ranks and wide(self.heads.policy.weight.dtype)

    def forward(self, rows: Rows, out: Tensor, stored: Tensor | None = None) -> Tensor:
        """Fill the rows' slots of `out`, and `stored` for as many of the first columns as it has. Returns the state."""
        backend, heads, vocab_size = self.backend, self.heads, self.heads.policy.vocab_size
        labels, done = self._label_logits(rows), self._columns_in(stored)
        sums, scratch_bytes = empty_sums(rows.hidden), self.workspace.scratch_bytes
        if done:
            backend.scan_both(heads.part(slice(0, done)), rows, sums, stored, scratch_bytes=scratch_bytes)
        if done < vocab_size:
            free = self.workspace.size if stored is None else self.workspace.beside(stored)
            backend.scan_both(heads.part(slice(done, None)), rows, sums, None, scratch_bytes=free)
        if self.ranks:
            labels, sums = self.summed(labels), divergence_state.merged(self.ranks.gather(sums), heads.kind)
        state = divergence_state.finished(labels, sums, heads.kind)
        if heads.kind == "jsd":
            divergence_state.finish_mixture(state, self._mixture_sums(rows, state, stored), heads.beta)
        elif (infinite := divergence_state.unshared_bans(heads)) is not None:
            infinite = self.summed(infinite.view(1, 1).to(state.dtype)).any()
            DivergenceState.of(state).divergence.add_(torch.where(infinite, math.inf, 0))
        out[:, slice(None) if rows.slots is None else rows.slots] = state[:, RESULTS].T
        return state

    def score(self, rows: Rows, out: Tensor) -> Tensor:
        """Two matmuls. JSD needs both log-sum-exps before its own sum, and so stores a block of rows at a time."""
        return self.in_blocks(rows, out) if self.heads.kind == "jsd" else self.forward(rows, out)

    def in_blocks(self, rows: Rows, out: Tensor, jacobians: Sequence[Tensor | None] = ()) -> Tensor:
        """Take as many whole rows as fit. `jacobians` get the derivatives of `GradOutputs` by the hidden states."""
        dtype, vocab_size = rows.hidden.dtype, self.heads.policy.vocab_size
        room, width = as_one_head(self.workspace, dtype), self.ranks.width if self.ranks else vocab_size
        used = cpu_workspace(0, width, dtype, room) if rows.hidden.is_cpu else room
        blocks = cut_fewest(rows.n, max(group_height(width, dtype, used), 16))
        columns, states = group_width(blocks[0].stop, vocab_size, dtype, room), []
        if columns < vocab_size:  # a second scan needs room too
            columns = stored_columns(blocks[0].stop, vocab_size, dtype, self.workspace)
        buffer = rows.hidden.new_empty(store_bytes(blocks[0].stop, columns, dtype), dtype=torch.uint8)
        for block in blocks:
            part = rows.part(block)
            stored = as_store(buffer, part.n, columns, dtype)
            states.append(state := self.forward(part, out[:, block] if rows.slots is None else out, stored))
            for name, jacobian in zip(GradOutputs._fields, jacobians, strict=False):
                if jacobian is not None:
                    ones = GradOutputs(state.new_zeros(part.n))._replace(**{name: state.new_ones(part.n)})
                    self.backward(part._replace(slots=None), state, ones, stored, Grads(jacobian[block], None, None))
        return torch.cat(states)

    def backward(
        self, rows: Rows, state: Tensor, given: GradOutputs, stored: Tensor | None, grads: Grads, *, add: bool = False
    ) -> None:
        """Write the gradients of `rows` to `grads`. With `add`, the head's are added to what is there."""
        head, hidden = self.heads.policy, rows.hidden
        terms, factors = divergence_state.gradient_terms(self.heads, state, given), state.new_ones(rows.n)
        if is_float16 := hidden.dtype == torch.float16:
            factors = float16_factors(_gradient_size(DivergenceState.of(state), given) * head.grad_scale)
            terms /= factors[:, None]
        chunks = self._chunks(rows, state, stored, grads)
        scratch = self.backend.new_operand(hidden, chunks.blocks[0].stop, chunks.width)

        def logit_grads(columns: slice, block: slice, scratch: Tensor) -> Tensor:
            heads, part = self.heads.part(columns), rows.part(block)
            operands = heads, part, state[block], terms[block], chunks.stored_at(columns, block), scratch[: part.n]
            self.backend.divergence_grads(*operands, scratch_bytes=self.workspace.scratch_bytes)
            return scratch[: part.n, : heads.policy.vocab_size]

        steps = ((columns, chunks.blocks, scratch) for columns in chunks.columns)
        operands = self.backend, head, rows, steps, logit_grads, factors, grads, self.workspace
        multiply_out(*operands, scale_hidden=is_float16, add=add)

    def gradients(
        self,
        batch: Rows,
        scored: np.ndarray,
        state: Tensor,
        given: GradOutputs,
        wanted: Sequence[bool],
        *,
        stored: Tensor | None = None,
        active: np.ndarray | None = None,
    ) -> Grads:
        """The `wanted` gradients of a batch. With nothing `stored`, only the rows that are `active` are scanned."""
        if stored is None or not self._columns_in(stored):
            active = given.active(scored) if active is None else active
            if not active.all():
                scored, state = scored[active], state.index_select(0, upload(active.nonzero()[0], state.device))
        grads = Grads.allocate(self.heads.policy, batch.hidden, len(scored), wanted, self.hidden_dtype)
        if len(scored):
            rows = batch.select(scored)
            self.backward(rows, state, given.of(rows), stored, grads)
        return grads

    def summed(self, values: Tensor) -> Tensor:
        """`[n, k]`, over the ranks."""
        return self.ranks.gather(values).sum(1) if self.ranks else values

    def _label_logits(self, rows: Rows) -> Tensor:
        """`[n, 2]`, and 0 for a label outside this part of the vocabulary."""
        sides = (self.heads.policy, rows), (self.heads.ref, rows.of_reference())
        return torch.stack([self._raw_label_logits(head, own) * head.out_scale for head, own in sides], 1)

    def _raw_label_logits(self, head: Head, rows: Rows) -> Tensor:
        """They are summed as the scan sums the others."""
        if (dtype := difference_dtype(rows.hidden)) != torch.float64:
            return SoftmaxState.of(self.backend.start_state(head, rows)).label
        columns = (rows.labels - head.start).clamp(0, head.vocab_size - 1)
        blocks = cut(rows.n, max(self.workspace.scratch_bytes // (3 * dtype.itemsize * rows.hidden.shape[1]), 16))
        products = torch.cat(
            [head.weight.index_select(0, columns[at]).to(dtype).mul_(rows.hidden[at]).sum(1) for at in blocks]
        )
        return head.to_raw_logits_(products, columns).masked_fill_(columns != rows.labels - head.start, 0)

    def _mixture_sums(self, rows: Rows, state: Tensor, stored: Tensor | None) -> Tensor:
        sums, done, scratch_bytes = state.new_zeros((rows.n, 3)), self._columns_in(stored), self.workspace.scratch_bytes
        if stored is not None and done:
            self.backend.mixture_sums(self.heads, rows, state, stored, sums, scratch_bytes=scratch_bytes)
        chunks = self._chunks(rows, state, stored, Grads(None, None, None))
        for columns in (columns for columns in chunks.columns if columns.start >= done):
            for block in chunks.blocks:
                operands = self.heads, rows.part(block), state[block], chunks.stored_at(columns, block), sums[block]
                self.backend.mixture_sums(*operands, scratch_bytes=scratch_bytes)
        return self.summed(sums)

    def _columns_in(self, stored: Tensor | None) -> int:
        return 0 if stored is None else min(stored.shape[0] * COLUMN_STEP, self.heads.policy.vocab_size)

    def _chunks(self, rows: Rows, state: Tensor, stored: Tensor | None, grads: Grads) -> _Chunks:
        """Chunks whose gradient fits beside `stored`, together with their own store if they must be scanned again."""
        (vocab_size, hidden_size), dtype = self.heads.policy.weight.shape, rows.hidden.dtype
        done, scratch_bytes = self._columns_in(stored), self.workspace.scratch_bytes
        free = self.workspace.size if stored is None else self.workspace.beside(stored)
        budget = min(free - max(scratch_bytes, min(_LEAST_SCRATCH, free // 2)), self.backend.CHUNK_BYTES)
        itemsize = dtype.itemsize + (done < vocab_size) * -(-step_bytes(dtype) // COLUMN_STEP)
        blocks = cut(rows.n, max(row_blocks(rows.n, budget, itemsize)[0].stop, ROW_STEP))
        sums_apart = len(blocks) > 1 and grads.weight is not None and grads.weight.dtype != state.dtype
        height = blocks[0].stop
        width = chunk_width(vocab_size, budget, height * itemsize + sums_apart * hidden_size * 4)
        spare = state.new_empty(store_bytes(height, width * (done < vocab_size), dtype), dtype=torch.uint8)

        def stored_at(columns: slice, block: slice) -> Tensor:
            if stored is not None and columns.start < done:
                return stored[steps_of(columns), block]
            part = rows.part(block)
            again = as_store(spare, part.n, columns.stop - columns.start, dtype)
            self.backend.scan_both(self.heads.part(columns), part, None, again, scratch_bytes=scratch_bytes)
            return again

        return _Chunks(cut(done, width) + cut(vocab_size, width, done), blocks, width, stored_at)


def _gradient_size(state: DivergenceState, given: GradOutputs) -> Tensor:
    """About the sum of the magnitudes in each row of the logits' gradient."""
    size = given.logprobs.abs() * -state.logprobs.expm1()
    if given.entropy is not None:
        size += given.entropy.abs() * (state.entropy + 1e-6)
    if given.divergence is not None:
        size += given.divergence.abs() * (
            (state.divergence + 1e-8).sqrt().clamp(max=1) + state.mean.abs().clamp(max=1e4)
        )
    return size
