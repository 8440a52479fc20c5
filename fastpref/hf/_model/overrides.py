"""What one forward pass does differently from the model's own, and which thread sees it.

The overrides live in a context variable, never on the model. So other threads and deep copies see the plain model, and
an exception has nothing to undo. Gradient checkpointing runs layers again in backward, perhaps on another thread: there
the overrides are found on the autograd node that is being executed.
"""

import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

Function = Callable[..., Any]
Result = TypeVar("Result")
_NODE_KEY = "fastpref overrides"


class Attention(NamedTuple):
    """The two functions of a Transformers attention implementation, and the configurations that are to name it."""

    attend: Function
    mask: Function
    config_ids: frozenset[int]


@dataclass(frozen=True)
class Overrides:
    """`calls` and `forwards` map a module to `replacement(original, *args, **kwargs)`."""

    calls: Mapping[nn.Module, Function] = field(default_factory=dict)  # around the module's hooks
    forwards: Mapping[nn.Module, Function] = field(default_factory=dict)  # inside them, and never recomputed
    attributes: Mapping[tuple[nn.Module, str], Any] = field(default_factory=dict)  # in forward only
    attention: Attention | None = None

    def __or__(self, other: "Overrides") -> "Overrides":
        return Overrides(
            {**self.calls, **other.calls},
            {**self.forwards, **other.forwards},
            {**self.attributes, **other.attributes},
            other.attention or self.attention,
        )


class _Summary(threading.local):
    """The overrides in constants, for `torch.compile`, which cannot read a context variable but can guard on these."""

    def __init__(self) -> None:
        self.describe(Overrides())

    def describe(self, overrides: Overrides) -> None:
        self.kinds = tuple(sorted({kind_of(module) for module in (*overrides.calls, *overrides.forwards)}))
        self.attention = bool(overrides.attention)


def kind_of(module: nn.Module) -> tuple[str, int]:
    """Tells a head from other linear layers without its identity, on which each compiled layer would have to guard."""
    return type(module).__name__, module.out_features if isinstance(module, nn.Linear) else 0


summary = _Summary()
_NONE = Overrides()
_CURRENT: ContextVar[Overrides] = ContextVar("fastpref overrides", default=_NONE)


def current() -> Overrides:
    overrides = _CURRENT.get()
    node: Any = torch._C._current_autograd_node() if overrides is _NONE else None
    return overrides if node is None else node.metadata.get(_NODE_KEY, _NONE)


def run_with(overrides: Overrides, function: Callable[[], Result]) -> Result:
    """`function()`, with `overrides` on top of the present ones. It must return the tensors that backward starts at."""
    inner, first_node = _CURRENT.get() | overrides, torch.autograd._get_sequence_nr()
    result = run_with_only(inner, function)
    if overrides.calls or overrides.attention:
        # The head's replacement holds the pass's outputs, so on a node it would be a cycle that is never collected.
        _mark_nodes(result, first_node, Overrides(calls=inner.calls, attention=inner.attention))
    return result


def run_with_only(overrides: Overrides, function: Callable[[], Result]) -> Result:
    context = copy_context()  # which Python leaves by itself, wherever an interrupt strikes
    context.run(_CURRENT.set, overrides)
    try:
        summary.describe(overrides)
        return context.run(function)
    finally:
        summary.describe(_CURRENT.get())


def _mark_nodes(result: object, first_node: int, overrides: Overrides) -> None:
    waiting: list[Any] = [leaf.grad_fn for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
    while waiting:
        node = waiting.pop()
        if node is None or node._sequence_nr() < first_node or _NODE_KEY in node.metadata:
            continue
        if earlier := node.next_functions:  # a parameter's node has none, and outlives the pass
            node.metadata[_NODE_KEY] = overrides
            waiting.extend(each for each, _ in earlier)
