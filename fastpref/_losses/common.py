"""What the losses share: their result type, their reductions and their checks on tensors."""

from typing import NamedTuple, TypeVar, cast, get_args

import torch
from torch import Tensor

from fastpref._common.checks import check_choice, check_number
from fastpref._losses.options import PairReduction

REDUCTIONS = get_args(PairReduction)
Value = TypeVar("Value")


class PreferenceOutput(NamedTuple):
    """A loss, and each pair's rewards, which are detached."""

    loss: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


def check_reduction(reduction: PairReduction, num_pairs: float | Tensor | None) -> None:
    check_choice("reduction", reduction, REDUCTIONS)
    if reduction == "none" and num_pairs is not None:
        raise ValueError("reduction='none' would ignore num_pairs. Leave it out, or use 'mean'.")


def reduce_pairs(losses: Tensor, reduction: PairReduction, num_pairs: float | Tensor | None) -> Tensor:
    """The mean of no pairs is 0, so that a rank with an empty batch still takes its step."""
    if reduction == "none":
        return losses
    if reduction == "mean" and num_pairs is not None:
        return losses.sum() / divisor("num_pairs", num_pairs)
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()


def divisor(name: str, count: float | Tensor) -> Tensor | float:
    """A caller's count over all micro-batches. A count of 0 becomes 1, so that an empty step has loss 0."""
    if not isinstance(count, Tensor):
        check_number(name, count, least=0)
        return count or 1
    if count.numel() != 1:
        raise ValueError(f"{name} must be one number, got shape {list(count.shape)}. Sum it first.")
    count = widened(count.reshape(()))
    return count.masked_fill(count == 0, 1)


def logistic(x: Tensor, scale: float = 1.0) -> Tensor:
    """ℓ(scale · x), where ℓ(x) = −log σ(x). Past the threshold, softplus is its argument even in float64."""
    return torch.nn.functional.softplus(x if scale == -1 else x * -scale, threshold=40)


def widened(values: Tensor) -> Tensor:
    """In float32 or wider. A difference of bfloat16 sums would be mostly rounding, and integers would wrap around."""
    return values if values.dtype == torch.float64 else values.float()


def beside(like: object, value: Value) -> Value:
    """`value`, on the device of `like` if it is a tensor on the host. From pinned memory, so the host does not wait."""
    if not (isinstance(like, Tensor) and isinstance(value, Tensor) and value.is_cpu and not like.is_cpu):
        return value
    pins = like.is_cuda and not torch.compiler.is_compiling()
    return cast(Value, (value.contiguous().pin_memory() if pins else value).to(like.device, non_blocking=pins))


def check_alike(layout: str, /, **tensors: Tensor | None) -> None:
    """The tensors share a device and a shape, with the dimensions of `layout`. None is skipped, except as the first."""
    first_name, first = next(iter(tensors.items()))
    for name, tensor in tensors.items():
        if tensor is None and name != first_name:
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
        assert first is not None
        if "..." not in layout and tensor.ndim != layout.count(",") + 1:
            raise ValueError(f"{name} must have shape {layout}, got {list(tensor.shape)}. Reshape or reduce it first.")
        if tensor.shape != first.shape:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)} but {first_name} has {list(first.shape)}. Both must be "
                f"{layout}: nothing is broadcast."
            )
        if tensor.device != first.device:
            raise ValueError(
                f"{name} is on {tensor.device} but {first_name} is on {first.device}. Move them to one device."
            )
