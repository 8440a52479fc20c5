"""The forward pass of each schedule. All three return the finished state, and need at least one row."""

import torch
from torch import Tensor

from fastpref._engine.backends.protocol import Backend
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import SoftmaxState, label_entry
from fastpref._engine.sparse import leave_out_ids
from fastpref._engine.workspace import Workspace, chunk_width, cut, cut_evenly, row_blocks


def score(backend: Backend, head: Head, rows: Rows, workspace: Workspace, *, stats: bool) -> Tensor:
    """One matmul, and nothing stored."""
    state = backend.start_state(head, rows)
    backend.scan(head, rows, state, stats=stats, scratch_bytes=workspace.size)
    return state


def frozen_head(
    backend: Backend, head: Head, rows: Rows, workspace: Workspace, jacobian: Tensor, *, stats: bool
) -> Tensor:
    """Also write e @ weight, which up to a factor a row is each log-prob's derivative by its hidden state.

    It does not depend on the loss, so each chunk of e is multiplied by the head at once, and then overwritten.
    """
    state = backend.start_state(head, rows)
    dtype, hidden_size = rows.hidden.dtype, rows.hidden.shape[1]
    budget, sum_bytes = min(workspace.storage, backend.CHUNK_BYTES), hidden_size * wide(dtype).itemsize
    height = min(row_blocks(rows.n, budget, dtype.itemsize)[0].stop, budget // 2 // max(sum_bytes, 1))
    blocks = cut_evenly(rows.n, max(height, 16))
    height, scratch_bytes = blocks[0].stop, workspace.scratch_bytes
    width = chunk_width(head.vocab_size, budget - height * sum_bytes, height * dtype.itemsize)
    exp_buffer, sum_buffer = rows.hidden.new_empty((height, width)), state.new_empty((height, hidden_size))
    for block in blocks:
        part, own = rows.part(block), state[block]
        stored, summed = exp_buffer[: part.n], sum_buffer[: part.n]
        for columns in cut(head.vocab_size, width):
            chunk = head.part(columns)
            backend.scan(chunk, part, own, stats=stats, scratch_bytes=scratch_bytes, stored=stored, summed=summed)
            leave_out_ids(exp_logits := stored[:, : chunk.vocab_size], chunk, part)
            backend.multiply_into(summed, exp_logits, chunk.weight, add=columns.start > 0, scratch_bytes=scratch_bytes)
        if part.ids is None:
            entry = label_entry(SoftmaxState.of(own), head)
            torch.addcmul(summed, head.weight[part.labels], entry[:, None], out=jacobian[block])
        else:
            jacobian[block] = summed
    return state


def cached(backend: Backend, head: Head, rows: Rows, workspace: Workspace, stored: Tensor, *, stats: bool) -> Tensor:
    """Also store e, for as many of the first columns as `stored` has. The single pass does this for each group.

    They are scanned last, when the sum that belongs in the label's column is complete.
    """
    state = backend.start_state(head, rows)
    width = stored.shape[1]
    if width < head.vocab_size:
        backend.scan(head.part(slice(width, None)), rows, state, stats=stats, scratch_bytes=workspace.beside(stored))
    if width:
        first = head.part(slice(0, width))
        backend.scan(first, rows, state, stats=stats, scratch_bytes=workspace.scratch_bytes, stored=stored)
        leave_out_ids(stored[:, : first.vocab_size], first, rows)
    return state
