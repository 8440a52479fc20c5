"""A forward pass over a whole batch, as its backward pass finds it. Only rows with a gradient are multiplied."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine import sparse
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.backward import CachedExp, backward
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows, upload
from fastpref._engine.workspace import Workspace


class ScoredBatch(NamedTuple):
    backend: Backend
    head: Head
    workspace: Workspace
    batch: Rows  # all N
    scored: np.ndarray  # the increasing positions of the n that have a label
    state: Tensor  # [n, FIELDS]
    exp_logits: Tensor | None = None  # [n, columns], from the cached schedule
    jacobian: Tensor | None = None  # [n, H], from the frozen_head schedule
    id_logits: Tensor | None = None  # [N, K], raw, if the batch has ids

    def gradients(
        self,
        grad_output: GradOutputs,
        grad_ids: Tensor | None,
        wanted: Sequence[bool],
        hidden_dtype: torch.dtype | None = None,
    ) -> Grads:
        """The `wanted` gradients. `grad_ids` is that of the log-probs of the batch's ids, if it has any."""
        backend, head, batch = self.backend, self.head, self.batch
        if batch.ids is not None and grad_ids is not None:
            grad_ids = grad_ids.masked_fill(batch.ids < 0, 0)
            grad_output = grad_output._replace(logprobs=grad_output.logprobs + grad_ids.sum(1))
        if self.jacobian is not None and grad_output.entropy is None:
            grads = self._from_jacobian(self.jacobian, grad_output)
        else:
            grads = self.from_rows(grad_output.active(self.scored), grad_output, wanted, hidden_dtype)
        if batch.ids is not None and self.id_logits is not None and len(self.scored):
            state = self._scored_rows().spread(self.state, batch.n)
            terms = backend.gradient_terms(head, state, grad_output.logprobs, grad_output.entropy)
            values = sparse.id_logit_grads(head, state, terms, batch.ids, self.id_logits, grad_ids)
            sparse.multiply_out(backend, head, batch.hidden, batch.ids, self.id_logits, values, grads, add=True)
        return grads

    def from_rows(
        self,
        active: np.ndarray,
        grad_output: GradOutputs,
        wanted: Sequence[bool],
        hidden_dtype: torch.dtype | None = None,
    ) -> Grads:
        grads = Grads.allocate(self.head, self.batch.hidden, int(active.sum()), wanted, hidden_dtype)
        if active.any():
            rows = self.batch.select(self.scored[active])
            index = None if active.all() else upload(active.nonzero()[0], self.state.device)
            state = self.state if index is None else self.state.index_select(0, index)
            cached = None if self.exp_logits is None else CachedExp(self.exp_logits, index)
            backward(self.backend, self.head, rows, state, grad_output.of(rows), cached, grads, self.workspace)
        return grads

    def _from_jacobian(self, jacobian: Tensor, grad_output: GradOutputs) -> Grads:
        grads = Grads.allocate(self.head, self.batch.hidden, len(self.scored), (True, False, False))
        if len(self.scored) and grads.hidden is not None:
            rows = self._scored_rows()
            terms = self.backend.gradient_terms(self.head, self.state, rows.gather(grad_output.logprobs), None)
            self.backend.scale_rows(jacobian, terms[:, 0], grads.hidden, rows.slots)
        return grads

    def _scored_rows(self) -> Rows:
        """With their slots alone: no hidden state is copied."""
        if len(self.scored) == self.batch.n:
            return self.batch
        return self.batch._replace(slots=upload(self.scored, self.state.device))
