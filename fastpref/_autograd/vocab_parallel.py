"""A head whose vocabulary is split over ranks, given as a DTensor.

Each rank scans its own columns for the same tokens. Three small reductions merge the states, and one sums the hidden
gradient. No logit and no part of the weight crosses ranks.
"""

import sys
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastpref._api.options import Options
from fastpref._engine import backends, softmax_state
from fastpref._engine.backward import GradOutputs
from fastpref._engine.context import running_on
from fastpref._engine.gradients import gradients
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows, select
from fastpref._engine.workspace import Workspace


class Shard(NamedTuple):
    group: Any
    start: int
    vocabulary: int


def is_distributed(tensor: object) -> bool:
    """Whether this is a DTensor. Nobody can hold one before its module, which is slow to import, is loaded."""
    if tensor is None or type(tensor) in (Tensor, torch.nn.Parameter):
        return False
    return "torch.distributed.tensor" in sys.modules and isinstance(
        tensor, sys.modules["torch.distributed.tensor"].DTensor
    )


def localize(
    hidden: Any, weight: Any, labels: Any, bias: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Shard | None]:
    """This rank's plain tensors, and where its part of the head lies if that is split."""
    shard = None
    if is_distributed(weight) and not _is_replicated(weight):
        mesh, vocabulary = weight.device_mesh, weight.shape[0]
        if mesh.ndim != 1 or not weight.placements[0].is_shard(0):
            raise ValueError(
                f"A DTensor weight must be replicated, or Shard(0) on a one-dimensional mesh, got {weight.placements}. "
                "Redistribute it first."
            )
        width = -(-vocabulary // mesh.size())
        if width * (mesh.size() - 1) >= vocabulary:
            raise ValueError(f"V={vocabulary} leaves one of {mesh.size()} ranks with no rows. Use fewer ranks.")
        if bias is not None and not (is_distributed(bias) and bias.placements == weight.placements):
            raise ValueError(
                "The bias of a vocabulary-parallel head must be a DTensor that is sharded as the weight is."
            )
        shard = Shard(mesh.get_group(), width * mesh.get_local_rank(), vocabulary)
        weight, bias = weight.to_local(), None if bias is None else bias.to_local()
    return _whole("hidden", hidden), _whole("weight", weight), _whole("labels", labels), _whole("bias", bias), shard


def _is_replicated(tensor: Any) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _whole(name: str, tensor: Any) -> Any:
    if not is_distributed(tensor):
        return tensor
    if not _is_replicated(tensor):
        raise ValueError(
            f"{name} must be whole on each rank, got a DTensor with {tensor.placements}. Replicate it first."
        )
    return tensor.to_local()


def fingerprints(shard: Shard, hidden: Tensor, labels: Tensor, scored: Tensor) -> Tensor:
    """A few sums of each rank's batch, `[ranks, 3]`."""
    order = torch.arange(1, labels.shape[0] + 1, device=labels.device)
    sample = hidden.detach()[:, :8].float().nan_to_num().contiguous().view(torch.int32).sum(1)
    own = torch.stack([order.sum(), (labels * order).sum(), (sample * scored).sum()])
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(shard.group))]
    dist.all_gather(everyone, own, shard.group)
    return torch.stack(everyone)


def check_same_batch(prints: Tensor) -> None:
    if (prints != prints[0]).any():
        raise ValueError(
            "The weight is a DTensor sharded on the vocabulary, so every rank must pass the same hidden states and "
            "labels, and they differ. If it is an FSDP2 parameter, compute the loss inside the module's forward, where "
            "it is gathered, or use fastpref.hf.model_logprobs."
        )


class ShardedLogprobs(torch.autograd.Function):
    """Scores in forward and recomputes in backward. Returns the three `softmax_state.results`."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        positions: Tensor,
        shard: Shard,
        options: Options,
        stats: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        head, size = Head(weight, bias, *options.transform, shard.start), labels.shape[0]
        with running_on(hidden.device):
            rows = select(hidden, labels, positions.numpy())
            table = _merged_state(head, rows, shard, options, stats)
            results = softmax_state.results(table, head.out_scale, shard.vocabulary, rows, size, stats=stats)
        ctx.shard, ctx.options = shard, options
        ctx.save_for_backward(hidden, weight, bias, labels, rows.spread(table, size))
        ctx.mark_non_differentiable(*results[2 if stats else 1 :])
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor | None, grad_entropy: Tensor | None, unused: None) -> tuple[Any, ...]:
        hidden, weight, bias, labels, table = ctx.saved_tensors
        options, wanted = ctx.options, ctx.needs_input_grad[:3]
        head, steps = Head(weight, bias, *options.transform)._replace(start=ctx.shard.start), _backend(options, hidden)
        both = GradOutputs(table.new_zeros(labels.shape) if grad_output is None else grad_output, grad_entropy)
        batch, scored, workspace = Rows(hidden, labels), labels != options.ignore_index, Workspace(options.workspace)
        with running_on(hidden.device):
            grads = gradients(steps, head, batch, scored, table, both, None, wanted, workspace, table.dtype)
        if grads.hidden is not None:  # summed before autograd rounds it
            dist.all_reduce(grads.hidden, group=ctx.shard.group)
        return *grads, *[None] * 5


def _backend(options: Options, hidden: Tensor) -> backends.Backend:
    return backends.load(options.backend, hidden.device, hidden.dtype)


def _merged_state(head: Head, rows: Rows, shard: Shard, options: Options, stats: bool) -> Tensor:
    def reduced(values: Tensor, operation: Any = dist.ReduceOp.SUM) -> Tensor:
        values = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(values, operation, shard.group)
        return values

    if rows.n == 0:
        return rows.hidden.new_zeros(
            (0, softmax_state.FIELDS), dtype=torch.promote_types(rows.hidden.dtype, torch.float32)
        )
    steps = _backend(options, rows.hidden)
    table = steps.start_state(head, rows)
    state = softmax_state.SoftmaxState.of(table)
    state.shift.copy_(state.label.copy_(reduced(state.label)))
    steps.scan(head, rows, table, stats=stats, scratch_bytes=options.workspace)
    softmax_state.update_shift(table, reduced(state.row_max, dist.ReduceOp.MAX), head.out_scale)
    sums = table[
        :, softmax_state.SoftmaxState._fields.index("sumexp_others") :
    ]  # log_odds is among them, and is settled afresh
    sums.copy_(reduced(sums))
    softmax_state.settle(table, head.out_scale)
    return table
