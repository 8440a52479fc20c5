"""How the workspace is divided."""

import math
from typing import NamedTuple

from torch import Tensor

from fastpref._engine.head import COLUMN_STEP, padded

MIB = 2**20
ROW_STEP = 128
_MOST_ROWS = 8192  # enough to fill any GPU, so more would only narrow the chunks


class Workspace(NamedTuple):
    """A call's memory budget, in bytes."""

    size: int

    @property
    def scratch_bytes(self) -> int:
        """A backend's share, for partial sums or blocks of logits, while e is stored."""
        return self.size // 32

    @property
    def storage(self) -> int:
        """The most that e may take. The rest is the backend's share, and room to gather rows of e in backward."""
        return self.size - 2 * self.scratch_bytes

    def beside(self, stored: Tensor) -> int:
        """What is left while the buffer that holds `stored` is alive."""
        return max(self.size - stored.untyped_storage().nbytes(), 2 * self.scratch_bytes)


def cut(size: int, step: int, start: int = 0) -> list[slice]:
    return [slice(first, min(first + step, size)) for first in range(start, size, step)]


def cut_evenly(size: int, most: int) -> list[slice]:
    """As few row blocks of at most `most` as will do, of like size and made of whole tiles where they can be."""
    unit = ROW_STEP if most >= ROW_STEP else 1
    units, most_units = -(-size // unit), max(most // unit, 1)
    count = max(-(-units // most_units), 1)
    return cut(size, max(-(-units // count), 1) * unit)


def cut_fewest(size: int, most: int) -> list[slice]:
    """Like `cut_evenly`, for blocks that share no tensor. Whole tiles, or else whole vectors, never cost a block."""
    least = -(-size // -(-size // most))
    heights = (-(-least // unit) * unit for unit in (ROW_STEP, 16, 1))
    return cut(size, next(height for height in heights if height <= most))


def row_blocks(n: int, budget: int, itemsize: int) -> list[slice]:
    """Row blocks for chunks of e within `budget` that are not much taller than wide: thin matmuls wait on memory."""
    elements = budget // itemsize
    return cut_evenly(n, max(min(_MOST_ROWS, 2 * math.isqrt(elements), elements // COLUMN_STEP), 16))


def chunk_width(vocab_size: int, budget: int, bytes_per_column: int) -> int:
    """The widest chunk within `budget`, but at least one step."""
    return min(max(budget // bytes_per_column // COLUMN_STEP, 1) * COLUMN_STEP, padded(vocab_size))


def cache_size(n: int, vocab_size: int, itemsize: int, workspace: Workspace) -> int:
    """Elements of e to cache for backward: all of them, or what leaves room to recompute the others."""
    if n * padded(vocab_size) * itemsize <= workspace.storage:
        return n * padded(vocab_size)
    return (workspace.size - min(workspace.size // 2, 160 * MIB)) // itemsize


def cached_columns(size: int, n: int, vocab_size: int) -> int:
    """How many columns, padding included, `size` elements hold for `n` rows."""
    return min(size // max(n, 1) // COLUMN_STEP * COLUMN_STEP, padded(vocab_size))
