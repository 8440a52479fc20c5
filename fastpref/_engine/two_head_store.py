"""What a scan of two heads stores, and how much of it the workspace holds.

The store is `[steps, n, step_bytes]` of bytes, where a step is `COLUMN_STEP` columns. The schedules cut it between
steps, and between rows at multiples of `ROW_STEP`. What lies within is the backend's affair, and `planes` is the usual
layout. There, x and y are each head's logits less its largest in a *tile* of columns, without the label's:

    kind          level        gap
    reverse KL    x            x − y, less its mean under p in the tile
    the others    max(x, y)    x − y

The gap is small where the heads agree, and so keeps the digits that the difference of two rounded values would lose.
The level is that of the larger probability, so both are precise wherever they matter. The reverse KL does not need q,
but its gradient grows with the gap, which therefore takes bfloat16's range. A tile's two *anchors* are what was
subtracted from the policy's logits, and from the reference's.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._common.types import DivergenceKind
from fastpref._engine.head import COLUMN_STEP, padded
from fastpref._engine.matmuls import wide
from fastpref._engine.workspace import Workspace

_ANCHORS = 8  # for tiles as narrow as 64 columns


class Planes(NamedTuple):
    level: Tensor  # [steps, n, COLUMN_STEP]
    gap: Tensor  # the same
    anchors: Tensor  # [steps, n, 8], in the wide dtype: two for each tile


def step_bytes(dtype: torch.dtype) -> int:
    """Only bfloat16 inputs store 16 bits a value: the other dtypes' gradients are held to tighter tolerances."""
    itemsize = wide(dtype).itemsize
    return 2 * COLUMN_STEP * (2 if dtype == torch.bfloat16 else itemsize) + _ANCHORS * itemsize


def planes(stored: Tensor, dtype: torch.dtype, kind: DivergenceKind) -> Planes:
    level = gap = wide(dtype)
    if dtype == torch.bfloat16:
        level, gap = torch.float16, dtype if kind == "reverse_kl" else torch.float16
    size = COLUMN_STEP * level.itemsize
    parts = stored[..., :size], stored[..., size : 2 * size], stored[..., 2 * size :]
    return Planes._make(part.view(own) for part, own in zip(parts, (level, gap, wide(dtype)), strict=True))


def as_one_head(workspace: Workspace, dtype: torch.dtype) -> Workspace:
    """The workspace that holds as many columns of one head's e. An eighth is left for chunks of the gradient."""
    return Workspace(workspace.size * 7 // 8 * COLUMN_STEP * dtype.itemsize // step_bytes(dtype))


def least_share(kind: DivergenceKind, spare: int = 2) -> float:
    """Of the columns, how many must be stored for scanning the others again to cost at most `spare` matmuls.

    JSD scans them twice, as its value needs them too.
    """
    return 1 - spare / (4 if kind == "jsd" else 2)


def stored_columns(n: int, vocab_size: int, dtype: torch.dtype, workspace: Workspace) -> int:
    """How many columns of `n` rows fit, padding included."""
    elements = as_one_head(workspace, dtype).storage // dtype.itemsize
    return min(elements // max(n, 1) // COLUMN_STEP * COLUMN_STEP, padded(vocab_size))


def store_bytes(n: int, columns: int, dtype: torch.dtype) -> int:
    return padded(columns) // COLUMN_STEP * n * step_bytes(dtype)


def as_store(buffer: Tensor, n: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A store in the flat bytes of `buffer`, for `columns` or as many as it holds."""
    steps = min(padded(columns) // COLUMN_STEP, buffer.numel() // store_bytes(max(n, 1), COLUMN_STEP, dtype))
    return buffer[: steps * n * step_bytes(dtype)].view(steps, n, step_bytes(dtype))


def steps_of(columns: slice) -> slice:
    return slice(columns.start // COLUMN_STEP, padded(columns.stop) // COLUMN_STEP)
