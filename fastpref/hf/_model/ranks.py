"""What a packed pass must know of the other ranks, so that none waits for a call that another does not make."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

Groups = dict[Any, Any]  # process groups, each with the device of its collectives


def has_other_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def gathers_weights(module: nn.Module) -> bool:
    """Whether each call gathers weights from other ranks."""
    return has_other_ranks() and is_sharded(module)


def is_sharded(module: Any) -> bool:
    """Under ZeRO-3 or FSDP, which free a weight after its use even in a single process."""
    if not (dist.is_available() and dist.is_initialized()):
        return False
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    units = any(isinstance(each, FSDPModule | FullyShardedDataParallel) for each in module.modules())
    return units or any(hasattr(weight, "ds_id") for weight in module.parameters())


def reenters(model: nn.Module) -> bool:
    """Reentrant checkpoints give a gradient for each pass, and DDP takes only one for each parameter."""
    if not (has_other_ranks() and torch.is_grad_enabled()):
        return False
    layers = (module for module in model.modules() if getattr(module, "gradient_checkpointing", False))
    functions = (getattr(layer, "_gradient_checkpointing_func", None) for layer in layers)
    return any(getattr(function, "keywords", {}).get("use_reentrant", True) for function in functions)


def shard_groups(model: nn.Module) -> Groups:
    """The ranks that hold the other parts of this model's weights. A whole model has none."""
    groups: Groups = {}
    for weight in model.parameters() if has_other_ranks() else ():
        if hasattr(weight, "ds_process_group"):
            groups[weight.ds_process_group] = weight.device
        for axis, placement in enumerate(getattr(weight, "placements", ())):
            if not placement.is_replicate():
                mesh = weight.device_mesh  # type: ignore[attr-defined]
                groups[mesh.get_group(axis)] = mesh.device_type
    return groups


def replica_groups(wrapped: Any) -> Groups:
    """DDP's ranks, which may exchange buffers in every forward pass."""
    wrapped = getattr(wrapped, "_orig_mod", wrapped)
    return {wrapped.process_group: wrapped.device} if isinstance(wrapped, nn.parallel.DistributedDataParallel) else {}


def largest(groups: Groups, values: Tensor) -> Tensor:
    """The maximum over the ranks. The host does not wait for it."""
    for group, device in groups.items():
        dist.all_reduce(values := values.to(device, torch.int32, non_blocking=values.is_cpu), dist.ReduceOp.MAX, group)
    return values
