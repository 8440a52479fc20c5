"""A user's model, seen through whatever wraps it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

Forward = Callable[..., Any]


class ModelHandle(NamedTuple):
    core: Any  # the Transformers model itself
    forward: Forward  # the way in, through every wrapper
    probe: Forward  # for trial runs: past DDP and torch.compile, but through PEFT's and FSDP's hooks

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
        inner = model
        while wrapped := inner._modules.get("module") or inner._modules.get("_orig_mod"):
            inner = wrapped
        return cls(core, model, inner)

    @property
    def name(self) -> str:
        return type(self.core).__name__

    @property
    def device(self) -> torch.device:
        """Where token ids go. An offloaded model takes them from the host."""
        device: torch.device = self.core.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def context(self) -> int | None:
        """The most positions that the model's configuration allows."""
        limit = getattr(self.core.config.get_text_config(), "max_position_embeddings", None)
        return limit if limit is not None and limit > 0 else None

    @property
    def learns_prompt(self) -> bool:
        """Whether PEFT puts virtual tokens before the input."""
        return bool(getattr(getattr(self.probe, "active_peft_config", None), "is_prompt_learning", False))

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """No gradient and no dropout. Afterwards each module is in the mode that it had."""
        root = self.probe if isinstance(self.probe, nn.Module) else self.core
        training = [module for module in root.modules() if module.training]
        try:
            for module in training:
                module.training = False
            with torch.no_grad():
                yield
        finally:
            for module in training:
                module.training = True
