"""How the single pass divides a batch, if it should run at all."""

from bisect import bisect_left

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.backends.protocol import Backend
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.head import padded
from fastpref._engine.rows import Rows
from fastpref._engine.workspace import MIB, ROW_STEP, Workspace, cached_columns, cut_fewest

_MOST_ROUNDINGS = 8  # of a bfloat16 weight gradient, one a group. They add 3e-3, and keep the total under 5e-3.
_MANY_GROUPS = 64  # any other gradient may take more, if they are of whole tiles
_LEAST_CACHED = 1 / 4  # of a group's columns; below that, the passes over the weight gradient cost what is saved
_NEARLY_ALL = 0.96  # to recompute the rest costs less than another group's pass over the weight and its gradient


def plan_groups(
    positions: np.ndarray,
    units: np.ndarray,
    vocab_size: int,
    dtype: torch.dtype,
    workspace: Workspace,
    *,
    frozen: bool,
    least_share: float = 0,
) -> list[np.ndarray] | None:
    """The `positions` in groups that split none of their `units`, or None where the cached schedule does as well.

    Groups are as few as fit the workspace. If that would be too many, they grow, and recompute the columns that do
    not fit, as long as they store `least_share` of them.
    """
    row_bytes = padded(vocab_size) * dtype.itemsize
    if dtype == torch.float16 or len(positions) * row_bytes <= workspace.storage:
        return None
    order = np.argsort(units, kind="stable")
    ends = np.append(np.flatnonzero(np.diff(units[order])) + 1, len(order))
    most = _MOST_ROUNDINGS if dtype == torch.bfloat16 and not frozen else max(_MANY_GROUPS, len(order) // ROW_STEP)

    def cached_share(cuts: list[int]) -> float:
        sizes = np.diff(cuts, prepend=0).tolist()
        cached = sum(n * min(group_width(n, vocab_size, dtype, workspace), vocab_size) for n in sizes)
        return cached / (len(order) * vocab_size)

    cuts = _even_cuts(ends, workspace.size // row_bytes, most)  # these may overflow by the backend's share
    if cached_share(cuts) < max(_NEARLY_ALL, least_share):
        cuts = _even_cuts(ends, group_height(vocab_size, dtype, workspace), most)
    if cached_share(cuts) < max(_LEAST_CACHED, least_share):
        return None
    return [np.sort(positions[rows]) for rows in np.split(order, cuts[:-1])]


def cpu_workspace(n: int, vocab_size: int, dtype: torch.dtype, workspace: Workspace) -> Workspace:
    """As much of the workspace as is worth using on a CPU, which pays for every page of fresh memory.

    Groups of 512 rows already keep its matmuls efficient, and four of them leave little more to save.
    """
    row_bytes = padded(vocab_size) * dtype.itemsize
    return Workspace(min(max(max(n // 4, 512) * row_bytes * 9 // 8, 32 * MIB), workspace.size))


def group_height(vocab_size: int, dtype: torch.dtype, workspace: Workspace) -> int:
    """The most rows of a group that stores every column."""
    return _group_bytes(workspace) // (padded(vocab_size) * dtype.itemsize)


def group_width(n: int, vocab_size: int, dtype: torch.dtype, workspace: Workspace) -> int:
    """The columns of e that a group of `n` rows stores."""
    return cached_columns(_group_bytes(workspace) // dtype.itemsize, n, vocab_size)


def _group_bytes(workspace: Workspace) -> int:
    """A group's e needs no room beside it, because the other columns are recomputed into the same memory."""
    return workspace.size - workspace.scratch_bytes


def _even_cuts(ends: np.ndarray, height: int, most: int) -> list[int]:
    """As many groups as `height` takes, up to `most`, at the lowest height that needs no more."""
    if (n := len(ends)) == ends[-1]:  # they may end anywhere
        return [block.stop for block in cut_fewest(n, max(height, -(-n // most)))]
    count = min(len(_cuts(ends, height, most)), most)
    heights = range(int(ends[-1]) + 1)
    return _cuts(ends, bisect_left(heights, True, key=lambda lower: len(_cuts(ends, lower, count)) <= count), count)


def _cuts(ends: np.ndarray, height: int, most: int) -> list[int]:
    """Where groups of at most `height` rows end, or of one unit that is taller. Gives up after `most` + 1."""
    cuts: list[int] = []
    done = taken = 0
    while done < ends[-1] and len(cuts) <= most:
        taken = max(int(ends.searchsorted(done + height, "right")), taken + 1)
        cuts.append(done := int(ends[taken - 1]))
    return cuts


def keep_active_rows(
    backend: Backend, rows: Rows, state: Tensor, grad_output: GradOutputs, stored: Tensor, grads: Grads
) -> tuple[Rows, Tensor, GradOutputs, Tensor]:
    """A group without its rows that have no gradient. The last active rows of e move into their places."""
    active = torch.stack([grad != 0 for grad in grad_output if grad is not None]).any(0)
    n = int(active.sum())
    if n == rows.n:
        return rows, state, grad_output, stored
    assert rows.slots is not None
    if grads.hidden is not None:
        grads.hidden[rows.slots[~active]] = 0
    holes, last = (~active[:n]).nonzero()[:, 0], active[n:].nonzero()[:, 0] + n
    backend.copy_rows(stored, last, stored, holes)
    index = torch.arange(n, device=holes.device).index_copy_(0, holes, last)
    kept = rows.take(index)
    return kept._replace(slots=rows.slots[index]), state[index], grad_output.of(kept), stored[:n]
