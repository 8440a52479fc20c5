"""Gradients from a finished state: from the columns of e that were cached, and by recomputing the others.

A log-prob's gradient by the logits is a row of e times one factor. The factors move onto the hidden states for the
weight gradient and onto the result for the hidden gradient, so e goes to the matmuls as it was stored. The entropy's
gradient takes one elementwise pass over e first. The outer loop is over the vocabulary, so each row of the weight
gradient is finished and rounded once, with no float32 V × H buffer.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._engine.backends.protocol import Backend
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import SoftmaxState
from fastpref._engine.sparse import leave_out_ids
from fastpref._engine.workspace import Workspace, chunk_width, cut, row_blocks


class CachedExp(NamedTuple):
    """The first columns of e, as the forward pass left them."""

    exp_logits: Tensor  # [rows, columns]
    active: Tensor | None = None  # the rows of it that still take part; None for all
    disposable: bool = False  # whether it may be overwritten, as no second backward pass will read it


def backward(
    backend: Backend,
    head: Head,
    rows: Rows,
    state: Tensor,
    grad_output: GradOutputs,
    cached: CachedExp | None,
    grads: Grads,
    workspace: Workspace,
    *,
    add: bool = False,
) -> None:
    """Write the gradients of `rows` to `grads`. With `add`, the head's are added to what is there."""
    hidden, entropy = rows.hidden, grad_output.entropy is not None
    # Under a softcap, what is stored is e times the cap's derivative, which no longer determines the logit.
    usable = cached is not None and not (entropy and head.softcap is not None)
    cached_columns = min(cached.exp_logits.shape[1], head.vocab_size) if cached and usable else 0
    factors, terms = _factorise(backend, head, state, grad_output, hidden.dtype, cached_columns)

    def logit_grads(columns: slice, block: slice, scratch: Tensor) -> Tensor:
        """These logits' gradient over `factors`, in `scratch` unless the cache already holds it."""
        chunk, part = head.part(columns), rows.part(block)
        out = scratch[: part.n, : chunk.vocab_size]
        if cached is None or columns.start >= cached_columns:
            operands = chunk, part, state[block], terms[block], scratch[: part.n]
            backend.logit_grads(*operands, entropy=entropy, scratch_bytes=workspace.scratch_bytes)
            leave_out_ids(out, chunk, part)
            return out
        if cached.active is None:
            exp_logits = cached.exp_logits[block, columns]
        else:
            backend.copy_rows(cached.exp_logits[:, columns], cached.active[block], exp_logits := out)
        if not entropy:
            return exp_logits
        backend.exp_to_grads(chunk, state[block], terms[block], exp_logits, out)
        return out

    chunks = _chunks(backend, head, rows, cached, cached_columns, entropy, grads, workspace)
    has_factors = (cached_columns > 0 and not entropy) or hidden.dtype == torch.float16
    multiply_out(backend, head, rows, chunks, logit_grads, factors, grads, workspace, scale_hidden=has_factors, add=add)


def multiply_out(
    backend: Backend,
    head: Head,
    rows: Rows,
    chunks: Iterable[tuple[slice, list[slice], Tensor]],
    logit_grads: Callable[[slice, slice, Tensor], Tensor],
    factors: Tensor,
    grads: Grads,
    workspace: Workspace,
    *,
    scale_hidden: bool,
    add: bool,
) -> None:
    """Multiply each chunk of the logits' gradient over `factors` into `grads`. They are 1 unless `scale_hidden`."""
    summed = None if grads.hidden is None else torch.empty_like(rows.hidden, dtype=factors.dtype)
    scaled = rows.hidden
    if grads.weight is not None and scale_hidden:
        scaled = torch.empty_like(rows.hidden)
        backend.scale_rows(rows.hidden, factors, scaled)
    multiply_into = partial(backend.multiply_into, scratch_bytes=workspace.scratch_bytes)
    for columns, blocks, scratch in chunks:
        weight_grad = target = None if grads.weight is None else grads.weight[columns]
        if target is not None and len(blocks) > 1:
            weight_grad = target.to(factors.dtype) if add else torch.empty_like(target, dtype=factors.dtype)
        for block in blocks:
            grad, more = logit_grads(columns, block, scratch), add or block.start > 0
            if summed is not None:
                multiply_into(summed[block], grad, head.weight[columns], add=columns.start > 0)
            if weight_grad is not None:
                multiply_into(weight_grad, grad.T, scaled[block], add=more)
            if grads.bias is not None:
                column = factors[block, None].to(grad.dtype, memory_format=torch.contiguous_format, copy=True)
                multiply_into(grads.bias[columns, None], grad.T, column, add=more)
        if target is not None and weight_grad is not None and weight_grad is not target:
            target.copy_(weight_grad)
    if summed is not None and grads.hidden is not None:
        backend.scale_rows(summed, factors, grads.hidden, rows.slots)


def float16_factors(size: Tensor) -> Tensor:
    """float16 has the range for a gradient's square root, so each operand of the matmuls carries half of its `size`."""
    return (size.log2() / 2 - 3).round().clamp(min=-60).exp2()


def _factorise(
    backend: Backend, head: Head, state: Tensor, grad_output: GradOutputs, dtype: torch.dtype, cached_columns: int
) -> tuple[Tensor, Tensor]:
    """Split the logits' gradient into a factor a row, and the `gradient_terms` of what is left."""
    terms, fields = (
        backend.gradient_terms(head, state, grad_output.logprobs, grad_output.entropy),
        SoftmaxState.of(state),
    )
    if cached_columns and grad_output.entropy is None:
        factors = terms[:, 0]
        if cached_columns < head.vocab_size:  # the recomputed columns must match the cached ones, which are e itself
            terms = torch.stack([torch.ones_like(factors), terms[:, 1], -fields.sumexp_others], 1)
        return factors, terms
    if dtype != torch.float16:
        return state.new_ones(state.shape[0]), terms
    size = grad_output.logprobs.abs() + (0 if grad_output.entropy is None else grad_output.entropy.abs())
    factors = float16_factors(size * head.grad_scale * torch.sigmoid(-fields.log_odds))
    return factors, terms / factors[:, None]


def _chunks(
    backend: Backend,
    head: Head,
    rows: Rows,
    cached: CachedExp | None,
    cached_columns: int,
    entropy: bool,
    grads: Grads,
    workspace: Workspace,
) -> Iterator[tuple[slice, list[slice], Tensor]]:
    """Columns, the row blocks to take them in, and memory that holds one block."""
    if cached is not None and cached_columns and cached.disposable:
        for columns in cut(head.vocab_size, cached.exp_logits.shape[1]):
            yield columns, [slice(0, rows.n)], cached.exp_logits
        return
    done = 0
    if cached is not None and cached_columns and cached.active is None and not entropy:
        yield slice(0, done := cached_columns), [slice(0, rows.n)], cached.exp_logits
    if done == head.vocab_size:
        return
    dtype, hidden_size = rows.hidden.dtype, rows.hidden.shape[1]
    free = workspace.size if cached is None else workspace.beside(cached.exp_logits)
    budget = min(free - workspace.scratch_bytes, backend.CHUNK_BYTES)
    blocks = row_blocks(rows.n, budget, dtype.itemsize)
    sums_apart = len(blocks) > 1 and grads.weight is not None and grads.weight.dtype != wide(dtype)
    height = blocks[0].stop
    width = chunk_width(head.vocab_size, budget, height * dtype.itemsize + sums_apart * hidden_size * 4)
    scratch = backend.new_operand(rows.hidden, height, width)
    for columns in cut(cached_columns, width, done) + cut(head.vocab_size, width, cached_columns):
        yield columns, blocks, scratch
