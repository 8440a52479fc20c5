"""Blocks of wide logits, which stand in for the kernels' tiles in the PyTorch backend's steps."""

import math

import torch
from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.matmuls import product, wide
from fastpref._engine.rows import Rows, put_in_rows
from fastpref._engine.workspace import cut, cut_evenly

BLOCKS_ALIVE = 3
_LOWEST_EXPONENT = {torch.float32: -87.0, torch.float64: -708.0}


def raw_logits(head: Head, hidden: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return head.to_raw_logits_(product(hidden, head.weight.T, dtype))


def exp(above: Tensor, out_scale: float, *, in_place: bool) -> Tensor:
    """exp(out_scale · above), with 0 in place of subnormal results: a CPU multiplies those a hundred times slower."""
    x = (above if out_scale == 1 else above.mul_(out_scale)) if in_place else above * out_scale
    return torch.threshold_(x, _LOWEST_EXPONENT[x.dtype], -math.inf).exp_()


def label_columns(head: Head, rows: Rows) -> tuple[Tensor, Tensor]:
    """`[n, 1]` each: the nearest column to each label in this part of the head, and whether it is the label's."""
    columns = rows.labels[:, None] - head.start
    nearest = columns.clamp(0, head.vocab_size - 1)
    return nearest, nearest == columns


def put_at_labels(block: Tensor, head: Head, rows: Rows, values: Tensor) -> None:
    columns, here = label_columns(head, rows)
    put_in_rows(block, columns, torch.where(here, values.to(block.dtype), block.gather(1, columns)))


def blocks_of(head: Head, rows: Rows, scratch_bytes: int) -> tuple[list[slice], list[slice]]:
    """A CPU wants blocks that stay in its cache, and a GPU wants few launches."""
    most = 2**20 if rows.hidden.device.type == "cpu" else 2**25
    elements = max(min(scratch_bytes // (BLOCKS_ALIVE * wide(rows.hidden.dtype).itemsize), most), 2**13)
    row_blocks = cut_evenly(rows.n, math.isqrt(elements))
    return row_blocks, cut(head.vocab_size, elements // row_blocks[0].stop)
