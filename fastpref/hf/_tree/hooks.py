"""A user's hooks would take a packed row for one long sequence. Most only watch, so each pass looks if one acts."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastpref.hf._model.overrides import Override, eagerly

_LIBRARIES = ("transformers.", "peft.", "accelerate.", "deepspeed.", "torch.")  # whose hooks treat all tokens alike
_ALPHA = "neftune_noise_alpha"


def has_user_s_hook(module: nn.Module) -> bool:
    return any(map(_is_user_s, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def watching(module: nn.Module, acted: Callable[[], object]) -> list[Override]:
    """`acted` is called whenever a user's hook on the module replaces a tensor, or writes to one."""

    def watched(hook: Callable[..., Any], *given: Any) -> Any:
        before = _tensors(given)
        stamps, result = [x.clone() if x.is_inference() else x._version for x in before], hook(*given)
        after = [*_tensors(given), *_tensors(result)]
        if not {*map(id, after)} <= {*map(id, before)} or any(map(_was_written, before, stamps)):
            acted()
        return result

    def wrapped(hooks: dict[int, Any]) -> dict[int, Any]:
        return OrderedDict((key, partial(eagerly, watched, x) if _is_user_s(x) else x) for key, x in hooks.items())

    return [(module, name, wrapped(getattr(module, name))) for name in ("_forward_pre_hooks", "_forward_hooks")]


def on_embeddings(module: nn.Module, width: int, in_rows: Callable[..., Tensor] | None) -> list[Override]:
    """Trainers add and remove hooks here, so no trial decides: if one acts, `in_rows(call)` gives it whole rows.

    NEFTune's noise shrinks with a row's length. It is added here instead, at its size in a batch padded to `width`.
    """
    alpha, acted = module._forward_hooks and vars(module).get(_ALPHA), list[bool]()
    watched = watching(module, partial(acted.append, True)) if in_rows and has_user_s_hook(module) else []

    def embed(call: Callable[..., Tensor], ids: Tensor) -> Tensor:
        output = call(ids)
        if acted and in_rows is not None:
            output = in_rows(call)
        if alpha and module.training:
            size = alpha / (width * output.shape[-1]) ** 0.5
            return output + torch.empty_like(output).uniform_(-size, size)
        return output

    silenced = [(module, _ALPHA, 0.0)] if alpha else []
    # TRL adds a hook here at every step. Outside the compiled graphs, that compiles nothing again.
    return [(module, "__call__", embed), *watched, *silenced] if module._forward_hooks or watched else []


def _is_user_s(hook: Any) -> bool:
    return not str(getattr(getattr(hook, "func", hook), "__module__", "")).startswith(_LIBRARIES)


def _tensors(values: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _was_written(tensor: Tensor, stamp: Tensor | int) -> bool:
    """Comparing values waits for the device, so that is left to inference mode, whose tensors have no version."""
    return not torch.equal(tensor, stamp) if isinstance(stamp, Tensor) else tensor._version != stamp
