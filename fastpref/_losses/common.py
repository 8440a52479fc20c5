"""What the losses share: their result type, their reductions and their checks on tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._common.checks import check_number

REDUCTIONS = ("mean", "sum", "none")


class PreferenceOutput(NamedTuple):
    """A loss, and each pair's rewards, which are detached."""

    loss: Tensor
    chosen_rewards: Tensor
    rejected_rewards: Tensor


def reduce_pairs(losses: Tensor, reduction: str) -> Tensor:
    """The mean of no pairs is 0, so that a rank with an empty batch still takes its step."""
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" and losses.numel() else losses.sum()


def logistic(x: Tensor) -> Tensor:
    """ℓ(x) = −log σ(x)."""
    return -torch.nn.functional.logsigmoid(x)


def widened(values: Tensor) -> Tensor:
    """In float32 or wider: a difference of two bfloat16 sums would be mostly rounding."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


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


def token_count(num_tokens: float | Tensor | None, own: Tensor) -> Tensor | float:
    """The divisor of a token mean: the caller's global count, or this batch's `own`. No tokens count as one."""
    if num_tokens is None:
        return own.clamp(min=1)
    if not isinstance(num_tokens, Tensor):
        check_number("num_tokens", num_tokens, least=0)
        return num_tokens or 1
    if num_tokens.numel() != 1:
        raise ValueError(f"num_tokens must be one number, got shape {list(num_tokens.shape)}. Sum it first.")
    return num_tokens.reshape(()).masked_fill(num_tokens.reshape(()) == 0, 1)
