"""The forward pass of each schedule. All three fill the rows' slots of `out`, and return the finished state.

They need at least one row.
"""

from functools import partial

import torch
from torch import Tensor

from fastpref._engine.backends.protocol import Backend
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import Results, SoftmaxState, label_entry
from fastpref._engine.sparse import leave_out_ids
from fastpref._engine.workspace import Workspace, chunk_width, cut, cut_evenly, row_blocks


def score(backend: Backend, head: Head, rows: Rows, workspace: Workspace, out: Results) -> Tensor:
    """One matmul, and nothing stored."""
    state = backend.start_state(head, rows)
    backend.scan(head, rows, state, stats=out.has_stats, scratch_bytes=workspace.size, logprobs=out.logprobs)
    return _finish(backend, head, rows, state, out)


def frozen_head(
    backend: Backend, head: Head, rows: Rows, workspace: Workspace, out: Results, jacobian: Tensor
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
    exp_buffer, sum_buffer = backend.new_operand(rows.hidden, height, width), state.new_empty((height, hidden_size))
    scan = partial(backend.scan, stats=out.has_stats, scratch_bytes=scratch_bytes)
    for block in blocks:
        part, own = rows.part(block), state[block]
        stored, summed = exp_buffer[: part.n], sum_buffer[: part.n]
        for columns in cut(head.vocab_size, width):
            chunk = head.part(columns)
            logprobs = rows.output_for(block, out.logprobs) if columns.stop == head.vocab_size else None
            scan(chunk, part, own, stored=stored, summed=summed, logprobs=logprobs)
            leave_out_ids(exp_logits := stored[:, : chunk.vocab_size], chunk, part)
            backend.multiply_into(summed, exp_logits, chunk.weight, add=columns.start > 0, scratch_bytes=scratch_bytes)
        if part.ids is None:
            entry = label_entry(SoftmaxState.of(own), head)
            torch.addcmul(summed, head.weight[part.labels], entry[:, None], out=jacobian[block])
        else:
            jacobian[block] = summed
    return _finish(backend, head, rows, state, out)


def cached(backend: Backend, head: Head, rows: Rows, workspace: Workspace, out: Results, stored: Tensor) -> Tensor:
    """Also store e, for as many of the first columns as `stored` has. The single pass does this for each group.

    They are scanned last, when the sum that belongs in the label's column is complete.
    """
    if (width := stored.shape[1]) == 0:
        return score(backend, head, rows, Workspace(workspace.beside(stored)), out)
    state = backend.start_state(head, rows)
    scan = partial(backend.scan, rows=rows, state=state, stats=out.has_stats)
    if width < head.vocab_size:
        scan(head.part(slice(width, None)), scratch_bytes=workspace.beside(stored))
    first = head.part(slice(0, width))
    scan(first, scratch_bytes=workspace.scratch_bytes, stored=stored, logprobs=out.logprobs)
    leave_out_ids(stored[:, : first.vocab_size], first, rows)
    return _finish(backend, head, rows, state, out)


def _finish(backend: Backend, head: Head, rows: Rows, state: Tensor, out: Results) -> Tensor:
    if out.has_stats:
        backend.write_stats(head, state, head.vocab_size, out, rows.slots)
    return state
