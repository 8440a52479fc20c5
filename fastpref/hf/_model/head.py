"""Take the place of the output head for one forward pass.

The replacement runs inside the head's own call. There FSDP2 and ZeRO-3 have gathered its weight, and Accelerate has
loaded it if it was offloaded.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref._common.dtensor import is_distributed
from fastpref.hf._compat import accepted
from fastpref.hf._model.handle import Forward, ModelHandle
from fastpref.hf._model.overrides import Override, class_of, eagerly, overriding


class HeadInput(NamedTuple):
    """The head would have returned `linear(hidden, weight, bias)`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None


def with_head_replaced(
    handle: ModelHandle, run: Forward, replacement: Callable[[HeadInput], Tensor], overrides: Iterable[Override] = ()
) -> Any:
    """`run()` under `overrides`, in which the head must be called once."""
    calls: list[nn.Module] = []

    def forward(layer: Any, hidden: Tensor, **others: object) -> Tensor:
        calls.append(layer)
        if others:
            raise refusal(handle, f"is given {next(iter(others))} besides the hidden states")
        if is_distributed(getattr(layer, "base_layer", layer).weight):
            raise refusal(handle, "is tensor-parallel")
        if not handle.float32_head:
            return replacement(_head_input(handle, layer, hidden))
        with torch.autocast(hidden.device.type, enabled=False):
            return replacement(_head_input(handle, layer, hidden.float()))

    layers = _layers(handle, head_of(handle))
    if not (handle.float32_head or all(map(_has_own_forward, layers))):
        raise refusal(handle, "has had its forward replaced")
    output = overriding(
        overrides, run, [(layer, forward_name(layer), partial(eagerly, forward, layer)) for layer in layers]
    )
    if len(calls) != 1:
        raise refusal(handle, f"is called {len(calls)} times in a forward pass, not once")
    return output


def last_hidden(
    handle: ModelHandle, run: Forward, inputs: dict[str, Any], overrides: Iterable[Override] = ()
) -> Tensor:
    """What the head would be given in `run(**inputs)`, or what a backbone returns."""
    found, call = [], partial(run, **accepted(handle.core.config, inputs), return_dict=True)

    def keep(given: HeadInput) -> Tensor:
        found.append(given.hidden)
        return given.hidden.new_zeros((1, 1, given.weight.shape[0]))

    if handle.headless:
        found.append(overriding(overrides, call).last_hidden_state)
    else:
        with_head_replaced(handle, call, keep, overrides)
    return found[0]


def forward_name(module: nn.Module) -> str:
    """Accelerate's offloading puts its own `forward` around the module's."""
    return "_old_forward" if hasattr(module, "_hf_hook") else "forward"


def head_of(handle: ModelHandle) -> Any:
    head = handle.core.get_output_embeddings()
    if head is None:
        raise ValueError(f"{handle.name} has no output head. Load the model with AutoModelForCausalLM.")
    return head


def refusal(handle: ModelHandle, reason: str) -> ValueError:
    return ValueError(
        f"fastpref cannot reproduce the head of {handle.name}: it {reason}. Use the model's own logits, or pass "
        "hidden states and a weight to fastpref.token_logprobs."
    )


def _layers(handle: ModelHandle, head: Any) -> list[nn.Module]:
    """The layers of which a call of `head` runs one."""
    if _is_peft(head, "peft.utils.other", "ModulesToSaveWrapper"):
        return [
            layer for each in (head.original_module, *head.modules_to_save.values()) for layer in _layers(handle, each)
        ]
    if _is_peft(head, "peft.utils.other", "TrainableTokensWrapper"):
        return _layers(handle, head.token_adapter)
    base = head.base_layer if _is_peft(head, "peft.tuners.lora.layer", "Linear") or _trains_tokens(head) else head
    if class_of(base).forward is not nn.Linear.forward:
        raise refusal(handle, f"is a {type(base).__module__}.{type(base).__name__}, not a Linear with or without LoRA")
    inner = [] if base is head else [base, *getattr(head, "lora_B", {}).values()]
    if any(hasattr(layer, "_fsdp_wrapped_module") or hasattr(layer, "reshard") for layer in inner):
        raise refusal(handle, "has an adapter whose layers are FSDP units of their own")
    if any(map(_is_altered, inner)):
        raise refusal(handle, "has a hook or a replaced forward on a layer inside its adapter")
    return [head]


def _has_own_forward(module: nn.Module) -> bool:
    method = vars(module).get(forward_name(module))
    return method is None or method == class_of(module).forward.__get__(module)


def _is_altered(layer: nn.Module) -> bool:
    """We read such a layer's weight and never call it. The hooks that only gather a sharded weight do not count."""
    hooks = *layer._forward_pre_hooks.values(), *layer._forward_hooks.values()
    sharding = "deepspeed.", "torch.distributed."
    return not (_has_own_forward(layer) and all(getattr(hook, "__module__", "").startswith(sharding) for hook in hooks))


def _is_peft(layer: nn.Module, module: str, name: str) -> bool:
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and isinstance(layer, cls) and class_of(layer).forward is cls.forward


def _trains_tokens(layer: nn.Module) -> bool:
    return _is_peft(layer, "peft.tuners.trainable_tokens.layer", "TrainableTokensLayer")


def _head_input(handle: ModelHandle, layer: Any, hidden: Tensor) -> HeadInput:
    """h·Wᵀ + s·(h·Aᵀ)·Bᵀ is [h, s·h·Aᵀ]·[W, B]ᵀ, so LoRA only widens the head, and is never rounded into W."""
    if isinstance(layer, nn.Linear):
        return HeadInput(hidden, layer.weight, layer.bias)
    if layer.disable_adapters and layer.merged:
        layer.unmerge()  # as PEFT's own forward does
    active = [] if layer.disable_adapters or layer.merged else layer.active_adapters
    if _trains_tokens(layer):
        return HeadInput(hidden, layer.get_merged_weights(active), layer.base_layer.bias)
    states, weights, bias = [hidden], [layer.weight], layer.bias
    for name in active:
        if name in layer.lora_variant:
            raise refusal(handle, f"carries {type(layer.lora_variant[name]).__name__}, which is not plain LoRA")
        if name in layer.lora_A:
            down, up, scale = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
            aligning = (0, -down.out_features % 8)
            low = down(layer.lora_dropout[name](hidden.to(down.weight.dtype))) * scale
            states.append(nn.functional.pad(low.to(hidden.dtype), aligning))
            weights.append(nn.functional.pad(up.weight.to(layer.weight.dtype), aligning))
            if up.bias is not None:
                bias = scale * up.bias + (0 if bias is None else bias)
    if len(states) == 1:
        return HeadInput(hidden, layer.weight, bias)
    return HeadInput(torch.cat(states, -1), torch.cat(weights, 1), bias)
