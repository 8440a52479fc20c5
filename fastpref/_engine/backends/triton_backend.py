"""The `Backend` steps on the Triton kernels."""

import math

from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.matmuls import multiply_into
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, HEADROOM, SoftmaxState
from fastpref._engine.workspace import MIB, cut_evenly
from fastpref.kernels import label_logits, merge
from fastpref.kernels import logit_grads as grads_kernel
from fastpref.kernels import scan as scan_kernel
from fastpref.kernels.operands import Operands, StateLayout
from fastpref.kernels.scale_rows import scale_rows
from fastpref.kernels.settings import chip_of

__all__ = ["CHUNK_BYTES", "logit_grads", "multiply_into", "scale_rows", "scan", "start_state"]

LAYOUT = StateLayout(FIELDS, HEADROOM, **{name: position for position, name in enumerate(SoftmaxState._fields)})
CHUNK_BYTES = 320 * MIB  # wider chunks would save only launches
_MOST_PARTIALS = 40 * MIB  # by then a launch runs for milliseconds, and a longer one gains nothing


def start_state(head: Head, rows: Rows) -> Tensor:
    return label_logits.start_state(_operands(head, rows), LAYOUT)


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
    row_bytes = 4 * math.prod(scan_kernel.partials_shape(head.vocab_size, 1, tile, stats=stats))
    blocks = cut_evenly(rows.n, max(min(scratch_bytes, _MOST_PARTIALS) // row_bytes, tile.block_m))
    for block in blocks:
        operands = _operands(head, rows.part(block))
        own, out, sums = (t if t is None or len(blocks) == 1 else t[block] for t in (state, stored, summed))
        assert own is not None
        partials = scan_kernel.scan(operands, own, LAYOUT, out, tile, stats=stats)
        merge.merge(operands, partials, own, LAYOUT, out, sums, tile)
        del partials  # before the next block allocates its own


def logit_grads(
    head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
) -> None:
    grads_kernel.logit_grads(_operands(head, rows), state, LAYOUT, terms, out, entropy=entropy)


def _operands(head: Head, rows: Rows) -> Operands:
    return Operands(rows.hidden, rows.labels, head.weight, head.bias, head.start, head.out_scale, head.tanh_scale)
