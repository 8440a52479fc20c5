"""Put the packed attention behind Transformers' attention interface, for one forward pass and its recomputation.

The model builds its masks through the interface too. It gets a `_Mask`, which holds no tensor: it only tells each layer
of its window.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.attention import attend
from fastpref.hf._packing.batch import PackedBatch

_UNSUPPORTED = {"s_aux": "attention sinks", "position_bias": "a position bias", "alibi": "a position bias"}


@dataclass(eq=False)
class Pass:
    batch: PackedBatch
    obstacles: list[str] | None  # a trial collects them here, so that no exception leaves FSDP in mid-forward
    capped: bool  # Transformers' SDPA leaves a softcap out, so a model that runs on it has none
    layers: set[nn.Module] = field(default_factory=set)

    def object_to(self, reason: str) -> None:
        if self.obstacles is None:
            raise ValueError(f"This model cannot take a packed batch: {reason}.")
        self.obstacles.append(reason)


class _Mask:
    def __init__(self, window: int | None, *, plain: bool) -> None:
        self.window, self.plain = window, plain


def packed_attention(
    handle: ModelHandle, batch: PackedBatch, obstacles: list[str] | None = None
) -> tuple[ModelHandle, Pass]:
    """A handle whose passes attend within `batch`."""
    own = Pass(batch, obstacles, capped=handle.core.config.get_text_config()._attn_implementation != "sdpa")
    return handle.with_overrides(attention=(partial(_attention, own), partial(_mask, own))), own


def _mask(own: Pass, *, mask_function: Callable[..., Tensor], local_size: int | None = None, **details: Any) -> _Mask:
    return _Mask(local_size, plain=own.obstacles is None or _is_plain(mask_function, local_size))


def _is_plain(mask_function: Callable[..., Tensor], window: int | None) -> bool:
    """Whether it is causal within `window`, also at distances that the trial's few tokens do not reach."""
    reach = window or 2**20
    marks = torch.tensor([0, 1, 2, reach - 1, reach, reach + 1, 2 * reach])
    distance = marks[:, None] - marks
    try:
        seen = mask_function(marks[0], marks[0], marks[:, None], marks[None])
    except (IndexError, RuntimeError):  # it looks up something about each token
        return False
    return torch.equal(seen, (distance >= 0) & (distance < (window or torch.inf)))


def _attention(
    own: Pass,
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, _Mask) or not attention_mask.plain:
        own.object_to("its mask is not plainly causal or a sliding window")
        return query.new_zeros((*query.shape[:-1], value.shape[-1])).transpose(1, 2).contiguous(), None
    own.layers.add(layer)
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            own.object_to(f"it uses {_UNSUPPORTED[name]}")
    tensors = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    cap = softcap if own.capped else None
    return attend(own.batch, *tensors, scale=scaling, window=attention_mask.window, softcap=cap, dropout=dropout)[
        None
    ], None
