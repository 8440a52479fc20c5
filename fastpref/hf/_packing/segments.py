"""Which keys each of a tree's tokens attends to, cut into the blocks that one call of an attention kernel takes."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import upload
from fastpref.hf._packing.kernels import CpuFlash, Kernel, VarlenFlash
from fastpref.hf._packing.tree import PrefixTree

GATHERED_KEYS = 16384  # a block on a GPU copies the keys of at most this many tokens, or of twice the tree's
TILE = 512  # the most queries of a block whose mask or scores are built
_NEAR = 32  # up to this many earlier keys cost less as dummy queries than as a block of their own


class Reach(NamedTuple):
    """How far back a layer's queries see."""

    window: int | None = None  # this many keys, their own included
    chunk: int | None = None  # to the last multiple of this position


class Segment(NamedTuple):
    """Consecutive queries of one row. They are the last of their keys, so causality aligns to the lower right."""

    keys: np.ndarray
    count: int  # type: ignore[assignment]

    @property
    def queries(self) -> slice:
        last = int(self.keys[-1])
        return slice(last + 1 - self.count, last + 1)


class Block(NamedTuple):
    queries: slice
    keys: slice | Tensor
    kernel: Kernel
    merges: bool = False  # an earlier block has the same queries, with other keys


def segments(tree: PrefixTree, reach: Reach, tile: int | None = None) -> Iterator[Segment]:
    """The tokens that each row adds, cut at every chunk's end and after every `tile` of them."""
    for start, position, length in np.stack([tree.starts, tree.shared, tree.lengths], 1).tolist():
        while position < length:
            first, stop = 0, min(length, position + (tile or length))
            if reach.window is not None:
                first = max(0, position + 1 - reach.window)
            if reach.chunk is not None:
                first = position - position % reach.chunk
                stop = min(stop, first + reach.chunk)
            yield Segment(tree.nodes[start + first : start + stop], stop - position)
            position = stop


def tiled_blocks(tree: PrefixTree, reach: Reach, device: torch.device, kernel: Kernel) -> list[Block]:
    return [Block(each.queries, _index(each.keys, device), kernel) for each in segments(tree, reach, TILE)]


def cpu_blocks(tree: PrefixTree, reach: Reach) -> list[Block]:
    """The CPU kernel aligns causality to the upper left. So a long prefix is a block apart, which needs no mask.

    Consecutive segments that hang from one prefix, such as a prompt's rollouts, read it in one call.
    """
    device = torch.device("cpu")
    if reach.window is not None:
        return [
            Block(each.queries, _index(each.keys, device), CpuFlash(causal=True))
            for each in segments(tree, reach, min(TILE, max(reach.window, 64)))
        ]
    blocks, prefixes = [], list[tuple[slice, np.ndarray]]()
    for each in segments(tree, reach):
        queries, earlier, apart = each.queries, len(each.keys) - each.count, 0
        if earlier > max(_NEAR, each.count // 16):
            apart = earlier
            if prefixes:
                others, keys = prefixes[-1]
                if others.stop == queries.start and 0 <= earlier - len(keys) <= _NEAR and _begins(each.keys, keys):
                    queries, apart = slice(prefixes.pop()[0].start, queries.stop), len(keys)
            prefixes.append((queries, each.keys[:apart]))
        blocks.append(Block(each.queries, _index(each.keys[apart:], device), CpuFlash(causal=True)))
    return blocks + [Block(own, _index(keys, device), CpuFlash(causal=False), merges=True) for own, keys in prefixes]


def varlen_blocks(tree: PrefixTree, reach: Reach, device: torch.device) -> list[Block]:
    """As many segments a block as the bound on copied keys allows. A batch of pairs is always one block."""
    runs, room = list[list[Segment]](), 0
    for each in segments(tree, reach):
        if len(each.keys) > room:
            runs.append([])
            room = max(GATHERED_KEYS, 2 * tree.num_tokens)
        runs[-1].append(each)
        room -= len(each.keys)
    blocks = []
    for run in runs:
        sizes = np.array([(0, 0), *((each.count, len(each.keys)) for each in run)])
        query_offsets, key_offsets = (upload(column.cumsum().astype(np.int32), device) for column in sizes.T)
        kernel = VarlenFlash(query_offsets, key_offsets, *sizes.max(0).tolist())
        keys = _index(np.concatenate([each.keys for each in run]), device)
        blocks.append(Block(slice(run[0].queries.start, run[-1].queries.stop), keys, kernel))
    return blocks


def _begins(keys: np.ndarray, prefix: np.ndarray) -> bool:
    """A node has one path to the root, so two runs that end in the same node are equal."""
    return bool(keys[len(prefix) - 1] == prefix[-1])


def _index(nodes: np.ndarray, device: torch.device) -> slice | Tensor:
    """A slice where the nodes are consecutive, which copies nothing."""
    if (np.diff(nodes) == 1).all():
        return slice(int(nodes[0]), int(nodes[-1]) + 1)
    return upload(nodes, device)
