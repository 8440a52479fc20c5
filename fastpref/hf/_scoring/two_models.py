"""A policy beside its references. Each reference runs first, and leaves its head and states for the policy's."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fastpref._api.divergence import divergence_loss_of, divergence_of
from fastpref._api.inputs import beside, check_divergence
from fastpref._api.scores import checked_loss, only
from fastpref._autograd.inputs import Inputs
from fastpref._common.types import DivergenceKind, TokenDivergence
from fastpref._engine.rows import upload
from fastpref.hf._model.handle import ModelHandle, without_gradients
from fastpref.hf._model.overrides import Override, overriding
from fastpref.hf._model.ranks import gathers_weights, has_other_ranks
from fastpref.hf._scoring.heads import Call, units_by_slot, units_by_target
from fastpref.hf._scoring.run import Targets, run


class ModelDivergence(NamedTuple):
    """The fields of `TokenDivergence`, and the policy's auxiliary loss."""

    divergence: Tensor
    logprobs: Tensor
    ref_logprobs: Tensor
    entropy: Tensor
    aux_loss: Tensor | None
    """As in `ModelStats`."""


class ModelDivergenceLossOutput(NamedTuple):
    """The loss, and the fields of `ModelDivergence`. `aux_loss` is not part of `loss`."""

    loss: Tensor
    divergence: Tensor
    logprobs: Tensor
    ref_logprobs: Tensor
    entropy: Tensor
    aux_loss: Tensor | None


class Teacher(NamedTuple):
    head: Inputs  # only its weight, bias and settings count
    states: Tensor  # `[*shape, H]`, laid out like the result
    rows: np.ndarray | None = None  # the rows that it teaches, if not all

    def of_rows(self, rows: Sequence[int], size: int) -> "Teacher":
        """If it ran on only these `rows` of a batch of `size`."""
        index, states = np.array(rows, np.int64), self.states.new_zeros((size, *self.states.shape[1:]))
        return Teacher(self.head, states.index_copy_(0, upload(index, states.device), self.states[: len(index)]), index)


def teacher_of(call: Call, *, without_adapters: bool = False) -> Teacher:
    kept: list[Inputs] = []
    is_lent = dist.is_available() and dist.is_initialized()
    is_lent = is_lent and (not has_other_ranks() or gathers_weights(call.handle.forward))  # type: ignore[arg-type]

    def keep(inputs: Inputs, targets: Targets) -> list[Tensor]:
        weight, bias = inputs.weight.detach(), None if inputs.bias is None else inputs.bias.detach()
        if is_lent:  # a sharded model frees what it gathered
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        kept[:] = [inputs._replace(hidden=inputs.hidden.new_empty(0), weight=weight, bias=bias)]
        return [inputs.hidden]

    overrides = _adapters_off(call.handle) if without_adapters else []
    with without_gradients():
        (states,), _ = overriding(overrides, partial(run, call.handle, call.request, keep, call.options))
    return Teacher(kept[0], states)


def _adapters_off(handle: ModelHandle) -> list[Override]:
    """What PEFT's `disable_adapter` does, for this thread alone and without touching `requires_grad`."""
    layers = [module for module in handle.modules() if hasattr(module, "_disable_adapters")]
    if not layers or handle.learns_prompt:
        raise ValueError(
            f"ref_model=None means the model without its adapters, and {handle.name} has none in its layers. Pass a "
            "frozen copy of the model."
        )
    if any(getattr(config, "bias", "none") != "none" for config in vars(handle.core).get("peft_config", {}).values()):
        raise ValueError(
            "This adapter trains the model's own biases, so without it the model is not the one it started from. Pass "
            "a frozen copy as ref_model."
        )
    return [(layer, "_disable_adapters", True) for layer in layers]


def compare(
    call: Call,
    teachers: Sequence[Teacher],
    kind: DivergenceKind,
    beta: float,
    loss_fn: Callable[[TokenDivergence], Tensor] | None = None,
    units: Tensor | None = None,
) -> tuple[Tensor | None, ModelDivergence]:
    """Any loss, and the values. Several teachers need different rows, and a `loss_fn` that sums over rows."""
    check_divergence(kind, beta)
    evaluate = None if loss_fn is None else checked_loss(loss_fn, TokenDivergence)
    request = call.request._replace(share=call.request.share and len(teachers) == 1)  # a target has one teacher
    by_slot = units_by_slot(units, request)

    def against(teacher: Teacher, inputs: Inputs, targets: Targets) -> Sequence[Tensor]:
        other = teacher.head._replace(hidden=targets.take(teacher.states, inputs.hidden.device))
        inputs = beside(inputs, other, kind, beta)
        if teacher.rows is not None:
            inputs = only(inputs, np.isin(request.slots[targets.firsts] // request.shape[1], teacher.rows))
        if evaluate is None or not targets.is_whole:  # then no pass has all of the loss's arguments
            return divergence_of(inputs)
        own = units_by_target(by_slot, targets)
        return divergence_loss_of(inputs, lambda t: evaluate(*targets.spread(*t)), own, try_tokens=units is None)

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        found = [against(teacher, inputs, targets) for teacher in teachers]
        return [reduce(torch.add, each) for each in zip(*found, strict=True)]

    (*loss, divergence, logprobs, ref_logprobs, entropy), aux_loss = run(call.handle, request, head, call.options)
    values = ModelDivergence(divergence, logprobs, ref_logprobs, entropy, aux_loss)
    return loss[0] if loss else evaluate and evaluate(*values[:4]), values
