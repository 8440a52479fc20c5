"""The forward passes that a model makes for a request: one over the tree, or a few over buckets of padded rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fastpref.hf._model.handle import ModelHandle, without_gradients
from fastpref.hf._model.head import last_hidden
from fastpref.hf._model.ranks import has_other_ranks, largest, reenters, replica_groups
from fastpref.hf._scoring.batch import Rows
from fastpref.hf._scoring.request import Request
from fastpref.hf._tree.carry import Step, Store
from fastpref.hf._tree.known import findings_for, groups_of, noisy_states
from fastpref.hf._tree.layouts import Findings, Layout, in_rows, on_tree
from fastpref.hf._tree.tree import PrefixTree, by_length, padded_places

_WORTH_PACKING = 1 / 64  # a batch without padding runs as it is, unless it shares more than this


@dataclass
class Tally:
    """What this process has fed its models, counted on the host. Trials are left out."""

    fed: int = 0
    padded: int = 0  # what plain passes would have fed
    backend: str | None = None  # of the last call
    unshared: str | None = None  # why the last call could not share prefixes, if it was asked to


TALLY = Tally()


class Pass(NamedTuple):
    """Every pass must run, and reach the loss, even if nothing is wanted of it: other ranks wait for it."""

    layout: Layout
    shape: tuple[int, ...]  # of its tokens
    wanted: np.ndarray  # which of the request's states it gives
    sources: np.ndarray  # where each of them is among its states, borrowed ones first; several may share one


def plan(request: Request) -> list[Pass]:
    handle, rows = request.handle, request.rows
    if rows is None:
        layout = Layout({"use_cache": False} | request.keywords, [])
        return [Pass(layout, request.padded, np.arange(len(request.places)), request.places)]
    found = findings_for(handle, warn=request.pack is True) if request.pack else None
    if found is not None and found.refusal is not None:
        raise ValueError(found.refusal)
    config = handle.core.config.get_text_config()
    balances = bool(request.keywords.get("output_router_logits", getattr(config, "output_router_logits", False)))
    passes: list[Pass] = []
    store = _store_for(handle, request, found) if found and request.share and not balances else None
    for places, lengths in _apart(handle, rows) if found else [(np.arange(len(rows.tokens)), rows.lengths)]:
        if balances and passes:
            raise ValueError(
                f"{handle.name} picks its rotary frequencies by length, so these rows need several passes, and a "
                "router's auxiliary loss is not a sum over passes. Batch the long rows apart from the short."
            )
        idle = not len(lengths)  # then two tokens stand for nothing
        if found and store and not passes and (carry := store.for_rows(rows.split(), whole=bool(found.forked))):
            layouts = [(on_tree(handle, carry.tree, found, width=request.padded[1], carry=carry), carry.nodes)]
        else:
            tokens, lengths = (np.zeros(2, np.int64), np.array([2])) if idle else (rows.tokens[places], lengths)
            tree = PrefixTree.of(tokens, lengths, share=request.share)
            layouts = list(_layouts(handle, tree, found, request.padded[1], balances))
        for layout, sources in layouts:
            by_place = np.full(len(rows.tokens), -1)
            by_place[places] = sources[: len(places)]
            wanted, ids = np.flatnonzero(by_place[request.places] >= 0), layout.inputs["input_ids"]
            passes.append(Pass(_with_keywords(layout, request), ids.shape, wanted, by_place[request.places[wanted]]))
    return passes


def _with_keywords(layout: Layout, request: Request) -> Layout:
    ids = layout.inputs["input_ids"]
    others = {name: torch.zeros_like(ids) if torch.is_tensor(x) else x for name, x in request.keywords.items()}
    return layout._replace(inputs=others | layout.inputs)


def _store_for(handle: ModelHandle, request: Request, found: Findings) -> Store | None:
    """What the model carries through the running step. A pass that has to store it ahead is made here."""
    if (step := Step.running()) is None or found.carried_bytes is None or not (step.stretches or groups_of(handle)):
        return None
    state = *handle.state, tuple(name for name, x in request.keywords.items() if torch.is_tensor(x))
    if (store := step.stores.get((handle.core, state))) is None:
        costs = [each.size * found.carried_bytes + found.state_bytes for each in step.stretches]
        longest = max((len(row) for rows in step.batches for row in rows), default=0)
        is_exact = state not in noisy_states(handle) and not _passes_rope_s_switch(handle, np.array([longest]))
        store = step.stores[handle.core, state] = Store(step, handle, state, costs if is_exact else [])
    if torch.is_grad_enabled():
        if store.passes_ahead is None:  # ranks that share the weights make each such pass together
            due = torch.tensor([bool(each) for each in store.openings], device="cpu")
            store.passes_ahead = largest(groups_of(handle), due).tolist()
        if store.passes_ahead[step.index] and (store.has_more_to_store() or groups_of(handle)):
            with without_gradients():
                carry, store.passes_ahead[step.index] = store.ahead(), False
                inputs, overrides, *_ = _with_keywords(on_tree(handle, carry.tree, found, carry=carry), request)
                carry.extend("states", last_hidden(handle, handle.probe, inputs, overrides)[0])
            TALLY.fed += inputs["input_ids"].numel()
            carry.commit(noisy_states(handle))
    assert request.rows is not None
    return None if _passes_rope_s_switch(handle, request.rows.lengths) else store


def _passes_rope_s_switch(handle: ModelHandle, lengths: np.ndarray) -> bool:
    return (kinds := handle.rope_kinds(lengths)) is not None and bool(kinds.any())


def _apart(handle: ModelHandle, rows: Rows) -> list[tuple[np.ndarray, np.ndarray]]:
    """The places and lengths of each set of rows that may share a pass. Ranks that wait for each other get as many."""
    if (kinds := handle.rope_kinds(rows.lengths)) is None:
        return [(np.arange(len(rows.tokens)), rows.lengths)]
    sets = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    groups = groups_of(handle) | replica_groups(handle.forward)
    sets += [kinds[:0]] * (int(largest(groups, torch.tensor(max(len(sets), 1), device="cpu"))) - len(sets))
    return [(rows.places(each), rows.lengths[each]) for each in sets]


def _layouts(
    handle: ModelHandle, tree: PrefixTree, found: Findings | None, width: int, balances: bool
) -> Iterator[tuple[Layout, np.ndarray]]:
    """Each pass, and for each of the tree's places its source in that pass, or -1."""
    everything = np.arange(len(tree.lengths))
    gains = (tree.lengths != width).any() or tree.num_tokens <= (1 - _WORTH_PACKING) * len(tree.nodes)
    if found is None:
        buckets = [everything]
    elif found.obstacle is not None and not balances and not reenters(handle.core):
        buckets = by_length(everything, tree.lengths, in_step=has_other_ranks())
    elif found.obstacle is not None or (balances and not found.takes_counts):
        buckets = [everything]  # an auxiliary loss is not a sum over buckets
    elif gains or ((found.mixers or found.forked) and has_other_ranks()):
        yield on_tree(handle, tree, found, width=width, counted=balances), tree.nodes
        return
    else:
        buckets = [everything]
    for bucket in buckets:
        places, real = padded_places(tree, bucket)
        sources = np.full(len(tree.nodes), -1)
        sources[places[real]] = np.flatnonzero(real)
        yield in_rows(handle, tree, bucket, width=width), sources
