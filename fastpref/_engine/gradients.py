"""The backward pass over a batch: find the rows whose grad_output gradient is not zero, and multiply only those."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastpref._engine.backends import Backend
from fastpref._engine.backward import CachedExp, GradOutputs, Grads, backward
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows, select, upload
from fastpref._engine.workspace import Workspace, cached_columns


def gradients(
    backend: Backend,
    head: Head,
    batch: Rows,
    scored: Tensor,
    state: Tensor,
    grad_output: GradOutputs,
    saved: Tensor | None,
    wanted: Sequence[bool],
    workspace: Workspace,
    hidden_dtype: torch.dtype | None = None,
) -> Grads:
    """The `wanted` gradients. `saved` is e, flat, for the `scored` rows. Waits for the device once."""
    active = (
        grad_output.logprobs != 0
        if grad_output.entropy is None
        else (grad_output.logprobs != 0) | (grad_output.entropy != 0)
    )
    host_scored, host_active = torch.stack([scored, active & scored]).cpu().numpy()
    positions, n = host_active.nonzero()[0], int(host_scored.sum())
    grads = allocate(head, batch.hidden, len(positions), wanted, hidden_dtype)
    if len(positions) == 0:
        return grads

    rows, kept, budget = select(batch.hidden, batch.labels, positions), None, workspace.size
    if saved is not None:
        budget = max(budget - saved.nbytes, 2 * workspace.scratch_bytes)
        if grad_output.entropy is None and (width := cached_columns(saved.numel(), n, head.vocab_size)):
            index = None if rows.n == n else upload(host_active[host_scored].nonzero()[0], saved.device)
            kept = CachedExp(saved[: n * width].view(n, width), index)
    gathered = GradOutputs(
        rows.gather(grad_output.logprobs), None if grad_output.entropy is None else rows.gather(grad_output.entropy)
    )
    backward(backend, head, rows, rows.gather(state), gathered, kept, grads, budget, workspace)
    return grads


def allocate(
    head: Head, hidden: Tensor, n: int, wanted: Sequence[bool], hidden_dtype: torch.dtype | None = None
) -> Grads:
    """Gradients that `n` of the rows of `hidden` will fill. Only what they leave unwritten is zeroed."""

    def buffer(like: Tensor | None, want: bool, filled: bool, dtype: torch.dtype | None = None) -> Tensor | None:
        if like is None or not want:
            return None
        return like.new_empty(like.shape, dtype=dtype) if filled else like.new_zeros(like.shape, dtype=dtype)

    return Grads(
        buffer(hidden, wanted[0], n == hidden.shape[0], hidden_dtype),
        buffer(head.weight, wanted[1], n > 0),
        buffer(head.bias, wanted[2], n > 0),
    )
