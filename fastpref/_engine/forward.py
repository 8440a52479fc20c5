"""The forward pass of each schedule. All three return the finished state, and need at least one row."""

import torch
from torch import Tensor

from fastpref._engine.backends import Backend
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import SoftmaxState, label_entry, total
from fastpref._engine.workspace import Workspace, chunk_width, cut, cut_evenly, row_blocks


def score(backend: Backend, head: Head, rows: Rows, workspace: Workspace, *, stats: bool) -> Tensor:
    """Schedule 1: one matmul, and nothing stored."""
    state = backend.start_state(head, rows)
    backend.scan(head, rows, state, stats=stats, scratch_bytes=workspace.size)
    return state


def frozen_head(
    backend: Backend, head: Head, rows: Rows, workspace: Workspace, jacobian: Tensor, *, stats: bool
) -> Tensor:
    """Schedule 2, for a frozen head: also write each log-prob's derivative by its hidden fields, W[y] − softmax @ W.

    It does not depend on the loss, so each chunk of e is multiplied by the head while it is there.
    """
    state = backend.start_state(head, rows)
    dtype, hidden_size = rows.hidden.dtype, rows.hidden.shape[1]
    budget, sum_bytes = min(workspace.storage, backend.CHUNK_BYTES), hidden_size * wide(dtype).itemsize
    height = min(row_blocks(rows.n, budget, dtype.itemsize)[0].stop, budget // 2 // sum_bytes)
    for block in cut_evenly(rows.n, max(height, 16)):
        part, table = rows.part(block), state[block]
        width = chunk_width(head.vocab_size, budget - part.n * sum_bytes, part.n * dtype.itemsize)
        summed = _weighted_sum(backend, head, part, table, width, workspace.scratch_bytes, stats)
        fields = SoftmaxState.of(table)
        summed.addcmul_(head.weight[part.labels], label_entry(fields, head)[:, None])
        backend.scale_rows(summed, -head.grad_scale / total(fields, head.out_scale), *rows.place(block, jacobian))
        del summed
    return state


def cached(backend: Backend, head: Head, rows: Rows, workspace: Workspace, kept: Tensor, *, stats: bool) -> Tensor:
    """Schedules 3 and 4: also store e for as many of the first columns as `kept` has.

    They are scanned last, when the sum that belongs in the label's column is complete.
    """
    state = backend.start_state(head, rows)
    width = kept.shape[1]
    if width < head.vocab_size:
        scratch_bytes = workspace.size - kept.nbytes
        backend.scan(head.part(slice(width, None)), rows, state, stats=stats, scratch_bytes=scratch_bytes)
    if width:
        backend.scan(
            head.part(slice(0, width)), rows, state, stats=stats, scratch_bytes=workspace.scratch_bytes, stored=kept
        )
    return state


def _weighted_sum(
    backend: Backend, head: Head, rows: Rows, state: Tensor, width: int, scratch_bytes: int, stats: bool
) -> Tensor:
    """Scan the vocabulary in chunks of `width`, and return e @ weight."""
    summed = torch.empty_like(rows.hidden, dtype=state.dtype)
    scratch = rows.hidden.new_empty((rows.n, width))
    for columns in cut(head.vocab_size, width):
        chunk = head.part(columns)
        backend.scan(chunk, rows, state, stats=stats, scratch_bytes=scratch_bytes, stored=scratch, summed=summed)
        backend.multiply_into(summed, scratch[:, : chunk.vocab_size], chunk.weight, add=columns.start > 0)
    return summed
