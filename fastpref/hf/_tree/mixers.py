"""Give whole rows to a module that mixes tokens outside attention, and whose state cannot be forked.

The packed states are gathered into right-padded rows before it, and each node takes its first copy after it.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint

from fastpref._engine.rows import upload
from fastpref.hf._model.overrides import class_of
from fastpref.hf._model.ranks import gathers_weights
from fastpref.hf._tree.interface import Mask
from fastpref.hf._tree.tree import PrefixTree, by_length, padded_places

SAVED_ROWS = 3  # rows with more than this many times the tree's tokens are not saved, but run again in backward


class _PaddedRows(NamedTuple):
    nodes: Tensor  # [rows, longest]
    firsts: Tensor  # the flat indices of the nodes that these rows add


class _Gathers(NamedTuple):
    buckets: list[_PaddedRows]
    order: Tensor  # for each node, its index among the buckets' `firsts`
    recomputed: bool


class WholeRows:
    """One batch's rows. The mixers of a pass share their layout."""

    def __init__(self, tree: PrefixTree) -> None:
        self._tree = tree
        self._layouts: dict[tuple[torch.device, bool], _Gathers] = {}

    def __call__(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """What `call` would return for the tree's tokens, had it seen each in its own row."""
        key = leading_tensor(args, kwargs).device, gathers_weights(module)
        if key not in self._layouts:
            self._layouts[key] = _lay_out(self._tree, *key)
        buckets, order, recomputed = self._layouts[key]

        def run(bucket: _PaddedRows) -> Any:
            positional, named = mapped_arguments(module, partial(_in_rows, bucket.nodes, len(order)), args, kwargs)
            if named.get("cache_position") is not None:
                named["cache_position"] = torch.arange(bucket.nodes.shape[1], device=key[0])
            output = call(*positional, **named)
            return tree_map(partial(_firsts, bucket), output)

        def joined(*parts: Tensor | None) -> Tensor | None:
            states = [part for part in parts if part is not None]
            return torch.cat(states).index_select(0, order.to(states[0].device))[None] if states else None

        recomputed &= torch.is_grad_enabled()
        return tree_map(joined, *(checkpoint(run, x, use_reentrant=False) if recomputed else run(x) for x in buckets))


def leading_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A module's hidden states, or None."""
    return next((x for x in (kwargs.get("hidden_states"), *args, *kwargs.values()) if isinstance(x, Tensor)), None)


def mapped_arguments(module: nn.Module, function: Callable[[Tensor], Tensor], args: Any, kwargs: Any) -> Any:
    """A mixer's arguments, with `function` of each tensor. It gets no mask: padding comes after every real token."""

    def leaf(name: str, value: Any) -> Any:
        if isinstance(value, Mask) or (isinstance(value, Tensor) and "mask" in name):
            return None
        return function(value) if isinstance(value, Tensor) else value

    names = _parameters(class_of(module)) + [""] * len(args)
    positional = [tree_map(partial(leaf, name), x) for name, x in zip(names, args, strict=False)]
    return positional, {name: tree_map(partial(leaf, name), x) for name, x in kwargs.items()}


@cache
def _parameters(cls: type[nn.Module]) -> list[str]:
    return [*inspect.signature(cls.forward).parameters][1:]


def _in_rows(nodes: Tensor, size: int, value: Tensor) -> Tensor:
    if value.shape[:2] != (1, size):
        return value
    return value.squeeze(0).index_select(0, nodes.flatten().to(value.device)).unflatten(0, nodes.shape)


def _firsts(bucket: _PaddedRows, value: Any) -> Tensor | None:
    """Of one of a mixer's results, the nodes that the bucket adds. What is not given by token is for a cache."""
    if not isinstance(value, Tensor) or value.shape[:2] != bucket.nodes.shape:
        return None
    return value.flatten(0, 1).index_select(0, bucket.firsts.to(value.device))


def _lay_out(tree: PrefixTree, device: torch.device, in_step: bool) -> _Gathers:
    groups = by_length(tree.adding, tree.lengths, in_step=in_step)
    recomputed = not in_step and int(tree.lengths[tree.adding].sum()) > SAVED_ROWS * tree.num_tokens
    if recomputed:  # a call then holds at most twice the tree's tokens
        steps = [2 * tree.num_tokens // tree.lengths[rows[0]] for rows in groups]
        groups = [rows[i : i + n] for rows, n in zip(groups, steps, strict=True) for i in range(0, len(rows), n)]
    buckets, added = [], []
    for rows in groups:
        places, real = padded_places(tree, rows)
        firsts = np.flatnonzero(real & (np.arange(real.shape[1]) >= tree.shared[rows, None]))
        buckets.append(_PaddedRows(upload(tree.nodes[places], device), upload(firsts, device)))
        added.append(tree.nodes[places].ravel()[firsts])
    return _Gathers(buckets, upload(np.concatenate(added).argsort(kind="stable"), device), recomputed)
