"""Put our code in front of a model's forward."""

import functools
import inspect
from collections.abc import Callable
from contextlib import nullcontext
from types import MethodType
from typing import Any, NamedTuple

import torch
from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

Forward = Callable[..., Any]


class Call(NamedTuple):
    core: Any  # the model that was called
    own_forward: Forward  # its unpatched forward
    inputs: dict[str, Any]  # without those that are None, which PEFT passes on
    compile: Callable[[Forward], Forward]  # `torch.compile` if the caller was being compiled, or else the identity


def answer_flag(core: Any, flag: str, answer: Callable[[Call], Any], accelerator: Any) -> None:
    """Calls of `core` with `flag=True` go to `answer`, and all others to the model's own forward.

    The new method refers to no model but its `self`, and nothing else is stored on the model. So a deep copy runs its
    own weights, and a pickle holds a plain model.
    """
    own_forward = _unbound(_beneath_patches(core.forward))
    compiler = functools.partial(torch.compile, **{"dynamic": True} | accelerator.state.dynamo_plugin.to_kwargs())

    @torch.compiler.disable  # an answer plans on the host, differently for each batch, and compiles only the model
    def eagerly(self: Any, inputs: dict[str, Any], compiling: bool) -> Any:
        given = {name: value for name, value in inputs.items() if value is not None}
        call = Call(self, MethodType(own_forward, self), given, compiler if compiling else lambda same: same)
        # Transformers' layers share decorators, so between graph breaks one frame is compiled for each kind of layer.
        limit = max(torch._dynamo.config.recompile_limit, 32)
        with torch._dynamo.config.patch(recompile_limit=limit) if compiling else nullcontext():
            return answer(call)

    @functools.wraps(type(core).forward)  # generation checks its keywords against the signature
    def forward(self: Any, *arguments: Any, **inputs: Any) -> Any:
        if not inputs.pop(flag, False):
            return own_forward(self, *arguments, **inputs)
        if arguments:
            (inputs["input_ids"],) = arguments
        return eagerly(self, inputs, torch.compiler.is_compiling())

    core.forward = MethodType(forward, core)
    if "_original_forward" in vars(core):  # Accelerate had put the forward under autocast
        core._original_forward = core.forward
        autocast = get_mixed_precision_context_manager(accelerator.native_amp, accelerator.autocast_handler)
        if isinstance(autocast, torch.autocast):
            core.forward = MethodType(convert_outputs_to_fp32(autocast(forward)), core)


def _beneath_patches(forward: Any) -> Any:
    """`forward` without Accelerate's autocast, TRL's fused head and our own patch.

    TRL's patch must go because it holds on to the model that it was made for, also in a deep copy.
    """
    function = getattr(forward, "__func__", forward)
    if not inspect.isfunction(function):
        return forward
    module = function.__globals__.get("__name__", "")
    if module == convert_outputs_to_fp32.__module__:
        inner = function.__wrapped__.__wrapped__.__wrapped__  # type: ignore[attr-defined]  # two casts and autocast
    elif module == __name__ or module.startswith("trl."):
        held = inspect.getclosurevars(function).nonlocals
        if "original_forward" in held:
            return _beneath_patches(held["original_forward"])
        inner = held.get("own_forward")
    else:
        inner = None
    if inner is None:
        return forward
    return _beneath_patches(MethodType(inner, forward.__self__) if inspect.ismethod(forward) else inner)


def _unbound(forward: Any) -> Forward:
    """`forward` as a function that takes the model first."""
    if inspect.ismethod(forward):
        return forward.__func__
    if isinstance(forward, functools.partial) and [isinstance(x, torch.nn.Module) for x in forward.args] == [True]:
        return functools.partial(forward.func, **forward.keywords)  # the form of Accelerate's offloading hook
    return lambda model, *arguments, **inputs: forward(*arguments, **inputs)
