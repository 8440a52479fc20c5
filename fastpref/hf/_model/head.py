"""Take the place of the output head for one forward pass, and find what the model does to its logits afterwards.

The replacement runs inside the head's own call. There FSDP2 and ZeRO-3 have gathered its weight, and Accelerate has
loaded it if it was offloaded. It returns known values, to which a trial fits the logits that come out. Every real pass
sends the same values through the model, so a transform that is no longer true is noticed before its results are used.
"""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from fastpref._common.dtensor import is_distributed
from fastpref.hf._compat import accepted
from fastpref.hf._model.handle import Forward, ModelHandle
from fastpref.hf._model.overrides import Override, class_of, eagerly, overriding

_TINY, _HUGE = 2.0**-14, 2.0**15  # exact in every dtype that a wrapper may cast them to
_BANNED = -1e4  # a logit this low has probability 0 in float32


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

    replaced = [(layer, forward_name(layer), partial(eagerly, forward, layer)) for layer in head_layers(handle)]
    output = overriding(overrides, run, replaced)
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


def head_layers(handle: ModelHandle) -> list[nn.Module]:
    """Those of which a call of the head runs one. What can be refused without running the model is refused here."""
    layers = _layers(handle, head_of(handle))
    if not (handle.float32_head or all(map(_has_own_forward, layers))):
        raise refusal(handle, "has had its forward replaced")
    return layers


def refusal(handle: ModelHandle, reason: str) -> ValueError:
    return ValueError(
        f"fastpref cannot reproduce the head of {handle.name}: it {reason}. Use the model's own logits, or pass "
        "hidden states and a weight to fastpref.token_logprobs."
    )


def _layers(handle: ModelHandle, head: Any) -> list[nn.Module]:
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


class Transform(NamedTuple):
    vocab_size: int  # the head's rows beyond these are padding
    logit_scale: float
    softcap: float | None

    def explains(self, given: Tensor, logits: Tensor) -> Tensor:
        """Whether a model whose head returned `given` would return `logits`. The host does not wait for it."""
        if logits.shape[:-1] != given.shape[:-1] or not self.vocab_size <= min(logits.shape[-1], given.shape[-1]):
            return logits.new_zeros((), dtype=torch.bool)
        given, logits = given.detach().to(logits.device), logits.detach().float()
        fitted = given[..., : self.vocab_size] * self.logit_scale
        if self.softcap is not None:
            fitted = self.softcap * torch.tanh(fitted / self.softcap)
        real, padding = logits[..., : self.vocab_size], logits[..., self.vocab_size :]
        # If even the last row fits 16 bits, a wrapper has rounded the logits, as FSDP's `output_dtype` does.
        rounded = (real == real.bfloat16()).all() | (real == real.half()).all()
        loose = rounded | (torch.arange(real.shape[1], device=real.device) == real.shape[1] - 1)[:, None]
        tolerance = torch.where(loose, 2e-2 * fitted.abs() + 1e-7, 1e-5 * fitted.abs())
        return ((real - fitted).abs() <= tolerance).all() & (padding <= _BANNED).all()


def measure(handle: ModelHandle) -> Transform:
    """Find the transform from a pass over five tokens, or refuse the model."""
    given = []

    def head(operands: HeadInput) -> Tensor:
        given.append(probe_values(operands.weight))
        return given[0].clone().as_subclass(_Unrounded)

    ids = torch.full((1, 5), handle.embeddings.num_embeddings // 3, device=handle.device)  # no special token
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "use_cache": False, "return_dict": True}
    output = handle.trial(lambda: with_head_replaced(handle, lambda: handle.probe(**inputs), head))
    return _fit(handle, given[0], output.logits.as_subclass(Tensor))


def probe_values(weight: Tensor) -> Tensor:
    """`[1, 5, V]` logits for a head to return: 0, a tiny value, a huge one, a signed ramp, and one that rounds."""
    values = weight.new_zeros((1, 5, weight.shape[0]), dtype=torch.float32)
    for row, value in (1, _TINY), (2, _HUGE), (4, 0.123456):
        values[:, row].fill_(value)
    values[:, 3] = torch.linspace(-200, 200, weight.shape[0], dtype=torch.float32, device=weight.device).round()
    return values


def is_learned(head_node: Any, logits: Tensor) -> bool:
    """Whether something that wants a gradient enters the logits after the head, whose output came from `head_node`."""
    if head_node is None:
        return logits.requires_grad
    foreign: list[Any] = []
    return logits.grad_fn is not None and _leads_to(head_node, logits.grad_fn, {}, foreign) and bool(foreign)


def _leads_to(head_node: Any, node: Any, seen: dict[Any, bool], foreign: list[Any]) -> bool:
    """Adds to `foreign` the other inputs of each node on the way."""
    if node is not head_node and node not in seen:
        later = node._sequence_nr() > head_node._sequence_nr()
        earlier = [each for each, _ in node.next_functions if each is not None] if later else []
        others = [each for each in earlier if not _leads_to(head_node, each, seen, foreign)]
        seen[node] = len(others) < len(earlier)
        if seen[node]:  # DDP and the compiler pass the logits and an auxiliary loss through one function
            foreign.extend(x for x in others if not isinstance(node, BackwardCFunction) or hasattr(x, "variable"))
    return node is head_node or seen[node]


class _Unrounded(Tensor):
    """Keeps its precision when FSDP casts the output of the head or of the model."""

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        moved = super().to(*args, **kwargs)
        return super().to(moved.device) if moved.element_size() == 2 else moved


def _fit(handle: ModelHandle, given: Tensor, logits: Tensor) -> Transform:
    if logits.shape[:-1] != given.shape[:-1]:
        raise refusal(handle, "has its logits reshaped or cut")
    tiny, huge = logits[0, 1:3].double().cpu()
    vocab_size = int((huge > _BANNED).sum())
    if not 0 < vocab_size <= given.shape[-1] or (logits[..., vocab_size:] > _BANNED).any():
        raise refusal(handle, "has some of its logits masked or moved")
    scale, top = float(tiny[0]) / _TINY, float(huge[0])
    softcap = top if 0 < top < 0.99 * scale * _HUGE else None
    transform = Transform(vocab_size, 1.0 if softcap is not None and abs(scale - 1) < 1e-6 else scale, softcap)
    if not (scale > 0 and transform.explains(given, logits)):
        raise refusal(handle, "is followed by something other than a scale, a softcap and trimmed padding")
    return transform
