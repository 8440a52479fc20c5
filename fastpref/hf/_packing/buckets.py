"""Rows of like length, right-padded together."""

import numpy as np

from fastpref.hf._packing.tree import PrefixTree

MOST_BUCKETS = 4
BUCKETS_IN_STEP = 3  # where ranks wait for each other in every call, each makes exactly this many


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
