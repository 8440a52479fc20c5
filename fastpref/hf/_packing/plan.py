"""The forward passes that a model makes for a batch: one over the tree, or a few over buckets of padded rows."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import upload
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.buckets import by_length, padded_places
from fastpref.hf._packing.embeddings import stock_noise, with_embeddings
from fastpref.hf._packing.interface import IndexAsPosition, Interface
from fastpref.hf._packing.layouts import Inputs, on_tree, row_inputs, tree_inputs
from fastpref.hf._packing.ranks import has_other_ranks, reenters
from fastpref.hf._packing.rows import Rows, unpadded
from fastpref.hf._packing.sharing import findings_for, head_states
from fastpref.hf._packing.tree import PrefixTree
from fastpref.hf._packing.trial import Findings, States

_WORTH_PACKING = 1 / 64  # a batch without padding runs as it is, unless it shares more than this
_NOTHING = Rows(PrefixTree.of(np.zeros(2, np.int64), np.array([2])), "row", np.zeros(1, np.int64))


class Pass(NamedTuple):
    """Every pass must run, and reach the loss, even with no slots: other ranks wait for it."""

    handle: ModelHandle
    inputs: Inputs
    slots: np.ndarray  # which of the wanted states this pass gives
    sources: np.ndarray  # where each of them is among the pass's flattened states; slots may share one

    def states(self, hidden: Tensor, sources: np.ndarray) -> Tensor:
        """`[sources, H]`, from what the model's last layer gave."""
        shape = self.inputs["input_ids"].shape
        hidden = hidden[:, -shape[1] :]  # after any virtual tokens
        if hidden.shape[:2] != shape:
            raise ValueError(
                f"{self.handle.name} gave states for {list(hidden.shape[:2])} tokens of a packed pass over "
                f"{list(shape)}. Leave out logits_to_keep."
            )
        return hidden.flatten(0, 1).index_select(0, upload(sources, hidden.device))


def plan_rows(
    handle: ModelHandle,
    inputs: Mapping[str, Any],
    wanted: np.ndarray,
    *,
    share: bool = True,
    states: States = head_states,
) -> list[Pass]:
    """The passes for a padded batch, of which the states at `wanted`, `[B, T]` booleans, are needed.

    Slots index the flattened `[B, T]`. Those on padding have no state, and no pass serves them. Each pass's inputs
    include those of `inputs` that are not tensors.
    """
    found = findings_for(handle, states)  # before the wait for the token ids, while a GPU still has work queued
    rows, places = unpadded(inputs, share=share)
    slots = np.flatnonzero(wanted & (places >= 0))
    others = {name: x for name, x in inputs.items() if not isinstance(x, Tensor) and x is not None}
    passes = _plan(handle, found, rows or _NOTHING, places.ravel()[slots], others, wanted.shape[1])
    return [each._replace(slots=slots[each.slots]) for each in passes]


def plan(
    handle: ModelHandle, rows: Rows, places: np.ndarray, others: Mapping[str, Any], states: States = head_states
) -> list[Pass]:
    """The passes that give the states at `places`. `others` are further keywords for the model."""
    return _plan(handle, findings_for(handle, states), rows, places, others, None)


def _plan(
    handle: ModelHandle,
    found: Findings,
    rows: Rows,
    places: np.ndarray,
    others: Mapping[str, Any],
    padded_to: int | None,
) -> list[Pass]:
    tree, everything = rows.tree, np.arange(len(rows.tree.lengths))
    rows.check_vocabulary(np.arange(len(tree.nodes)), handle.embeddings.num_embeddings)
    rows.check_rope(handle)
    noise = stock_noise(handle, padded_to or int(tree.lengths.max()))
    config = handle.core.config.get_text_config()
    balances = bool(others.get("output_router_logits", getattr(config, "output_router_logits", False)))
    if found.obstacle is not None and not balances and not reenters(handle.core):
        buckets = by_length(everything, tree.lengths, in_step=has_other_ranks())
    elif found.obstacle is not None or (balances and not found.takes_counts):
        buckets = [everything]  # an auxiliary loss is not a sum over buckets
    elif _gains_nothing(tree, padded_to) and not (found.mixers and has_other_ranks()):
        buckets = [everything]
    else:
        inputs = tree_inputs(handle, tree, counted=balances)
        counters = {layer: IndexAsPosition(inputs["position_ids"][0]) for layer in found.counters}
        running = on_tree(handle, tree, Interface(handle, tree), found.mixers, counters, noise)
        return [Pass(running, {**others, **inputs}, np.arange(len(places)), tree.nodes[places])]
    return [_in_rows(with_embeddings(handle, noise), tree, bucket, places, others) for bucket in buckets]


def _in_rows(
    handle: ModelHandle, tree: PrefixTree, bucket: np.ndarray, places: np.ndarray, others: Mapping[str, Any]
) -> Pass:
    own, real = padded_places(tree, bucket)
    sources = np.full(len(tree.nodes), -1)
    sources[own[real]] = np.flatnonzero(real)
    slots = np.flatnonzero(sources[places] >= 0)
    return Pass(handle, {**others, **row_inputs(tree, own, real, handle.device)}, slots, sources[places[slots]])


def _gains_nothing(tree: PrefixTree, padded_to: int | None) -> bool:
    return bool((tree.lengths == padded_to).all()) and tree.num_tokens > (1 - _WORTH_PACKING) * len(tree.nodes)


def at_slots(passes: list[Pass], values: list[Tensor], size: int) -> Tensor:
    """`[size, ...]`: each pass's values at its slots, and 0 elsewhere."""
    joined = torch.cat(values)
    slots = upload(np.concatenate([each.slots for each in passes]), joined.device)
    return joined.new_zeros((size, *joined.shape[1:])).index_copy(0, slots, joined)


def distinct(sources: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One slot for each distinct pair of a state and a label, and for every slot the index of its pair."""
    order = np.lexsort((labels, sources))
    opens = np.ones(len(order), bool)
    opens[1:] = (np.diff(sources[order]) != 0) | (np.diff(labels[order]) != 0)
    inverse = np.empty_like(order)
    inverse[order] = opens.cumsum() - 1
    return order[opens], inverse
