"""Gradients from a finished state: from the columns of e that were kept, and by recomputing the others.

A row of the logits' gradient is a row of e times one factor. The factors move onto the hidden states for the weight
gradient and onto the result for the hidden gradient, so e goes to cuBLAS untouched. The outer loop is over the
vocabulary, so each row of the weight gradient is finished and rounded once, with no float32 V × H buffer.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._engine.backends import Backend
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import SoftmaxState, gradient_terms, total
from fastpref._engine.workspace import Workspace, chunk_width, cut, row_blocks


class Grads(NamedTuple):
    """Where the gradients go. None is not wanted."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


class CachedExp(NamedTuple):
    """The first columns of e, as the forward pass left them."""

    e: Tensor
    active: Tensor | None = None  # the rows of it that still take part; None for all


class GradOutputs(NamedTuple):
    logprobs: Tensor
    entropy: Tensor | None = None


def backward(
    backend: Backend,
    head: Head,
    rows: Rows,
    state: Tensor,
    grad_output: GradOutputs,
    kept: CachedExp | None,
    grads: Grads,
    budget: int,
    workspace: Workspace,
    *,
    add: bool = False,
) -> None:
    """Write the gradients of `rows` to `grads`, in `budget` bytes. With `add`, the head's add to what is there."""
    hidden, entropy = rows.hidden, grad_output.entropy is not None
    cached_columns = 0 if kept is None else min(kept.e.shape[1], head.vocab_size)
    factors, terms = _factorise(head, SoftmaxState.of(state), grad_output, hidden.dtype, cached_columns)
    summed = None if grads.hidden is None else torch.empty_like(hidden, dtype=state.dtype)
    scaled = hidden
    if grads.weight is not None and (cached_columns or hidden.dtype == torch.float16):
        scaled = torch.empty_like(hidden)
        backend.scale_rows(hidden, factors, scaled)

    def recompute(chunk: Head, block: slice, out: Tensor) -> None:
        assert terms is not None
        part = rows.part(block)
        backend.logit_grads(
            chunk, part, state[block], terms[block], out, entropy=entropy, scratch_bytes=workspace.scratch_bytes
        )

    chunk_bytes = min(budget - workspace.scratch_bytes, backend.CHUNK_BYTES)
    for columns, blocks, scratch in _chunks(head, rows, kept, chunk_bytes, grads):
        chunk = head.part(columns)
        weight_grad = target = None if grads.weight is None else grads.weight[columns]
        if target is not None and len(blocks) > 1:
            weight_grad = target.to(state.dtype) if add else torch.empty_like(target, dtype=state.dtype)
        for block in blocks:
            if kept is None or columns.start >= cached_columns:
                recompute(chunk, block, e := scratch[: block.stop - block.start])
                e = e[:, : chunk.vocab_size]
            elif kept.active is not None:
                e = scratch[: block.stop - block.start, : chunk.vocab_size]
                torch.index_select(kept.e[:, columns], 0, kept.active[block], out=e)
            else:
                e = scratch[:, columns]
            more = add or block.start > 0
            if summed is not None:
                backend.multiply_into(summed[block], e, chunk.weight, add=columns.start > 0)
            if weight_grad is not None:
                backend.multiply_into(weight_grad, e.T, scaled[block], add=more)
            if grads.bias is not None:
                backend.multiply_into(grads.bias[columns, None], e.T, factors[block, None].to(e.dtype), add=more)
        if target is not None and weight_grad is not None and weight_grad is not target:
            target.copy_(weight_grad)
    if summed is not None and grads.hidden is not None:
        backend.scale_rows(summed, factors, grads.hidden, rows.slots)


def _factorise(
    head: Head, state: SoftmaxState, grad_output: GradOutputs, dtype: torch.dtype, cached_columns: int
) -> tuple[Tensor, Tensor | None]:
    """Split the logits' gradient into a factor a row, and the `gradient_terms` of the rest if any is recomputed."""
    if cached_columns:  # recomputed columns must match the kept ones, which are e itself
        factors = grad_output.logprobs * -head.grad_scale / total(state, head.out_scale)
        if cached_columns == head.vocab_size:
            return factors, None
        return factors, torch.stack([torch.ones_like(factors), torch.zeros_like(factors), -state.sumexp_others], 1)
    terms = gradient_terms(head, torch.stack(state, 1), *grad_output)
    if dtype != torch.float16:
        return torch.ones_like(state.sumexp_others), terms
    # float16 has the range for a gradient's square root, so each operand of the matmuls carries half of its size.
    size = (
        grad_output.logprobs.abs()
        if grad_output.entropy is None
        else grad_output.logprobs.abs() + grad_output.entropy.abs()
    )
    size = size * head.grad_scale * torch.sigmoid(-state.log_odds)
    factors = (size.log2() / 2 - 3).round().clamp(min=-60).exp2()
    return factors, terms / factors[:, None]


def _chunks(
    head: Head, rows: Rows, kept: CachedExp | None, budget: int, grads: Grads
) -> Iterator[tuple[slice, list[slice], Tensor]]:
    """Columns, the row blocks to take them in, and the memory that holds one block."""
    done = 0 if kept is None else min(kept.e.shape[1], head.vocab_size)
    if kept is not None and kept.active is None and done:
        yield slice(0, done), [slice(0, rows.n)], kept.e
        if done == head.vocab_size:
            return
    dtype, hidden_size = rows.hidden.dtype, rows.hidden.shape[1]
    blocks = row_blocks(rows.n, budget, dtype.itemsize)
    sums_apart = len(blocks) > 1 and grads.weight is not None and grads.weight.dtype != wide(dtype)
    width = chunk_width(head.vocab_size, budget, blocks[0].stop * dtype.itemsize + sums_apart * hidden_size * 4)
    scratch = rows.hidden.new_empty((blocks[0].stop, width))
    gathered = [] if kept is None or kept.active is None else cut(done, width)
    for columns in gathered + cut(head.vocab_size, width, done):
        yield columns, blocks, scratch
