"""Make modules and configurations consult the current `Overrides`.

A class gets a dispatcher the first time that one of its instances is overridden, and keeps it. Where nothing is
overridden, the dispatcher does what the class did before. No instance is ever switched and switched back.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F  # noqa: F401  TorchScript looks up the names in a wrapped forward's source here
from torch import Tensor, nn  # noqa: F401
from torch._dynamo.eval_frame import skip_code
from transformers import AttentionInterface, AttentionMaskInterface

from fastpref.hf._compat import PreTrainedConfig
from fastpref.hf._model.attributes import with_descriptors
from fastpref.hf._model.overrides import Function, Overrides, Result, current, kind_of, run_with, summary

_ATTENTION = "fastpref_packed"
_DISPATCHERS: set[object] = set()
_INSTALLING = threading.Lock()


def overriding(overrides: Overrides, function: Callable[[], Result]) -> Result:
    """`function()`, in which this thread's modules follow `overrides`. So does the recomputation of what it returns."""
    for module in overrides.calls:
        _install(type(module), "__call__", _method_dispatcher)
    for module in overrides.forwards:
        _install(type(module), "forward", _method_dispatcher)
        if hasattr(module, "_hf_hook") and has_own_forward(module):  # Accelerate kept the method from before that
            vars(module)["_old_forward"] = type(module).forward.__get__(module)
    if overrides.attention:
        _install(PreTrainedConfig, "_attn_implementation", _attention_dispatcher)
    run = functools.partial(run_with, overrides, function)
    return with_descriptors(overrides.attributes, run) if overrides.attributes else run()


def has_own_forward(module: nn.Module) -> bool:
    """Whether a call runs the `forward` of the module's class, at most inside Accelerate's wrapper."""
    method = getattr(module, "_old_forward" if hasattr(module, "_hf_hook") else "forward")
    return getattr(method, "__self__", None) is module and _before(method.__func__) is _before(type(module).forward)


def runs_forward_of(module: nn.Module, cls: type[nn.Module]) -> bool:
    """Whether the module's class has the `forward` of `cls`."""
    return _before(type(module).forward) is _before(cls.forward)


def _before(function: Any) -> Any:
    return _before(function.__wrapped__) if function in _DISPATCHERS else function


def _install(cls: type, name: str, make: Callable[[Any, str], object]) -> None:
    if getattr(cls, name, None) not in _DISPATCHERS:
        with _INSTALLING:
            if getattr(cls, name, None) not in _DISPATCHERS:
                _DISPATCHERS.add(dispatcher := make(cls, name))
                setattr(cls, name, dispatcher)


def _method_dispatcher(cls: Any, name: str) -> Function:
    own = vars(cls).get(name)

    def inherited(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, module), name)(*args, **kwargs)

    original = own or inherited

    def replacement_for(module: nn.Module) -> Function | None:
        found = (current().forwards if name == "forward" else current().calls).get(module)
        return found if found is not None and getattr(type(module), name) is dispatcher else None  # not from super()

    @torch.compiler.disable
    def outside_the_graph(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        bound = functools.partial(original, module)
        return bound(*args, **kwargs) if (found := replacement_for(module)) is None else found(bound, *args, **kwargs)

    @functools.wraps(getattr(cls, name))
    def dispatcher(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if name == "forward" or torch.compiler.is_compiling():  # the summary does not reach a recomputation
            replaced = len(summary.kinds) > 0 and kind_of(module) in summary.kinds
        else:
            replaced = _eagerly(replacement_for, module) is not None
        return outside_the_graph(module, *args, **kwargs) if replaced else original(module, *args, **kwargs)

    # Compiled as frames of their own, these would guard on the module's hooks, to which TRL adds one at every step.
    skip_code(cast(Function, dispatcher).__code__)
    skip_code(inherited.__code__)
    return dispatcher


@torch.compiler.disable
def _eagerly(function: Function, *args: Any) -> Any:
    """Between two compiled graphs, Python's frames are offered to the compiler one by one. Ours are not for it."""
    return function(*args)


def _attention_dispatcher(cls: Any, name: str) -> property:
    original = getattr(cls, name)

    def implementation(config: PreTrainedConfig) -> Any:
        replaced = summary.attention if torch.compiler.is_compiling() else _eagerly(_replaces_attention, config)
        return _ATTENTION if replaced else original.fget(config)

    AttentionInterface.register(_ATTENTION, _attend)
    AttentionMaskInterface.register(_ATTENTION, _mask)
    return property(implementation, original.fset)


def _replaces_attention(config: PreTrainedConfig) -> bool:
    return (attention := current().attention) is not None and id(config) in attention.config_ids


@torch.compiler.disable
def _attend(*args: Any, **kwargs: Any) -> Any:
    attention = current().attention
    assert attention is not None
    return attention.attend(*args, **kwargs)


@torch.compiler.disable
def _mask(*args: Any, **kwargs: Any) -> Any:
    attention = current().attention
    assert attention is not None
    return attention.mask(*args, **kwargs)
