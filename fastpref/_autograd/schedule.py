"""The one place that chooses a schedule. docs/kernels.md describes them."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fastpref._autograd.inputs import Inputs, Reference, Schedule
from fastpref._engine.groups import cpu_workspace, plan_groups
from fastpref._engine.two_head_store import as_one_head, least_share, stored_columns
from fastpref._engine.workspace import Workspace

log = logging.getLogger("fastpref.schedule")
"""At the DEBUG level, the name of each schedule as it runs. At INFO, a single pass that had to give up."""


class Units(NamedTuple):
    """What is known of a loss before it is evaluated. A wrong claim costs time, and changes no result."""

    of: Callable[[np.ndarray], np.ndarray]  # from positions to numbers, shared where gradients depend on each other
    idle: np.ndarray | None = None  # [N], true where a token will get no gradient
    certain: bool = True  # False for a caller's hint, which the loss may contradict
    may_split: bool = False  # the loss seems to be a sum over tokens, so units that do not fit are given up


BY_TOKEN = Units(lambda positions: positions)


class Plan(NamedTuple):
    schedule: Schedule
    groups: Sequence[np.ndarray] = ()  # of positions, for the single pass; it only scores those that are in none


def choose(inputs: Inputs, *, entropy_grad: bool, units: Units | None = None) -> Plan:
    """`entropy_grad` says that the entropy is expected to get a gradient, and `units` that the loss is at hand."""
    hidden, weight, bias = inputs.hidden, inputs.weight, inputs.bias
    trains_head = weight.requires_grad or (bias is not None and bias.requires_grad)
    if not (torch.is_grad_enabled() and (trains_head or hidden.requires_grad)):
        return Plan("score")
    if inputs.ref is not None:
        return _for_two_heads(inputs, inputs.ref, units, frozen=not trains_head)
    if inputs.support is not None and not entropy_grad:  # then no gradient passes through the whole vocabulary
        return Plan("score")
    # In three cases backward recomputes the logits. float16 lacks the range for e. A rank's e is not final until the
    # ranks have agreed on a shift. And under a softcap, what is stored does not determine the entropy's gradient.
    capped_entropy = entropy_grad and inputs.settings.softcap is not None
    if hidden.dtype == torch.float16 or inputs.shard is not None or capped_entropy:
        return Plan("score")
    if not (trains_head or entropy_grad):
        return Plan("frozen_head")
    groups = _groups(inputs, units, inputs.settings.workspace, frozen=not trains_head)
    return Plan("cached") if groups is None else Plan("single_pass", groups)


def _for_two_heads(inputs: Inputs, ref: Reference, units: Units | None, *, frozen: bool) -> Plan:
    """Their store has the range of any dtype, is final as it is written, and determines the logits under a softcap."""
    dtype, workspace, jacobians = inputs.hidden.dtype, inputs.settings.workspace, sum(ref.comparison.prepared)
    if dtype == torch.float16:  # it must see the loss scale before it rounds a gradient
        return Plan("cached")
    n, width = (inputs.labels if inputs.positions is None else inputs.positions).shape[0], _width(inputs)
    room, fits = as_one_head(workspace, dtype), stored_columns(n, width, dtype, workspace) >= width
    if frozen and jacobians <= 1 and not fits:
        return Plan("frozen_head")
    # Groups that overflow must still cost less than the Jacobians would, or than scanning everything again.
    least, groups = least_share(ref.comparison.kind, max(jacobians - 1, 0) if frozen else 2), None
    if units is not None and units.may_split and not fits:
        groups = _groups(inputs, units, room, frozen=frozen, least=1)
        units = BY_TOKEN
    if groups := groups or _groups(inputs, units, room, frozen=frozen, least=least):
        return Plan("single_pass", groups)
    return Plan("frozen_head" if frozen and not fits else "cached")


def _width(inputs: Inputs) -> int:
    return inputs.vocab_size if inputs.shard is None else inputs.shard.mean_size


def _groups(
    inputs: Inputs, units: Units | None, workspace: Workspace, *, frozen: bool, least: float = 0
) -> list[np.ndarray] | None:
    if units is None or inputs.positions is None:
        return None
    active, dtype, groups = inputs.positions.numpy(), inputs.hidden.dtype, None
    if units.idle is not None:
        active = active[~units.idle[active]]
    plan = partial(plan_groups, active, units.of(active), _width(inputs), dtype, frozen=frozen, least_share=least)
    if inputs.hidden.is_cpu and units.certain:
        groups = plan(cpu_workspace(len(active), _width(inputs), dtype, workspace))
    return groups or plan(workspace)
