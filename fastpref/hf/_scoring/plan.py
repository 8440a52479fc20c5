"""The forward passes that a model makes for a request: one over the tree, or a few over buckets of padded rows."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.ranks import has_other_ranks, largest, reenters, replica_groups
from fastpref.hf._scoring.request import Request, Rows
from fastpref.hf._tree.known import findings_for, groups_of
from fastpref.hf._tree.layouts import Findings, Layout, in_rows, on_tree
from fastpref.hf._tree.tree import PrefixTree, Tokens, by_length, common_length, padded_places, token_ids

_WORTH_PACKING = 1 / 64  # a batch without padding runs as it is, unless it shares more than this


class Pass(NamedTuple):
    """Every pass must run, and reach the loss, even if nothing is wanted of it: other ranks wait for it."""

    layout: Layout
    shape: tuple[int, ...]  # of its tokens
    wanted: np.ndarray  # which of the request's states it gives
    sources: np.ndarray  # where each of them is among its flattened states; several may share one


def plan(handle: ModelHandle, request: Request) -> list[Pass]:
    if (rows := request.rows) is None:
        layout = Layout({"use_cache": False} | request.keywords, [])
        return [Pass(layout, request.padded, np.arange(len(request.places)), request.places)]
    found = findings_for(handle, warn=request.pack is True) if request.pack else None
    if found is not None and found.refusal is not None:
        raise ValueError(found.refusal)
    config = handle.core.config.get_text_config()
    balances = bool(request.keywords.get("output_router_logits", getattr(config, "output_router_logits", False)))
    passes: list[Pass] = []
    for places, lengths in _apart(handle, rows) if found else [(np.arange(len(rows.tokens)), rows.lengths)]:
        if balances and passes:
            raise ValueError(
                f"{handle.name} picks its rotary frequencies by length, so these rows need several passes, and a "
                "router's auxiliary loss is not a sum over passes. Batch the long rows apart from the short."
            )
        idle = not len(lengths)  # then two tokens stand for nothing
        tokens, lengths = (np.zeros(2, np.int64), np.array([2])) if idle else (rows.tokens[places], lengths)
        tree = PrefixTree.of(tokens, lengths, share=request.share)
        for layout, sources in _layouts(handle, tree, found, request.padded[1], balances):
            by_place = np.full(len(rows.tokens), -1)
            by_place[places] = sources[: len(places)]
            wanted, ids = np.flatnonzero(by_place[request.places] >= 0), layout.inputs["input_ids"]
            others = {name: torch.zeros_like(ids) if torch.is_tensor(x) else x for name, x in request.keywords.items()}
            layout = layout._replace(inputs=others | layout.inputs)
            passes.append(Pass(layout, ids.shape, wanted, by_place[request.places[wanted]]))
    return passes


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
    elif gains or (found.mixers and has_other_ranks()):
        yield on_tree(handle, tree, found, width=width, counted=balances), tree.nodes
        return
    else:
        buckets = [everything]
    for bucket in buckets:
        places, real = padded_places(tree, bucket)
        sources = np.full(len(tree.nodes), -1)
        sources[places[real]] = np.flatnonzero(real)
        yield in_rows(handle, tree, bucket, width=width), sources


def batches_within(handle: ModelHandle, sequences: Sequence[Tokens], max_tokens: int) -> list[list[int]]:
    """Indices of `sequences`, with like prefixes together. A sequence of more than `max_tokens` stands alone.

    This may run the sharing trial, so on a sharded model every rank calls it, even with no sequences.
    """
    shares = findings_for(handle, warn=True).obstacle is None
    rows = [token_ids(tokens, f"row {row}") for row, tokens in enumerate(sequences)]
    batches: list[list[int]] = []
    used = 0
    for row in sorted(range(len(rows)), key=lambda row: rows[row].tobytes() if shares else -len(rows[row])):
        if batches:
            first, last = rows[batches[-1][0]], rows[batches[-1][-1]]
            used += len(rows[row]) - common_length(last, rows[row]) if shares else len(first)
            if used <= max_tokens:
                batches[-1].append(row)
                continue
        batches.append([row])
        used = len(rows[row])
    return batches
