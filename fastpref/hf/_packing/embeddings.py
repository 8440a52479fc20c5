"""Hooks on the input embeddings, which would otherwise take a packed row for one long sequence."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from fastpref.hf._model.dispatch import overriding
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.overrides import Overrides
from fastpref.hf._packing.mixers import WholeRows

Finish = Callable[[Tensor], Tensor]
"""Takes the place of NEFTune's hook: from the embeddings' output to what the model goes on with."""

_ALPHA = "neftune_noise_alpha"


def stock_noise(handle: ModelHandle, width: int) -> Finish | None:
    """NEFTune's noise, which shrinks with a row's length, at the size that it has in a batch padded to `width`."""
    module = handle.core.get_input_embeddings()
    if not ((alpha := vars(module).get(_ALPHA)) and module._forward_hooks):
        return None

    def add_noise(output: Tensor) -> Tensor:
        size = alpha / (width * output.shape[-1]) ** 0.5
        return output + torch.empty_like(output).uniform_(-size, size) if module.training else output

    return add_noise


def with_embeddings(handle: ModelHandle, finish: Finish | None, rows: WholeRows | None = None) -> ModelHandle:
    """`rows` are those of a packed pass."""
    module = handle.core.get_input_embeddings()
    rows = rows if module._forward_hooks or module._forward_pre_hooks else None
    if finish is None and rows is None:
        return handle
    silenced = {(module, _ALPHA): 0.0} if _ALPHA in vars(module) else {}
    return handle.with_overrides(calls={module: partial(_embed, module, finish, rows)}, attributes=silenced)


def _embed(
    module: nn.Module, finish: Finish | None, rows: WholeRows | None, call: Callable[..., Tensor], ids: Tensor
) -> Tensor:
    output = call(ids) if rows is None else _through_hooks(module, rows, call, ids)
    return output if finish is None else finish(output)


def _through_hooks(module: nn.Module, rows: WholeRows, call: Callable[..., Tensor], ids: Tensor) -> Tensor:
    """Trainers add and remove hooks here, and most only watch. So each pass looks, and if one acts it gets rows."""
    plain: list[Tensor] = []

    def record(forward: Callable[..., Tensor], given: Tensor) -> Tensor:
        output = forward(given)
        if torch.equal(given, ids.to(given.device)):
            plain.append(output.detach().clone())
        return output

    output = overriding(Overrides(forwards={module: record}), lambda: call(ids))
    return output if plain and torch.equal(plain[0].to(output), output) else rows(module, call, ids)
