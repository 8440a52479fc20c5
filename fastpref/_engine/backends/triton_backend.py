"""The `Backend` steps on the Triton kernels."""

import math

from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.matmuls import multiply_into
from fastpref._engine.rows import Rows
from fastpref._engine.workspace import MIB, cut_evenly
from fastpref.kernels import label_logits, merge
from fastpref.kernels import logit_grads as grads_kernel
from fastpref.kernels import scan as scan_kernel
from fastpref.kernels.scale_rows import scale_rows
from fastpref.kernels.settings import chip_of

__all__ = ["CHUNK_BYTES", "logit_grads", "multiply_into", "scale_rows", "scan", "start_state"]

CHUNK_BYTES = 320 * MIB  # wider chunks would save only launches
_MOST_PARTIALS = 40 * MIB  # by then a launch runs for milliseconds, and a longer one gains nothing


def start_state(head: Head, rows: Rows) -> Tensor:
    return label_logits.start_state(head, rows.hidden, rows.labels)


def scan(
    head: Head,
    rows: Rows,
    state: Tensor,
    *,
    stats: bool,
    scratch_bytes: int,
    stored: Tensor | None = None,
    summed: Tensor | None = None,
) -> None:
    tile = chip_of(state.device).tile(rows.hidden.dtype, storing=stored is not None)
    row_bytes = 4 * math.prod(scan_kernel.partials_shape(head, 1, tile, stats=stats))
    blocks = cut_evenly(rows.n, max(min(scratch_bytes, _MOST_PARTIALS) // row_bytes, tile.block_m))
    for block in blocks:
        part = rows.part(block)
        own, out, sums = (t if t is None or len(blocks) == 1 else t[block] for t in (state, stored, summed))
        assert own is not None
        partials = scan_kernel.scan(head, part.hidden, part.labels, own, out, tile, stats=stats)
        merge.merge(head, partials, part.labels, own, out, sums, tile)
        del partials  # or two would be alive at once


def logit_grads(
    head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
) -> None:
    grads_kernel.logit_grads(head, rows.hidden, rows.labels, state, terms, out, entropy=entropy)
