"""The two forms of a forward pass: a whole tree in one row, or some of its rows side by side.

A user's hooks would take a packed row for one long sequence. Most only watch, so each pass looks if one acts.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Collection
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastpref._engine.rows import upload
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import forward_name
from fastpref.hf._model.overrides import Override, attention_overrides, class_of, eagerly
from fastpref.hf._tree.attention import Reach
from fastpref.hf._tree.carry import Carry
from fastpref.hf._tree.forks import Forks
from fastpref.hf._tree.interface import IndexAsPosition, Interface
from fastpref.hf._tree.mixers import WholeRows
from fastpref.hf._tree.tree import PrefixTree, padded_places

_LIBRARIES = ("transformers.", "peft.", "accelerate.", "deepspeed.", "torch.")  # whose hooks treat all tokens alike
_ALPHA = "neftune_noise_alpha"


class Findings(NamedTuple):
    """How a model runs a tree, as a trial found. Modules go by their names, which keep no model alive."""

    obstacle: str | None  # why it cannot, and runs in buckets
    refusal: str | None = None  # why it cannot run in buckets either
    configured: Collection[str] = ()  # one module for each of the model's configurations
    forked: Collection[str] = ()  # they mix tokens outside attention, with a state that is forked down the tree
    mixers: Collection[str] = ()  # they mix tokens in some other way, and get whole rows
    counters: Collection[str] = ()  # they count their row's tokens
    watched: Collection[str] = ()  # they have hooks of the user's, which did not act
    takes_counts: bool = False  # the states stay the same when the mask holds counts
    carried_bytes: int | None = None  # for each token of a carried prefix, with its gradients; None if it cannot carry
    state_bytes: int = 0  # and for each stretch, what its mixers hold
    reaches: dict[object, Reach | None] = {}  # see `Interface`  # noqa: RUF012


class Layout(NamedTuple):
    inputs: dict[str, Any]
    overrides: list[Override]
    interface: Interface | None = None
    carry: Carry | None = None


def in_rows(handle: ModelHandle, tree: PrefixTree, rows: np.ndarray, *, width: int = 1) -> Layout:
    """A bucket. `width` is that of the padded batch that it stands for."""
    places, real = padded_places(tree, rows)
    real = real if real.any() else ~real  # an empty bucket's pass must still be one that the model can run
    ids, mask = upload(np.stack([tree.tokens[tree.nodes[places]], real]), handle.device)
    return Layout(
        {"input_ids": ids, "attention_mask": mask, "use_cache": False},
        _on_embeddings(handle.core.get_input_embeddings(), width, None),
    )


def on_tree(
    handle: ModelHandle,
    tree: PrefixTree,
    found: Findings,
    *,
    width: int = 1,
    counted: bool = False,
    carry: Carry | None = None,
) -> Layout:
    """With `counted`, the mask holds how many rows share each token. A router's auxiliary loss takes it as weights."""
    # Without a mask, Transformers would take restarting positions for unrelated sequences.
    mask = np.bincount(tree.nodes) if counted else np.ones_like(tree.tokens)
    nodes, stored = upload(np.stack([tree.tokens, tree.positions, mask]), handle.device), carry.stored if carry else 0
    ids, positions, weights = nodes[:, None, stored:]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": weights, "use_cache": False}
    if "cache_position" in parameters_of(class_of(handle.core)):  # Transformers 4 counts with it
        inputs["cache_position"] = positions[0]
    module, rows, interface = handle.core.get_submodule, WholeRows(tree), Interface(handle, tree, found.reaches, carry)
    overrides = attention_overrides([module(name).config for name in found.configured], interface)
    overrides += [(module(name), "__call__", partial(rows, module(name))) for name in found.mixers]
    if found.forked:
        forks = Forks(tree, carry)
        overrides += [around_forward(module(name), forks) for name in found.forked]
    overrides += [(module(name), "__call__", IndexAsPosition(positions[0]).around) for name in found.counters]
    for name in found.watched:
        overrides += watching(module(name), partial(interface.obstacles.append, f"a hook on {name} acts on it"))
    overrides += carry.overrides() if carry else []
    table = handle.core.get_input_embeddings()
    overrides += _on_embeddings(table, width, lambda call: rows(table, call, nodes[:1])[:, stored:])
    return Layout(inputs, overrides, interface, carry)


def around_forward(module: nn.Module, replacement: Callable[..., Any]) -> Override:
    """`replacement(module, forward, *args, **kwargs)` runs inside the module's hooks, where its weights are whole."""
    name = forward_name(module)
    return module, name, partial(eagerly, replacement, module, getattr(module, name))


@cache
def parameters_of(cls: type[nn.Module]) -> frozenset[str]:
    return frozenset(inspect.signature(cls.forward).parameters)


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


def _on_embeddings(module: nn.Module, width: int, in_rows: Callable[..., Tensor] | None) -> list[Override]:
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
