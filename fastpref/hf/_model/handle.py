"""A user's model, seen through whatever wraps it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from fastpref.hf._compat import PreTrainedConfig, check_family
from fastpref.hf._model.dispatch import overriding, runs_forward_of
from fastpref.hf._model.overrides import Attention, Function, Overrides, Result

Forward = Callable[..., Any]


class ModelHandle(NamedTuple):
    core: Any  # the Transformers model itself
    forward: Forward  # the way in, through every wrapper
    probe: Forward  # for trial runs: past DDP and torch.compile, but through PEFT's and FSDP's hooks
    root: nn.Module | None = None  # PEFT's wrapper around the core, or the core
    plain_probe: Forward | None = None  # what `probe` was before `with_overrides`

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
        """Where token ids go. An offloaded model takes them from the host."""
        device: torch.device = self.embeddings.weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def context(self) -> int | None:
        """The most positions that the model's configuration allows, with what RoPE scaling adds to them."""
        config = self.core.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None)
        if limit is None or limit <= 0:
            return None
        rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        scalings = [each for each in (rope, *rope.values()) if isinstance(each, Mapping)]  # or one a kind of layer
        return max(limit, *(_scaled_context(scaling, limit) for scaling in scalings))

    @property
    def learns_prompt(self) -> bool:
        """Whether PEFT puts virtual tokens before the input."""
        return bool(getattr(getattr(self.root, "active_peft_config", None), "is_prompt_learning", False))

    def modules(self) -> Iterator[nn.Module]:
        return (self.core if self.root is None else self.root).modules()

    def configs(self) -> list[Any]:
        found = (vars(module).get("config") for module in self.core.modules())
        return list({id(config): config for config in found if isinstance(config, PreTrainedConfig)}.values())

    def with_overrides(
        self,
        *,
        calls: Mapping[nn.Module, Function] | None = None,
        attributes: Mapping[tuple[nn.Module, str], Any] | None = None,
        attention: tuple[Function, Function] | None = None,
    ) -> "ModelHandle":
        """A handle whose passes differ from the model's own. `calls` and `attention` also hold in a recomputation.

        Args:
            calls: For a submodule, `replacement(call, *args, **kwargs)`, where `call` runs it with its hooks.
            attributes: For a submodule and the name of a plain attribute, the value that the forward pass reads.
            attention: Functions as for Transformers' `AttentionInterface` and `AttentionMaskInterface`.
        """
        named = None if attention is None else Attention(*attention, frozenset(map(id, self.configs())))
        overrides = Overrides(calls=calls or {}, attributes=attributes or {}, attention=named)

        def run(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            return overriding(overrides, partial(forward, *args, **kwargs))

        plain = self.probe if self.plain_probe is None else self.plain_probe
        return self._replace(forward=partial(run, self.forward), probe=partial(run, self.probe), plain_probe=plain)

    def evaluate(self, function: Callable[[], Result]) -> Result:
        """`function()`, in which this thread runs the model without gradients and as in evaluation mode."""
        # In evaluation mode bitsandbytes repacks its weights for good, into a form that passes no gradient.
        modes = {module: type(module).__module__.startswith("bitsandbytes") for module in self.modules()}
        changed: dict[tuple[nn.Module, str], Any] = {
            (module, "training"): mode
            for module, mode in modes.items()
            if vars(module).get("training", mode) != mode and not runs_forward_of(module, nn.Linear)
        }
        for module in modes if changed else ():  # a compiled layer has the mode built in
            if module._compiled_call_impl is not None:
                changed[module, "_compiled_call_impl"] = None
            if "_orig_mod" in module._modules:
                changed[module, "forward"] = module._orig_mod
        return overriding(Overrides(attributes=changed), torch.no_grad()(function))

    def trial(self, function: Callable[[], Result]) -> Result:
        """`evaluate`, for a pass that the user did not ask for: it leaves the random number generators as they were."""
        device = self.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            return self.evaluate(function)


def _scaled_context(scaling: Mapping[str, Any], limit: int) -> int:
    if scaling.get("rope_type", scaling.get("type")) not in ("linear", "dynamic", "yarn"):
        return limit
    return int((scaling.get("factor") or 1) * (scaling.get("original_max_position_embeddings") or limit))
