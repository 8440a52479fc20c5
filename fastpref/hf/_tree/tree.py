"""The tree of a batch's common prefixes, laid out in one row. It is built on the host, with NumPy.

    rows        s s p p a a      s s p p b b b      s s q c
    tokens      s s p p a a              b b b          q c
    positions   0 1 2 3 4 5              4 5 6          2 3

Each row adds only the tokens that follow its longest common prefix with an earlier row. A *node* is an index into
`tokens`. A *place* is an index into all the rows, one after another, and `nodes[place]` is the node that stands for it.

What cannot run on the tree runs on *buckets*: some of its rows, of like length and right-padded together.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from torch import Tensor

Tokens = Sequence[int] | np.ndarray | Tensor

MOST_BUCKETS = 4
BUCKETS_IN_STEP = 3  # where ranks wait for each other in every call, each makes exactly this many


class PrefixTree(NamedTuple):
    tokens: np.ndarray  # [N]
    positions: np.ndarray  # [N], each token's position in its rows
    nodes: np.ndarray  # [places]
    starts: np.ndarray  # [rows], each row's first place
    lengths: np.ndarray  # [rows]
    shared: np.ndarray  # [rows], how many of a row's tokens an earlier row has added

    @classmethod
    def of(cls, flat: np.ndarray, lengths: np.ndarray, *, share: bool = True) -> "PrefixTree":
        """`flat` holds the rows one after another. Without `share`, every row adds all of its tokens."""
        if not share:
            return cls.with_parents(flat, lengths, 0 * lengths, 0 * lengths)
        rows = [flat[start:stop] for start, stop in pairwise([0, *lengths.cumsum().tolist()])]
        return cls.with_parents(flat, lengths, *_closest_earlier(rows))

    @classmethod
    def with_parents(
        cls, flat: np.ndarray, lengths: np.ndarray, parents: np.ndarray, shared: np.ndarray
    ) -> "PrefixTree":
        """Row r takes its first `shared[r]` tokens from the earlier row `parents[r]`."""
        starts, added = lengths.cumsum() - lengths, lengths - shared
        own, nodes = ranges(starts + shared, added), np.empty_like(flat)
        nodes[own] = np.arange(len(own))
        for start, source, count in np.stack([starts, starts[parents], shared], 1)[shared > 0].tolist():
            nodes[start : start + count] = nodes[source : source + count]
        return cls(flat[own], ranges(shared, added), nodes, starts, lengths, shared)

    @property
    def num_tokens(self) -> int:
        return len(self.tokens)

    @property
    def adding(self) -> np.ndarray:
        """The rows that add a token. Each of the others repeats an earlier row, or the beginning of one."""
        return np.flatnonzero(self.shared < self.lengths)


def _closest_earlier(rows: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the earlier row that has the longest prefix in common with it, and that prefix's length.

    In sorted order a row's best match is one of its two neighbours. So we keep the sorted rows in a linked list, and
    take them out from the last to the first: whichever remain are the earlier ones.
    """
    end = len(rows)  # stands before the first and after the last
    order = sorted(range(end), key=lambda row: rows[row].tobytes())
    before, after, common = [end] * (end + 1), [end] * (end + 1), [0] * (end + 1)  # `common` is with the row before
    for left, right in pairwise(order):
        after[left], before[right], common[right] = right, left, common_length(rows[left], rows[right])
    parents, shared = [0] * end, [0] * end
    for row in range(end - 1, 0, -1):
        left, right = before[row], after[row]
        shared[row] = max(common[row], common[right])
        if shared[row]:
            parents[row] = left if common[row] == shared[row] else right
        after[left], before[right], common[right] = right, left, min(common[row], common[right])
    return np.array(parents), np.array(shared)


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length


def token_ids(tokens: Tokens, where: str) -> np.ndarray:
    array = np.asarray(tokens.cpu() if isinstance(tokens, Tensor) else tokens)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"Each part of {where} must be a flat list of integer token ids, got {tokens!r:.60}.")
    return array.astype(np.int64)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` for each."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def by_length(rows: np.ndarray, lengths: np.ndarray, *, in_step: bool) -> list[np.ndarray]:
    """`rows` in the few buckets that have the least padding, the longest first. In step, the last may be empty."""
    widths, counts = (each[::-1] for each in np.unique(lengths[rows], return_counts=True))
    before = np.r_[0, counts.cumsum()]
    overhead = 0 if in_step else 8 + lengths[rows].sum() // 32  # what a further call costs, in positions
    # cost[i, j] is that of one bucket for widths[i:j], and least[j] that of the best buckets so far for widths[:j].
    taken = before - before[:, None]
    cost = np.where(taken > 0, taken * np.r_[widths, 0][:, None] + overhead, np.where(taken == 0, 0, np.inf))
    least, cuts = cost[0], []
    for _ in range((BUCKETS_IN_STEP if in_step else MOST_BUCKETS) - 1):
        cuts.append((least[:, None] + cost).argmin(0))
        least = (least[:, None] + cost).min(0)
    bounds = [len(widths)]
    for cut in reversed(cuts):
        bounds.insert(0, cut[bounds[0]])
    buckets = np.split(rows[np.argsort(-lengths[rows], kind="stable")], before[bounds[:-1]])
    return sorted((bucket for bucket in buckets if in_step or len(bucket)), key=lambda bucket: not len(bucket))


def padded_places(tree: PrefixTree, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`[rows, longest]` places, and which are real. A row's padding repeats its last place, so no other row enters it.

    An empty bucket gets two positions that stand for nothing.
    """
    if not len(rows):
        return np.zeros((1, 2), np.int64), np.zeros((1, 2), bool)
    columns, lengths = np.arange(tree.lengths[rows].max()), tree.lengths[rows, None]
    return tree.starts[rows, None] + np.minimum(columns, lengths - 1), columns < lengths
