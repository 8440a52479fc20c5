"""Put the tree's attention behind Transformers' attention interface.

The model builds its masks through the interface too. It gets a `Mask`, which holds no tensor: it only tells each layer
how far back that layer sees.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._tree.attention import Reach, TreeAttention
from fastpref.hf._tree.carry import Carry
from fastpref.hf._tree.tree import PrefixTree

_NOT_READ = ("position_ids", "cache_position")  # tensors that reach every attention function, and that SDPA ignores


@dataclass(frozen=True)
class Mask:
    reach: Reach | None  # None for any other pattern
    shape = (1, 1, 1, 1)  # some mixers are given the attention's mask, and look at this to see that it hides no padding


class Interface:
    """The attention and mask functions of one packed pass.

    What it cannot serve goes into `obstacles` and is not raised, so that no exception leaves FSDP in mid-forward.
    `reaches` remembers what each mask was found to be, since asking a mask takes several waits for the device.
    """

    def __init__(
        self, handle: ModelHandle, tree: PrefixTree, reaches: dict[object, Reach | None], carry: Carry | None
    ) -> None:
        self._attention, self._reaches, self._carry = TreeAttention(tree), reaches, carry
        self._size = tree.num_tokens - (carry.stored if carry else 0)
        # Transformers' SDPA leaves a softcap out, so a model that runs on it has none.
        self._capped = handle.core.config.get_text_config()._attn_implementation != "sdpa"
        self.layers: list[nn.Module] = []  # one for each call
        self.carried_bytes = 0  # of a token's keys and values, and of their gradients in float32
        self.obstacles: list[str] = []
        self.rounds = False  # whether a layer worked in 16 bits

    def mask(self, *, mask_function: Callable[..., Tensor], local_size: int | None = None, **details: Any) -> Mask:
        if (name := (_recipe(mask_function), local_size)) not in self._reaches:
            device = getattr(details.get("attention_mask"), "device", None)
            # A window that was put together by hand, as beside Gemma 3's images, is not given as `local_size`.
            sizes = [local_size, *(x for x in tree_leaves(name[0]) if type(x) is int and x > 1)]
            found = (_reach_of(mask_function, size, device) for size in sizes)
            self._reaches[name] = next((reach for reach in found if reach is not None), None)
        return Mask(self._reaches[name])

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: object,
        dropout: float = 0.0,
        scaling: float | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        reach = attention_mask.reach if isinstance(attention_mask, Mask) else None
        if reach is None:
            return self._refuse("its mask is not causal, a sliding window or chunks", query, value)
        if any(x.ndim != 4 or (x.shape[0], x.shape[2]) != (1, self._size) for x in (query, key, value)):
            return self._refuse("its attention is not over its input's tokens", query, value)
        if unknown := [name for name, x in others.items() if isinstance(x, Tensor) and name not in _NOT_READ]:
            return self._refuse(f"its attention also takes {unknown[0]}", query, value)
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
        self.carried_bytes += (k.shape[1:].numel() + v.shape[1:].numel()) * (k.element_size() + 4)
        if self._carry is not None:
            k, v = self._carry.extend((layer, "keys"), k), self._carry.extend((layer, "values"), v)
        softcap = softcap if self._capped else None
        out = self._attention(q, k, v, reach, scale=scaling, softcap=softcap, sinks=s_aux, dropout=dropout)
        self.layers.append(layer)
        self.rounds |= out.element_size() == 2
        return out[None].contiguous(), None

    def _refuse(self, reason: str, query: Tensor, value: Tensor) -> tuple[Tensor, None]:
        self.obstacles.append(reason)
        return query.new_zeros((*query.shape[:-1], value.shape[-1])).transpose(1, 2).contiguous(), None


def _recipe(part: object) -> object:
    """A mask function's code, and the functions and numbers that it was put together from."""
    if isinstance(part, tuple | list):
        return tuple(map(_recipe, part))
    if isinstance(part, FunctionType):
        return part.__code__, _recipe([cell.cell_contents for cell in part.__closure__ or ()])
    return part if isinstance(part, int) else type(part)


def _reach_of(mask_function: Callable[..., Tensor], size: int | None, device: torch.device | None) -> Reach | None:
    """Asks the mask about pairs of positions on both sides of `size`, however short the batch is."""
    far = size or 2**20
    marks = torch.tensor([0, 1, 2, far - 1, far, far + 1, 2 * far - 1, 2 * far], device=device)
    with _ClampedLookups():
        seen = mask_function(marks[0], marks[0], marks[:, None], marks[None])
    distance = marks[:, None] - marks
    if torch.equal(seen, (distance >= 0) & (distance < (size or torch.inf))):
        return Reach(window=size)
    if torch.equal(seen, (distance >= 0) & (marks[:, None] // far == marks // far)):
        return Reach(chunk=size)
    return None


class _ClampedLookups(TorchFunctionMode):
    """A mask may look up something about each token, such as its image. Beyond the row, it reads the last token's."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__getitem__:
            table, index = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
            if all(isinstance(each, Tensor) for each in index):
                args = table, tuple(each.clamp(max=size - 1) for each, size in zip(index, table.shape, strict=False))
        return func(*args, **kwargs or {})


class IndexAsPosition(TorchFunctionMode):
    """Within it, `torch.arange` over a packed row gives each token's position.

    An attention layer that counts its row's tokens means their positions, as Llama 4's does to scale its queries.
    """

    def __init__(self, positions: Tensor) -> None:
        super().__init__()
        self._positions, self.used = positions, False

    def around(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return call(*args, **kwargs)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and args in ((len(self._positions),), (0, len(self._positions))):
            self.used = True
            return self._positions.to(result, copy=True)
        return result
