"""What takes the head's place: log-probs, a divergence from other models, any loss of them, or a backbone's states."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._api.divergence import divergence_loss_of, divergence_of
from fastpref._api.inputs import beside, check_divergence
from fastpref._api.scores import check_units, checked_loss, loss_of, only, scores_of
from fastpref._autograd.inputs import Inputs
from fastpref._common.types import DivergenceKind, TokenDivergence
from fastpref._engine.rows import upload
from fastpref.hf._model.handle import ModelHandle, without_gradients
from fastpref.hf._model.overrides import Override, overriding
from fastpref.hf._model.ranks import is_sharded
from fastpref.hf._scoring.batch import PackedBatch
from fastpref.hf._scoring.request import Pack, Request, of_labels, of_last_tokens, of_states
from fastpref.hf._scoring.run import HeadOutputs, Targets, run


def score(request: Request, *, stats: bool, entropy_grad: bool = False) -> HeadOutputs:
    """The log-probs alone, or the fields of `TokenStats`."""

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        ids = None if request.ids is None else targets.take(request.ids, inputs.hidden.device)
        values, gathered = scores_of(inputs, ids=ids, stats=stats, entropy_grad=entropy_grad)
        return values if gathered is None else [gathered, *values]

    found = run(request, head)
    return found if request.ids is None else found._replace(values=found.values[1:], gathered=found.values[0])


def score_padded(
    handle: ModelHandle,
    inputs: Mapping[str, Any],
    labels: Tensor,
    *,
    stats: bool,
    entropy_grad: bool = False,
    **how: Any,
) -> HeadOutputs:
    """`model_stats` for trainer adapters, under a stock trainer's rules. `how` has the options of `of_labels`."""
    return score(of_labels(handle, inputs, labels, stock=True, **how), stats=stats, entropy_grad=entropy_grad)


def loss(request: Request, loss_fn: Any, units: Tensor | None, *, entropy: bool) -> HeadOutputs:
    """The loss and its arguments. They take one scan, unless the call has several passes: then none has them all."""
    evaluate, by_slot = checked_loss(loss_fn), _units_by_slot(units, request)

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        if not targets.is_whole:
            return scores_of(inputs, stats=entropy, entropy_grad=entropy)[0][:2]
        own = _units_by_target(by_slot, targets)
        found = loss_of(inputs, lambda *values: evaluate(*targets.spread(*values)), units=own, entropy=entropy)
        return [each for each in found if each is not None]

    return _with_loss(run(request, head), evaluate)


def backbone_states(
    handle: ModelHandle,
    batch: Tensor | PackedBatch,
    attention_mask: Tensor | None = None,
    *,
    last: bool = True,
    pack: Pack = True,
    share: bool = True,
    stock: bool = False,
) -> Tensor:
    """`[rows, H]`: the state at each row's last token. Without `last`, `[B, T, H]`, and 0 on padding."""
    handle = handle._replace(headless=True)
    if isinstance(batch, PackedBatch):
        request = of_last_tokens(handle, batch, {}, pack)
    else:
        inputs = {"input_ids": batch, "attention_mask": attention_mask}
        request = of_states(handle, inputs, last=last, pack=pack, stock=stock)
    return run(request._replace(share=share)).values[0]


class Teacher(NamedTuple):
    """A reference runs first, and leaves this for the policy's head."""

    head: Inputs  # only its weight, bias and settings count
    states: Tensor  # `[*shape, H]`, laid out like the result
    rows: np.ndarray | None = None  # the rows that it teaches, if not all

    def of_rows(self, rows: Sequence[int], size: int) -> "Teacher":
        """If it ran on only these `rows` of a batch of `size`."""
        index, states = np.array(rows, np.int64), self.states.new_zeros((size, *self.states.shape[1:]))
        return Teacher(self.head, states.index_copy_(0, upload(index, states.device), self.states[: len(index)]), index)


def teacher_of(request: Request, *, without_adapters: bool = False) -> Teacher:
    kept: list[Inputs] = []
    is_lent = is_sharded(request.handle.forward)

    def keep(inputs: Inputs, targets: Targets) -> list[Tensor]:
        weight, bias = inputs.weight.detach(), None if inputs.bias is None else inputs.bias.detach()
        if is_lent:  # a sharded model frees what it gathered
            weight, bias = weight.clone(), None if bias is None else bias.clone()
        kept[:] = [inputs._replace(hidden=inputs.hidden.new_empty(0), weight=weight, bias=bias)]
        return [inputs.hidden]

    overrides = _adapters_off(request.handle) if without_adapters else []
    with without_gradients():
        (states,) = overriding(overrides, partial(run, request, keep)).values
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
    request: Request,
    teachers: Sequence[Teacher],
    kind: DivergenceKind,
    beta: float,
    loss_fn: Callable[[TokenDivergence], Tensor] | None = None,
    units: Tensor | None = None,
) -> HeadOutputs:
    """Any loss, and the fields of `TokenDivergence`. Several teachers need rows apart, and a loss that sums rows."""
    check_divergence(kind, beta)
    evaluate = None if loss_fn is None else checked_loss(loss_fn, TokenDivergence)
    request = request._replace(share=request.share and len(teachers) == 1)  # a target has one teacher
    by_slot = _units_by_slot(units, request)

    def against(teacher: Teacher, inputs: Inputs, targets: Targets) -> Sequence[Tensor]:
        other = teacher.head._replace(hidden=targets.take(teacher.states, inputs.hidden.device))
        inputs = beside(inputs, other, kind, beta)
        if teacher.rows is not None:
            inputs = only(inputs, np.isin(request.slots[targets.firsts] // request.shape[1], teacher.rows))
        if evaluate is None or not targets.is_whole:  # then no pass has all of the loss's arguments
            return divergence_of(inputs)
        own = _units_by_target(by_slot, targets)
        return divergence_loss_of(inputs, lambda t: evaluate(*targets.spread(*t)), own, try_tokens=units is None)

    def head(inputs: Inputs, targets: Targets) -> list[Tensor]:
        found = [against(teacher, inputs, targets) for teacher in teachers]
        return [reduce(torch.add, each) for each in zip(*found, strict=True)]

    return _with_loss(run(request, head), evaluate)


def _with_loss(found: HeadOutputs, evaluate: Callable[..., Tensor] | None) -> HeadOutputs:
    return (
        found._replace(values=[evaluate(*found.values), *found.values]) if evaluate and found.values[0].ndim else found
    )


def _units_by_slot(units: Tensor | None, request: Request) -> np.ndarray:
    rows, width = request.shape
    if units is None:
        return np.arange(rows).repeat(width)
    if isinstance(units, Tensor) and units.shape[-1:] == (width + 1,):  # aligned with the input
        units = units[..., 1:]
    check_units(units, torch.Size(request.shape))
    return units.cpu().long().expand(rows, width).flatten().numpy()


def _units_by_target(by_slot: np.ndarray, targets: Targets) -> Tensor:
    """A target that several units share joins them into one."""
    names, units = np.unique(by_slot[targets.slots], return_inverse=True)
    joined, by_target = np.arange(len(names)), np.full(len(targets.firsts), len(names))
    while True:  # each takes the lowest number that it meets, until none changes
        np.minimum.at(by_target, targets.owners, joined[units])
        if np.array_equal(by_target[targets.owners], joined[units]):
            return torch.from_numpy(by_target)
        np.minimum.at(joined, units, by_target[targets.owners])
        joined = joined[joined]
