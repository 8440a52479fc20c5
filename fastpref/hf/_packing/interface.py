"""Put the packed attention behind Transformers' attention interface, for one forward pass and its recomputation.

The model builds its masks through the interface too. It gets a `_Mask`, which holds no tensor: it only tells each layer
of the batch and of that layer's window.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig

from fastpref.hf._packing.attention import attend
from fastpref.hf._packing.batch import PackedBatch

_NAME = "fastpref_packed"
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
    def __init__(self, owner: Pass, window: int | None, *, plain: bool) -> None:
        self.owner, self.window, self.plain = owner, window, plain


_CURRENT: ContextVar[Pass] = ContextVar("packed pass")


@contextmanager
def packed_attention(core: Any, batch: PackedBatch, obstacles: list[str] | None = None) -> Iterator[Pass]:
    AttentionInterface.register(_NAME, _attention)
    AttentionMaskInterface.register(_NAME, _mask)
    own = Pass(batch, obstacles, capped=core.config.get_text_config()._attn_implementation != "sdpa")
    configs = {id(config): config for module in core.modules() if (config := vars(module).get("config")) is not None}
    with ExitStack() as undo:
        undo.callback(_CURRENT.reset, _CURRENT.set(own))
        for config in configs.values():
            _switch(config, undo)
        yield own
    if torch.is_grad_enabled():
        weakref.finalize(own, _follow_into_backward(id(own), own.layers).close)


def _switch(config: object, undo: ExitStack) -> None:
    if isinstance(config, PreTrainedConfig):
        undo.callback(setattr, config, "_attn_implementation_internal", config._attn_implementation)
        config._attn_implementation_internal = _NAME


def _follow_into_backward(owner: int, layers: set[nn.Module]) -> ExitStack:
    """Gradient checkpointing calls the layers again after the switch is undone, so they switch for themselves.

    The hooks go when the pass does. Only a checkpoint's saved arguments keep that alive.
    """
    hooks, undo = ExitStack(), ExitStack()

    def before(layer: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        if any(isinstance(x, _Mask) and id(x.owner) == owner for x in (*arguments, *keywords.values())):
            _switch(layer.config, undo)

    for layer in layers:
        hooks.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
        hooks.enter_context(layer.register_forward_hook(lambda *unused: undo.close(), always_call=True))
    return hooks


@torch.compiler.disable
def _mask(*, mask_function: Callable[..., Tensor], local_size: int | None = None, **details: Any) -> _Mask:
    own = _CURRENT.get()
    return _Mask(own, local_size, plain=own.obstacles is None or _is_plain(mask_function, local_size))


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


@torch.compiler.disable
def _attention(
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
        _CURRENT.get().object_to("its mask is not plainly causal or a sliding window")
        return query.new_zeros((*query.shape[:-1], value.shape[-1])).transpose(1, 2).contiguous(), None
    own = attention_mask.owner
    own.layers.add(layer)
    for name in _UNSUPPORTED:
        if others.get(name) is not None:
            own.object_to(f"it uses {_UNSUPPORTED[name]}")
    tensors = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    cap = softcap if own.capped else None
    return attend(own.batch, *tensors, scale=scaling, window=attention_mask.window, softcap=cap, dropout=dropout)[
        None
    ], None
