"""The `Backend` steps on the Triton kernels: each hands the engine's objects to a launcher as tensors and scalars."""

import math
import warnings

import torch
from torch import Tensor

from fastpref._engine.backends.torch_backend import as_operand, copy_rows
from fastpref._engine.divergence_state import TwoHeads
from fastpref._engine.head import COLUMN_STEP, Head
from fastpref._engine.matmuls import difference_dtype, multiply_into
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, HEADROOM, Results, SoftmaxState
from fastpref._engine.two_head_store import planes, steps_of
from fastpref._engine.workspace import MIB, chunk_width, cut, cut_evenly
from fastpref.kernels import divergence_grads as divergence_kernels
from fastpref.kernels import exp_to_grads as exp_kernel
from fastpref.kernels import gather_logits as gather_kernel
from fastpref.kernels import label_logits, merge, token_values, top
from fastpref.kernels import logit_grads as grads_kernel
from fastpref.kernels import scan as scan_kernel
from fastpref.kernels import scan_both as both_kernel
from fastpref.kernels.logits import is_aligned, tile_for, tile_for_both
from fastpref.kernels.operands import Operands, StateLayout, Store
from fastpref.kernels.scale_rows import scale_rows
from fastpref.kernels.sparse_multiply import sparse_multiply_into

__all__ = [
    "CHUNK_BYTES",
    "as_operand",
    "copy_rows",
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
_MOST_OFFERS = 128 * MIB  # the room for them, of which little is touched
_FIRST_COLUMNS = 1024  # of a search for the top k, in which every tile makes k offers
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


def scan_top(head: Head, rows: Rows, state: Tensor, k: int, *, scratch_bytes: int) -> tuple[Tensor, Tensor]:
    tile, budget = tile_for(_operands(head, rows), storing=True), min(scratch_bytes, _MOST_OFFERS)
    values = state.new_full((rows.n, k), -math.inf)
    ids = torch.arange(head.start, head.start + k, dtype=torch.int32, device=state.device).repeat(rows.n, 1)
    column_bytes = -(-8 * (min(k, tile.part_n) + 1) // tile.part_n)  # a tile's offers and partial sums
    blocks = cut_evenly(rows.n, max(budget // (8 * _FIRST_COLUMNS * column_bytes), tile.block_m))
    widest = chunk_width(head.vocab_size, budget, blocks[0].stop * column_bytes)
    for block in blocks:
        offers, done = top.Offers.allocate(own := state[block], widest // tile.part_n * min(k, tile.part_n)), 0
        while done < head.vocab_size:
            columns = slice(done, done := done + min(max(3 * done, _FIRST_COLUMNS), widest))
            operands = _operands(head.part(columns), rows.part(block))
            partials = scan_kernel.scan(operands, own, LAYOUT, None, tile, stats=False, offers=offers, k=k)
            merge.merge(operands, partials, own, LAYOUT, None, None, None, None, tile)
            top.keep_best(offers, values[block], ids[block])
        del offers  # before the next block allocates its own
    return values, ids.long()


def scan_both(heads: TwoHeads, rows: Rows, sums: Tensor | None, stored: Tensor | None, *, scratch_bytes: int) -> None:
    exact = rows.hidden.element_size() == 4 and difference_dtype(rows.hidden) == torch.float64
    tile = tile_for_both(*_both_operands(heads, rows), exact=exact)
    steps = min(scratch_bytes, _MOST_PARTIALS) // (rows.n * both_kernel.partial_bytes(tile)) - 1
    for columns in cut(
        heads.policy.vocab_size, heads.policy.vocab_size if sums is None else max(steps, 1) * COLUMN_STEP
    ):
        store = None if stored is None else _store(stored[steps_of(columns)], heads, rows)
        both_kernel.scan_both(*_both_operands(heads.part(columns), rows), sums, store, tile, heads.kind, exact=exact)


def mixture_sums(
    heads: TwoHeads, rows: Rows, state: Tensor, stored: Tensor, sums: Tensor, *, scratch_bytes: int
) -> None:
    sums += divergence_kernels.mixture_sums(_store(stored, heads, rows), state, heads.beta)


def divergence_grads(
    heads: TwoHeads, rows: Rows, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor, *, scratch_bytes: int
) -> None:
    policy, store = _operands(heads.policy, rows), _store(stored, heads, rows)
    divergence_kernels.divergence_grads(policy, store, state, terms, out, heads.kind, heads.beta)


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


def _both_operands(heads: TwoHeads, rows: Rows) -> tuple[Operands, Operands]:
    return _operands(heads.policy, rows), _operands(heads.ref, rows.of_reference())


def _store(stored: Tensor, heads: TwoHeads, rows: Rows) -> Store:
    return Store(*planes(stored, rows.hidden.dtype, heads.kind))
