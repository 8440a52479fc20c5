"""The `Backend` steps on the Triton kernels: each hands the engine's objects to a launcher as tensors and scalars."""

import math
import warnings

from torch import Tensor

from fastpref._engine.backends.torch_backend import divergence_grads, mixture_sums, scan_both, scan_top
from fastpref._engine.head import Head
from fastpref._engine.matmuls import multiply_into
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, HEADROOM, Results, SoftmaxState
from fastpref._engine.workspace import MIB, cut_evenly
from fastpref.kernels import exp_to_grads as exp_kernel
from fastpref.kernels import gather_logits as gather_kernel
from fastpref.kernels import label_logits, merge, token_values
from fastpref.kernels import logit_grads as grads_kernel
from fastpref.kernels import scan as scan_kernel
from fastpref.kernels.logits import is_aligned, tile_for
from fastpref.kernels.operands import Operands, StateLayout
from fastpref.kernels.scale_rows import scale_rows
from fastpref.kernels.sparse_multiply import sparse_multiply_into

__all__ = [
    "CHUNK_BYTES",
    "divergence_grads",
    "exp_to_grads",
    "gather_logits",
    "gradient_terms",
    "logit_grads",
    "mixture_sums",
    "multiply_into",
    "new_operand",
    "scale_rows",
    "scan",
    "scan_both",
    "scan_top",
    "sparse_multiply_into",
    "start_state",
    "write_stats",
]

LAYOUT = StateLayout(FIELDS, HEADROOM, **{name: position for position, name in enumerate(SoftmaxState._fields)})
CHUNK_BYTES = 320 * MIB  # wider chunks would save only launches
_MOST_PARTIALS = 40 * MIB  # by then a launch runs for milliseconds, and a longer one gains nothing
_LARGE_WEIGHT = 2**22  # elements; a smaller head takes no time to speak of, however it is laid out


def new_operand(like: Tensor, *shape: int) -> Tensor:
    """cuBLAS reads only its operands. The interpreter uses a CPU's matmuls, which may read past them."""
    return like.new_empty(shape) if like.is_cuda else like.new_zeros(shape)


def start_state(head: Head, rows: Rows) -> Tensor:
    if head.weight.numel() >= _LARGE_WEIGHT and not is_aligned(head.weight):
        # A copy is left to the caller, because it could be larger than the whole workspace.
        warnings.warn(
            "The rows of weight are not contiguous and aligned to 16 bytes, so the kernels cannot load them ahead and "
            "will be slow. Pass weight.clone(memory_format=torch.contiguous_format), with H a multiple of 8.",
            stacklevel=1,
        )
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
    logprobs: Tensor | None = None,
) -> None:
    tile = tile_for(_operands(head, rows), storing=stored is not None, stats=stats)
    row_bytes = 4 * math.prod(scan_kernel.partials_shape(head.vocab_size, 1, tile, stats=stats))
    blocks = cut_evenly(rows.n, max(min(scratch_bytes, _MOST_PARTIALS) // row_bytes, tile.block_m))
    for block in blocks:
        operands = _operands(head, part := rows.part(block))
        own, out, sums = (t if t is None or len(blocks) == 1 else t[block] for t in (state, stored, summed))
        assert own is not None
        partials = scan_kernel.scan(operands, own, LAYOUT, out, tile, stats=stats)
        merge.merge(operands, partials, own, LAYOUT, out, sums, rows.output_for(block, logprobs), part.slots, tile)
        del partials  # before the next block allocates its own


def write_stats(head: Head, state: Tensor, vocab_size: int, out: Results, index: Tensor | None) -> None:
    token_values.write_stats(
        state, LAYOUT, index, out.entropy, out.others, out_scale=head.out_scale, vocab_size=vocab_size
    )


def gradient_terms(head: Head, state: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> Tensor:
    return token_values.gradient_terms(
        state, LAYOUT, grad_logprobs, grad_entropy, out_scale=head.out_scale, grad_scale=head.grad_scale
    )


def logit_grads(
    head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
) -> None:
    grads_kernel.logit_grads(_operands(head, rows), state, LAYOUT, terms, out, entropy=entropy)


def exp_to_grads(head: Head, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor) -> None:
    exp_kernel.exp_to_grads(stored, out, state, LAYOUT, terms, out_scale=head.out_scale)


def gather_logits(head: Head, hidden: Tensor, ids: Tensor) -> Tensor:
    return gather_kernel.gather_logits(
        hidden, head.weight, head.bias, ids, start=head.start, tanh_scale=head.tanh_scale
    )


def _operands(head: Head, rows: Rows) -> Operands:
    return Operands(rows.hidden, rows.labels, head.weight, head.bias, head.start, head.out_scale, head.tanh_scale)
