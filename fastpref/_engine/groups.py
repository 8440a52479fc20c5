"""How the single pass divides a batch, if it should run at all."""

import numpy as np
import torch

from fastpref._engine.head import padded
from fastpref._engine.workspace import Workspace, cache_size, cached_columns

MOST_GROUPS = {torch.bfloat16: 8, torch.float32: 64, torch.float64: 64}
"""The weight gradient is rounded once a group. Eight roundings to bfloat16 add 3e-3, and keep the total under 5e-3."""

_LEAST_KEPT = 1 / 4  # of a group's columns; below that, the passes over the weight gradient cost what is saved


def plan_groups(
    positions: np.ndarray, units: np.ndarray, vocabulary: int, dtype: torch.dtype, workspace: Workspace
) -> list[np.ndarray] | None:
    """The `positions` in groups that split none of their `units`, or None where schedule 3 does as well.

    Groups are as few as fit the workspace. If that would be too many, they grow, and recompute the columns that do
    not fit.
    """
    fits = workspace.storage // (padded(vocabulary) * dtype.itemsize)
    if dtype not in MOST_GROUPS or len(positions) <= fits:
        return None
    order = np.argsort(units, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(units[order])) + 1, len(order))
    count = min(len(_cuts(ends, fits, MOST_GROUPS[dtype])), MOST_GROUPS[dtype])

    low, high = 1, len(order)  # the lowest height that needs no more groups makes them even
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if len(_cuts(ends, middle, count)) <= count else (middle + 1, high)
    groups = [np.sort(positions[rows]) for rows in np.split(order, _cuts(ends, low, count)[:-1])]

    def kept(n: int) -> int:
        return n * min(cached_columns(cache_size(n, vocabulary, dtype.itemsize, workspace), n, vocabulary), vocabulary)

    worthwhile = len(groups) > 1 and sum(kept(len(group)) for group in groups) >= _LEAST_KEPT * len(order) * vocabulary
    return groups if worthwhile else None


def _cuts(ends: np.ndarray, height: int, most: int) -> list[int]:
    """Where groups of at most `height` rows end, or of one unit that is taller. Gives up after `most` + 1."""
    cuts: list[int] = []
    done = taken = 0
    while done < ends[-1] and len(cuts) <= most:
        taken = max(int(ends.searchsorted(done + height, "right")), taken + 1)
        cuts.append(done := int(ends[taken - 1]))
    return cuts
