"""Let one thread read other values for a module's plain attributes, such as `training`.

The instances keep their own values. Their classes hold a descriptor that consults the current `Overrides`, but only
while some thread needs it: `torch.compile` in PyTorch 2.11 cannot trace one.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from fastpref.hf._model.overrides import Result, current

_USERS: defaultdict[tuple[type, str], set[object]] = defaultdict(set)
_CHANGING = threading.RLock()


def with_descriptors(attributes: Iterable[tuple[nn.Module, str]], function: Callable[[], Result]) -> Result:
    """`function()`. A descriptor that an interrupt leaves behind gives every instance its own value."""
    places, user = {(type(module), name) for module, name in attributes}, object()
    try:
        with _CHANGING:
            for cls, name in places:
                _USERS[cls, name].add(user)
                if name not in vars(cls):
                    setattr(cls, name, _Overridable(cls, name))
        return function()
    finally:
        with _CHANGING:
            for cls, name in places:
                _USERS[cls, name].discard(user)
                if not _USERS[cls, name] and isinstance(vars(cls).get(name), _Overridable):
                    delattr(cls, name)


class _Overridable:
    def __init__(self, cls: type, name: str) -> None:
        self.cls, self.name = cls, name

    def __get__(self, module: nn.Module | None, cls: type | None = None) -> Any:
        return self if module is None else _read(module, self.cls, self.name)

    def __set__(self, module: nn.Module, value: Any) -> None:
        vars(module)[self.name] = value

    def __delete__(self, module: nn.Module) -> None:
        del vars(module)[self.name]


@torch.compiler.disable
def _read(module: nn.Module, cls: Any, name: str) -> Any:
    own = vars(module)[name] if name in vars(module) else getattr(super(cls, module), name)
    return current().attributes.get((module, name), own)
