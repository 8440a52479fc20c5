"""A user's model, seen through whatever wraps it, and passes over it that the user did not ask for."""

import inspect
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from fastpref.hf._compat import check_family
from fastpref.hf._model.overrides import Override, Result, class_of, overriding

Forward = Callable[..., Any]
_LARGEST_COUNTER = 2**20  # elements; a larger buffer of integers or bytes holds quantised weights


class ModelHandle(NamedTuple):
    core: Any  # the Transformers model itself
    forward: Forward  # the way in, through every wrapper
    probe: Forward  # for our own passes: past DDP and torch.compile, but through PEFT's and FSDP's hooks
    root: nn.Module | None = None  # PEFT's wrapper around the core, or the core
    headless: bool = False  # a backbone, which gives its last hidden states itself
    float32_head: bool = False  # the head's forward has been replaced, by a linear map in float32

    @classmethod
    def of(cls, model: nn.Module) -> "ModelHandle":
        if isinstance(model, nn.DataParallel):
            raise ValueError("nn.DataParallel copies the model in every call. Use DistributedDataParallel.")
        modules = model.modules() if isinstance(model, nn.Module) else ()
        core = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
        if core is None:
            raise TypeError(f"Expected a Transformers model, or a wrapper around one, got {type(model).__name__}.")
        if core.config.is_encoder_decoder:
            raise ValueError(
                f"{type(core).__name__} is an encoder-decoder, and fastpref.hf takes decoders. Pass its decoder's "
                "hidden states to fastpref.token_logprobs."
            )
        check_family(core)
        inner = model
        while wrapped := inner._modules.get("module") or inner._modules.get("_orig_mod"):
            inner = wrapped
        return cls(core, model, inner, inner)

    @property
    def name(self) -> str:
        return type(self.core).__name__

    @property
    def embeddings(self) -> Any:
        """The table of input embeddings, inside any of PEFT's wrappers."""
        layer = self.core.get_input_embeddings()
        return next((module for module in layer.modules() if isinstance(module, nn.Embedding)), layer)

    @property
    def device(self) -> torch.device:
        """Where token ids go. Accelerate's offloading takes them from the host, and FSDP2's does not."""
        weight = self.embeddings.weight
        if (mesh := getattr(weight, "device_mesh", None)) is not None and mesh.device_type != weight.device.type:
            return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())
        return torch.device("cpu") if weight.is_meta else torch.device(weight.device)

    @property
    def context(self) -> int | None:
        """The most positions that the model's configuration allows, with what RoPE scaling adds to them."""
        config = self.core.config.get_text_config()
        most = limit = getattr(config, "max_position_embeddings", None) or 0
        if limit <= 0 or not _has_context(class_of(config)):
            return None
        for kind, scaling in self._rope_scalings():
            if kind in ("linear", "dynamic", "yarn"):
                original = scaling.get("original_max_position_embeddings") or limit
                most = max(most, int((scaling.get("factor") or 1) * original))
        return most

    def rope_kinds(self, lengths: np.ndarray) -> np.ndarray | None:
        """A number for each length, if the model picks its rotary frequencies from a pass's longest sequence.

        LongRoPE and dynamic scaling do, past a switch. The number is 0 up to there, and a pass may hold only one.
        """
        config, name = self.core.config.get_text_config(), "original_max_position_embeddings"
        for kind, scaling in self._rope_scalings():
            if kind == "longrope":
                return np.sign(lengths - (scaling.get(name) or getattr(config, name, self.context))).clip(0)
            if kind == "dynamic":
                return (lengths - config.max_position_embeddings).clip(0)
        return None

    def _rope_scalings(self) -> list[tuple[Any, Mapping[str, Any]]]:
        config = self.core.config.get_text_config()
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        scalings = [each for each in (rope, *rope.values()) if isinstance(each, Mapping)]  # or one a kind of layer
        return [(each.get("rope_type", each.get("type")), each) for each in scalings]

    @property
    def learns_prompt(self) -> bool:
        """Whether PEFT puts virtual tokens before the input."""
        return bool(getattr(getattr(self.root, "active_peft_config", None), "is_prompt_learning", False))

    @property
    def has_activated_lora(self) -> bool:
        return any(getattr(x, "alora_invocation_tokens", None) for x in vars(self.core).get("peft_config", {}).values())

    @property
    def state(self) -> tuple[object, ...]:
        """What a trainer switches between its passes over one model: the mode, autocast and the adapters."""
        layers = self.core.modules() if "peft_config" in vars(self.core) else ()
        layer = next((module for module in layers if "_disable_adapters" in vars(module)), None)
        names = "disable_adapters", "active_adapters", "merged_adapters", "scaling"
        autocast = torch.is_autocast_enabled(self.device.type) and torch.get_autocast_dtype(self.device.type)
        return self.core.training, autocast, repr([getattr(layer, name, None) for name in names])

    def modules(self) -> Iterator[nn.Module]:
        return (self.core if self.root is None else self.root).modules()

    def evaluate(self, function: Callable[[], Result]) -> Result:
        """`function()`, in which this thread runs the model without gradients and as in evaluation mode."""
        # In evaluation mode bitsandbytes repacks its weights for good, into a form that passes no gradient.
        modes = {module: type(module).__module__.startswith("bitsandbytes") for module in self.modules()}
        changed: list[Override] = [
            (module, "training", mode)
            for module, mode in modes.items()
            if vars(module).get("training", mode) != mode and class_of(module).forward is not nn.Linear.forward
        ]
        for module in modes if changed else ():  # a compiled layer has the mode built in
            if module._compiled_call_impl is not None:
                changed.append((module, "_compiled_call_impl", None))
            if "_orig_mod" in module._modules:
                changed.append((module, "forward", module._orig_mod))
        with without_gradients():
            return overriding(changed, function)

    def trial(self, function: Callable[[], Result]) -> Result:
        """`evaluate`, for a pass that the user did not ask for: it leaves buffers and random states as they were."""
        device, states = self.device, (random.getstate(), np.random.get_state())
        saved = [_Buffers(module) for module in self.modules() if module._buffers]
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                return self.evaluate(function)
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])
            for each in saved:
                each.restore()


@cache
def _has_context(config: Any) -> bool:
    """A configuration keeps any key that it is given, even one that its family never reads."""
    names = (name for cls in config.__mro__ for name in inspect.signature(cls.__init__).parameters)
    return hasattr(config, "max_position_embeddings") or "max_position_embeddings" in (*names, *config.attribute_map)


@contextmanager
def without_gradients() -> Iterator[None]:
    """Autocast keeps no cast of a weight from in here, where the next pass would find it."""
    cached = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        with torch.no_grad():
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


class _Buffers:
    """A module's buffers as they are now, and the numbers beside them, such as the length that they were made for."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.buffers = module, dict(module._buffers)
        self.numbers = {name: x for name, x in vars(module).items() if type(x) in (int, float) or type(x) is Tensor}
        self.copies = [
            (x, x.detach().to("cpu", copy=True))
            for x in self.buffers.values()
            if x is not None and not (x.is_meta or hasattr(x, "device_mesh"))
            if x.numel() <= _LARGEST_COUNTER or (x.is_floating_point() and x.element_size() > 1)
        ]

    def restore(self) -> None:
        self.module._buffers.update(self.buffers)
        vars(self.module).update(self.numbers)
        for buffer, copy in self.copies:
            if not torch.equal(buffer.cpu(), copy):
                buffer.data = copy.to(buffer.device)
