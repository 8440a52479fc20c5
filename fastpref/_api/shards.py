"""A vocabulary-parallel head, given as a DTensor or as plain rows and a process group, and the checks between ranks."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastpref._api.options import Options
from fastpref._autograd.inputs import Inputs, Shard
from fastpref._common.dtensor import is_distributed

_REARRANGING = ("Cat", "Clone", "Permute", "Reshape", "Slice", "Stack", "ToCopy", "Transpose", "UnsafeView", "View")


def localize(
    hidden: Any, weight: Any, bias: Any, options: Options
) -> tuple[Tensor, Tensor, Tensor | None, Shard | None]:
    """This rank's plain tensors, and where its rows lie in the head if that is split."""
    shard = None
    if options.process_group is not None:
        if is_distributed(weight):
            raise ValueError("A DTensor weight names its own ranks. Leave out process_group, or pass its to_local().")
        shard = _plain_shard(weight, options)
    elif is_distributed(weight) and not _is_replicated(weight):
        shard = _dtensor_shard(weight, bias, options)
        weight, bias = weight.to_local(), None if bias is None else bias.to_local()
    if shard is not None and is_distributed(hidden) and not (shard.reduce_hidden_grad and _is_replicated(hidden)):
        hidden, shard = _gathered(hidden, shard), shard._replace(reduce_hidden_grad=False)
    elif shard is not None and shard.reduce_hidden_grad and _is_summed_already(hidden, shard):
        raise ValueError(
            "hidden comes from an all-gather whose backward pass sums its gradient over the ranks that share the head, "
            "and it would be summed twice. Pass reduce_hidden_grad=False."
        )
    return whole("hidden", hidden), whole("weight", weight), whole("bias", bias), shard


def whole(name: str, tensor: Any) -> Any:
    if not is_distributed(tensor):
        return tensor
    if not _is_replicated(tensor):
        raise ValueError(
            f"{name} must be whole on each rank, got a DTensor with {tensor.placements}. Replicate it first."
        )
    return tensor.to_local()


def fingerprints(inputs: Inputs, shard: Shard) -> Tensor:
    """A few sums of each rank's batch, `[ranks, 3]`."""
    order = torch.arange(1, inputs.labels.shape[0] + 1, device=inputs.labels.device)
    sample = inputs.hidden.detach()[:, :8].float().nan_to_num().contiguous().view(torch.int32).sum(1)
    own = torch.stack([order.sum(), (inputs.labels * order).sum(), (sample * inputs.mask.view(-1)).sum()])
    return _from_all_ranks(own, shard.group)


def check_same_batch(prints: Tensor) -> None:
    if (prints != prints[0]).any():
        raise ValueError(
            "The weight is sharded on the vocabulary, so every rank must pass the same hidden states and labels, and "
            "they differ. Under sequence parallelism, gather the hidden states first. If the weight is an FSDP2 "
            "parameter, compute the loss inside the module's forward, where it is gathered, or use "
            "fastpref.hf.model_logprobs."
        )


def _plain_shard(weight: Tensor, options: Options) -> Shard | None:
    """The ranks hold consecutive rows, in their order, and need not hold equally many."""
    group = options.process_group
    if dist.get_world_size(group) == 1:
        return None
    sizes = _from_all_ranks(torch.full((1,), weight.shape[0], device=weight.device), group).flatten().tolist()
    return Shard(group, sum(sizes[: dist.get_rank(group)]), sum(sizes), options.reduce_hidden_grad)


def _dtensor_shard(weight: Any, bias: Any, options: Options) -> Shard:
    mesh, vocab_size = weight.device_mesh, weight.shape[0]
    if mesh.ndim != 1 or not weight.placements[0].is_shard(0):
        raise ValueError(
            f"A DTensor weight must be replicated, or Shard(0) on a one-dimensional mesh, got {weight.placements}. "
            "Redistribute it first."
        )
    width = -(-vocab_size // mesh.size())
    if width * (mesh.size() - 1) >= vocab_size:
        raise ValueError(f"V={vocab_size} leaves one of {mesh.size()} ranks with no rows. Use fewer ranks.")
    if bias is not None and not (is_distributed(bias) and bias.placements == weight.placements):
        raise ValueError("The bias of a vocabulary-parallel head must be a DTensor that is sharded as the weight is.")
    return Shard(mesh.get_group(), width * mesh.get_local_rank(), vocab_size, options.reduce_hidden_grad)


def _gathered(hidden: Any, shard: Shard) -> Tensor:
    """A DTensor's whole value. Its gradient is declared a partial sum, which the DTensor then reduces exactly once."""
    from torch.distributed.tensor import Partial

    mesh = hidden.device_mesh
    if mesh.ndim != 1 or mesh.mesh.tolist() != dist.get_process_group_ranks(shard.group):
        raise ValueError(f"hidden is a DTensor on {mesh}, which is not the ranks that share the head. Redistribute it.")
    return hidden.full_tensor(grad_placements=[Partial()])


def _is_summed_already(hidden: Tensor, shard: Shard) -> bool:
    """Whether it is a view, a copy or a cast of one of the all-gathers that sequence parallelism uses."""
    node: Any = None if torch.compiler.is_compiling() or not torch.is_grad_enabled() else hidden.grad_fn
    while node is not None and node.name().startswith(_REARRANGING):
        node = node.next_functions[0][0]
    name, group = "" if node is None else node.name(), getattr(node, "group", None)
    if name == "_ToTorchTensorBackward":  # DTensor.full_tensor
        sums = any(placement.is_partial() for placement in node.grad_placements or ())
        group = node.dtensor_spec.mesh.get_group() if node.dtensor_spec.mesh.ndim == 1 else None
    elif name == "_GatherFromSequenceParallelRegionBackward":  # Megatron's, by default over the tensor-parallel ranks
        sums, group = node.tensor_parallel_output_grad, group or shard.group
    else:
        sums, group = name in ("_AllGatherBackward", "_AllGatherBaseBackward"), group or dist.group.WORLD
    return bool(sums and group) and dist.get_process_group_ranks(group) == dist.get_process_group_ranks(shard.group)


def _is_replicated(tensor: Any) -> bool:
    return all(placement.is_replicate() for placement in tensor.placements)


def _from_all_ranks(own: Tensor, group: Any) -> Tensor:
    everyone = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, own, group)
    return torch.stack(everyone)
