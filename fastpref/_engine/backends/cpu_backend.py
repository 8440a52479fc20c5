"""The `Backend` steps on the C++ kernels. Importing this module builds or loads them."""

import enum
import functools
import math
from typing import Any

import torch
from torch import Tensor

from fastpref._engine import softmax_state
from fastpref._engine.divergence_state import COARSE, KINDS, Sums, TwoHeads
from fastpref._engine.head import COLUMN_STEP, Head
from fastpref._engine.matmuls import has_bfloat16_instructions
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, HEADROOM, SoftmaxState
from fastpref._engine.workspace import MIB, cut_evenly
from fastpref.kernels.cpu import build

build.load(
    {
        "FASTPREF_STATE_FIELDS": ",".join(SoftmaxState._fields),
        "FASTPREF_SUMS_FIELDS": ",".join(Sums._fields),
        "FASTPREF_KINDS": ",".join(KINDS),
        "FASTPREF_HEADROOM": f"{HEADROOM}f",
        "FASTPREF_COARSE": COARSE,
        "FASTPREF_COLUMN_STEP": COLUMN_STEP,
    }
)
_kernels = torch.ops.fastpref_cpu

CHUNK_BYTES = 4 * MIB * max(torch.get_num_threads(), 2)  # so that a chunk stays in the last level of cache
_MOST_TOKENS = 2048  # likewise for the packed hidden states, which every block of the vocabulary reads

# These are a few values a token, so PyTorch is as fast.
write_stats, gradient_terms = softmax_state.write_stats, softmax_state.gradient_terms


class _Route(enum.IntEnum):
    """Which micro-kernel multiplies, as in packing.h."""

    WIDENED, TILES, DOTS = range(3)


def new_operand(like: Tensor, *shape: int) -> Tensor:
    """The kernels pad a ragged operand in memory of their own."""
    buffer = like.new_empty(math.prod(shape))
    return buffer if len(shape) == 1 else as_operand(buffer, *shape)


def as_operand(buffer: Tensor, n: int, width: int) -> Tensor:
    """Tokens lie side by side, as a tile holds them and as the weight gradient's matmul reads them."""
    return buffer[: n * width].view(width, n).T


def start_state(head: Head, rows: Rows) -> Tensor:
    state = rows.hidden.new_empty((rows.n, FIELDS), dtype=torch.float32)
    for block in cut_evenly(rows.n, _MOST_TOKENS):
        _kernels.start_states(_operands(head, rows.part(block)), state[block])
    return state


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
    for block in cut_evenly(rows.n, _MOST_TOKENS):
        outputs = (None if tensor is None else tensor[block] for tensor in (stored, summed))
        _kernels.scan(_operands(head, rows.part(block)), state[block], stats, *outputs)
    if logprobs is not None:
        softmax_state.write_logprobs(state, logprobs, rows.slots)


def scan_top(head: Head, rows: Rows, state: Tensor, k: int, *, scratch_bytes: int) -> tuple[Tensor, Tensor]:
    raw, ids = state.new_empty((rows.n, k)), rows.labels.new_empty((rows.n, k))
    heap_bytes = 8 * k * torch.get_num_threads()
    for block in cut_evenly(rows.n, min(max(scratch_bytes // heap_bytes, 64), _MOST_TOKENS)):
        _kernels.scan_top(_operands(head, rows.part(block)), state[block], raw[block], ids[block])
    return raw, ids


def scan_both(heads: TwoHeads, rows: Rows, sums: Tensor | None, stored: Tensor | None, *, scratch_bytes: int) -> None:
    for block in cut_evenly(rows.n, _MOST_TOKENS // 2):
        sides = _operands(heads.policy, part := rows.part(block)), _operands(heads.ref, part.of_reference())
        outputs = None if sums is None else sums[block], None if stored is None else stored[:, block]
        _kernels.scan_both(*sides, KINDS.index(heads.kind), *outputs)


def mixture_sums(
    heads: TwoHeads, rows: Rows, state: Tensor, stored: Tensor, sums: Tensor, *, scratch_bytes: int
) -> None:
    _kernels.mixture_sums(stored, rows.hidden.dtype, state, heads.beta, sums)


def divergence_grads(
    heads: TwoHeads, rows: Rows, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor, *, scratch_bytes: int
) -> None:
    policy = _operands(heads.policy, rows)
    _kernels.divergence_grads(policy, KINDS.index(heads.kind), heads.beta, state, terms, stored, out)


def logit_grads(
    head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
) -> None:
    for block in cut_evenly(rows.n, _MOST_TOKENS):
        _kernels.logit_grads(_operands(head, rows.part(block)), state[block], terms[block], out[block])


def exp_to_grads(head: Head, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor) -> None:
    _kernels.exp_to_grads(state, terms, head.out_scale, stored, out)


def gather_logits(head: Head, hidden: Tensor, ids: Tensor) -> Tensor:
    logits: Tensor = _kernels.gather_logits(*_head(head), hidden, ids)
    return logits


def sparse_multiply_into(
    out: Tensor, offsets: Tensor, index: Tensor, values: Tensor, dense: Tensor, *, add: bool
) -> None:
    _kernels.sparse_multiply_into(out, offsets, index.contiguous(), values.contiguous(), dense, add)


def scale_rows(source: Tensor, factors: Tensor, out: Tensor, index: Tensor | None = None) -> None:
    _kernels.scale_rows(source, factors, out, index)


def copy_rows(source: Tensor, index: Tensor, out: Tensor, targets: Tensor | None = None) -> None:
    _kernels.copy_rows(source, index, out, torch.arange(len(index), device="cpu") if targets is None else targets)


def multiply_into(out: Tensor, a: Tensor, b: Tensor, *, add: bool, scratch_bytes: int) -> None:
    _kernels.multiply_into(out, a, b, add, _route(a), scratch_bytes)


def _operands(head: Head, rows: Rows) -> tuple[Any, ...]:
    return *_head(head), rows.hidden, rows.labels, _route(rows.hidden)


def _head(head: Head) -> tuple[Any, ...]:
    return head.weight, head.bias, head.start, head.out_scale, head.tanh_scale


def _route(operand: Tensor) -> _Route:
    return _bfloat16_route() if operand.dtype == torch.bfloat16 and has_bfloat16_instructions() else _Route.WIDENED


@functools.cache
def _bfloat16_route() -> _Route:
    """oneDNN may be held below the processor's instructions, and only a call tells."""
    operand = torch.zeros(32, 32, dtype=torch.bfloat16, device="cpu")
    try:
        _kernels.multiply_into(torch.empty_like(operand), operand, operand, False, _Route.TILES, MIB)
    except RuntimeError:
        return _Route.WIDENED
    return _Route.TILES if torch.cpu._is_amx_tile_supported() else _Route.DOTS
