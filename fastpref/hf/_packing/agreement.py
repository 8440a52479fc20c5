"""Whether two trial passes gave the same states, up to the model's own rounding."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.embeddings import with_embeddings

_EXACT, _ROUNDED = 1e-3, 0.05  # above the noise of most models, in float32 and in 16 bits


def agrees(
    handle: ModelHandle,
    actual: Tensor,
    expected: Tensor,
    again: Callable[[ModelHandle], Tensor],
    *,
    rounded: bool = False,
) -> bool:
    """States are `[tokens, H]`, and `again` gives `expected` anew. `rounded` says that 16 bits were seen in a pass."""
    if not (rounded or _may_round(handle)):
        return distance(actual, expected) <= _EXACT
    measure = _median_distance if has_router(handle) else distance
    if measure(actual, expected) <= _ROUNDED:
        return True
    return measure(actual, expected) <= 2 * measure(again(with_embeddings(handle, _nudged)), expected)


def distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))


def has_router(handle: ModelHandle) -> bool:
    return any("expert" in name or "router" in name for config in handle.configs() for name in vars(config))


def _median_distance(actual: Tensor, expected: Tensor) -> float:
    """Rounding may send a few tokens to other experts, which changes them by far more than the rest."""
    return float(torch.tensor([*map(distance, actual, expected)]).median())


def _nudged(embedded: Tensor) -> Tensor:
    """Up or down by one step of bfloat16, which shows how much the model amplifies noise. Every rank does the same."""
    return embedded * (1 + 2**-7 * torch.arange(embedded.shape[-1], device=embedded.device).sin().sign()).to(embedded)


def _may_round(handle: ModelHandle) -> bool:
    device = handle.device.type  # a GPU may use TF32
    narrow = any(weight.element_size() < 4 for weight in handle.core.parameters())
    return narrow or device != "cpu" or torch.is_autocast_enabled(device)
