"""The two forms of a forward pass: a whole tree in one row, or some of its rows side by side."""

import inspect
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from fastpref._engine.rows import upload
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.embeddings import Finish, with_embeddings
from fastpref.hf._packing.interface import IndexAsPosition, Interface
from fastpref.hf._packing.mixers import WholeRows
from fastpref.hf._packing.tree import PrefixTree

Inputs = dict[str, Any]


def row_inputs(tree: PrefixTree, places: np.ndarray, real: np.ndarray, device: torch.device) -> Inputs:
    real = real if real.any() else ~real  # an empty bucket's pass must still be one that the model can run
    ids, mask = upload(np.stack([tree.tokens[tree.nodes[places]], real]), device)
    return {"input_ids": ids, "attention_mask": mask, "use_cache": False}


def tree_inputs(handle: ModelHandle, tree: PrefixTree, *, counted: bool = False) -> Inputs:
    """With `counted`, the mask holds how many rows share each token. A router's auxiliary loss takes it as weights."""
    # Without a mask, Transformers would take restarting positions for unrelated sequences.
    mask = np.bincount(tree.nodes) if counted else np.ones_like(tree.tokens)
    ids, positions, weights = upload(np.stack([tree.tokens, tree.positions, mask]), handle.device)[:, None]
    inputs = {"input_ids": ids, "position_ids": positions, "attention_mask": weights, "use_cache": False}
    if "cache_position" in inspect.signature(type(handle.core).forward).parameters:  # Transformers 4 counts with it
        inputs["cache_position"] = positions[0]
    return inputs


def on_tree(
    handle: ModelHandle,
    tree: PrefixTree,
    interface: Interface,
    mixers: Collection[nn.Module],
    counters: dict[nn.Module, IndexAsPosition],
    finish: Finish | None,
) -> ModelHandle:
    """A handle that runs `tree_inputs`. `counters` are the attention layers that count their row's tokens."""
    rows = WholeRows(tree)
    calls: dict[nn.Module, Callable[..., Any]] = {mixer: partial(rows, mixer) for mixer in mixers}
    calls |= {layer: partial(_within, mode) for layer, mode in counters.items()}
    attending = handle.with_overrides(calls=calls, attention=(interface.attend, interface.mask))
    return with_embeddings(attending, finish, rows)


def _within(mode: IndexAsPosition, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode:
        return call(*args, **kwargs)
