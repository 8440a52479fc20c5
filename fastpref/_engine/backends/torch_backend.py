"""The `Backend` steps in plain PyTorch, on any device. Blocks of float32 logits stand in for the kernels' tiles."""

import math

import torch
from torch import Tensor

from fastpref._engine.backends.torch_sparse import gather_logits, sparse_multiply_into
from fastpref._engine.head import Head
from fastpref._engine.matmuls import multiply_into, product, wide
from fastpref._engine.rows import Rows, put_in_rows
from fastpref._engine.softmax_state import (
    FIELDS,
    MASKED,
    SoftmaxState,
    gradient_terms,
    label_entry,
    settle,
    update_shift,
    write_logprobs,
    write_stats,
)
from fastpref._engine.workspace import MIB, cut, cut_evenly

__all__ = [
    "CHUNK_BYTES",
    "exp_to_grads",
    "gather_logits",
    "gradient_terms",
    "logit_grads",
    "multiply_into",
    "new_operand",
    "scale_rows",
    "scan",
    "sparse_multiply_into",
    "start_state",
    "write_stats",
]

CHUNK_BYTES = 320 * MIB
_BLOCKS_ALIVE = 3
_LOWEST_EXPONENT = {torch.float32: -87.0, torch.float64: -708.0}


def new_operand(like: Tensor, *shape: int) -> Tensor:
    """Zeros: a matmul of PyTorch's may read past a slice's edge and multiply that by 0, which would keep a NaN."""
    return like.new_zeros(shape)


def start_state(head: Head, rows: Rows) -> Tensor:
    table = rows.hidden.new_zeros((rows.n, FIELDS), dtype=wide(rows.hidden.dtype))
    state = SoftmaxState.of(table)
    columns, here = _label_columns(head, rows)
    for block in cut(rows.n, 128):  # a matmul, not a dot product, so that it rounds as the other logits do
        own = columns[block, 0]
        labelled = head._replace(weight=head.weight[own], bias=None if head.bias is None else head.bias[own])
        state.label[block] = _raw_logits(labelled, rows.hidden[block]).diagonal()
    state.label.masked_fill_(~here[:, 0], 0)
    torch.clamp(state.label, min=MASKED, out=state.shift)
    state.row_max.fill_(MASKED)
    return table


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
    row_blocks, column_blocks = _blocks(head, rows, scratch_bytes)
    for block in row_blocks:
        table, part = state[block], rows.part(block)
        shift = SoftmaxState.of(table).shift
        shifts = [shift.clone()]
        for columns in column_blocks:
            out = None if stored is None else stored[block, columns]
            _scan_block(head.part(columns), part, table, out, stats)
            shifts.append(shift.clone())
        if stored is not None and (shift.device.type != "cpu" or not torch.equal(shifts[0], shift)):
            factors = (torch.stack(shifts) - shift).mul_(head.out_scale).exp_()[..., None]
            for columns, factor in zip(column_blocks[:-1], factors[1:], strict=False):
                stored[block, columns] *= factor
            if summed is not None:
                summed[block] *= factors[0]
    settle(state, head.out_scale)
    if logprobs is not None:
        write_logprobs(state, logprobs, rows.slots)
    if stored is not None and summed is None:
        _put_at_labels(stored, head, rows, label_entry(SoftmaxState.of(state), head)[:, None])


def logit_grads(
    head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
) -> None:
    row_blocks, column_blocks = _blocks(head, rows, scratch_bytes)
    for block in row_blocks:
        part, shift = rows.part(block), SoftmaxState.of(state[block]).shift[:, None]
        a, b, c = terms[block].split(1, 1)
        for columns in column_blocks:
            above = _raw_logits(head.part(columns), part.hidden)
            bend = None if head.softcap is None else above.square().neg_().add_(1)
            above.sub_(shift)
            grad = _exp(above, head.out_scale, in_place=not entropy)
            grad.mul_(above.clamp_(min=MASKED).mul_(b).add_(a) if entropy else a)
            _put_at_labels(grad, head.part(columns), part, c)
            out[block, columns] = grad if bend is None else grad.mul_(bend)


def exp_to_grads(head: Head, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor) -> None:
    fields, rounding = SoftmaxState.of(state), torch.finfo(stored.dtype).eps / 2
    tops = ((fields.row_max - fields.shift) * head.out_scale).clamp_(min=MASKED)[:, None]
    # The wide blocks take a 32nd of the memory that holds e, which is a backend's share of the workspace.
    elements = stored.untyped_storage().nbytes() // (32 * _BLOCKS_ALIVE * terms.dtype.itemsize)
    elements = max(min(elements, 2**17) if stored.is_cpu else elements, 2**13)
    for block in cut(stored.shape[0], max(elements // stored.shape[1], 1)):
        top, (a, b, c) = tops[block], terms[block].split(1, 1)
        for columns in cut(stored.shape[1], elements):
            e = stored[block, columns].to(terms.dtype)
            x = e.clamp(min=torch.finfo(e.dtype).tiny).log_()
            torch.where(x > top - rounding, top, x, out=x)
            out[block, columns] = torch.where(e < 0, c, x.mul_(b / head.out_scale).add_(a).mul_(e), out=x)


def scale_rows(source: Tensor, factors: Tensor, out: Tensor, index: Tensor | None = None) -> None:
    for block in cut(source.shape[0], 1024):  # PyTorch widens a whole operand before it multiplies
        scaled = (source[block] * factors[block, None]).to(out.dtype)
        out[block if index is None else index[block]] = scaled


def _scan_block(head: Head, rows: Rows, table: Tensor, out: Tensor | None, stats: bool) -> None:
    state, raw = SoftmaxState.of(table), _raw_logits(head, rows.hidden)
    bend = None if out is None or head.softcap is None else raw.square().neg_().add_(1)
    if stats:
        state.raw_sum.add_(raw.sum(1))
    _put_at_labels(raw, head, rows, raw.new_full((1, 1), MASKED))
    update_shift(table, raw.amax(1), head.out_scale)
    above = raw.sub_(state.shift[:, None])
    e = _exp(above, head.out_scale, in_place=not stats)
    state.sumexp_others.add_(e.sum(1))
    if stats:
        state.moment.add_(above.clamp_(min=MASKED).mul_(e).sum(1))
        state.squares.add_(torch.square(e, out=above).sum(1))
    if out is not None:
        out.copy_(e if bend is None else e.mul_(bend))


def _raw_logits(head: Head, hidden: Tensor) -> Tensor:
    raw = product(hidden, head.weight.T)
    if head.bias is not None:
        raw.add_(head.bias)
    return raw if head.tanh_scale is None else raw.mul_(head.tanh_scale).tanh_()


def _exp(above: Tensor, out_scale: float, *, in_place: bool) -> Tensor:
    """exp(out_scale · above), with 0 in place of subnormal results: a CPU multiplies those a hundred times slower."""
    x = (above if out_scale == 1 else above.mul_(out_scale)) if in_place else above * out_scale
    return torch.threshold_(x, _LOWEST_EXPONENT[x.dtype], -math.inf).exp_()


def _label_columns(head: Head, rows: Rows) -> tuple[Tensor, Tensor]:
    """`[n, 1]` each: the nearest column to each label in this part of the head, and whether it is the label's."""
    columns = rows.labels[:, None] - head.start
    nearest = columns.clamp(0, head.vocab_size - 1)
    return nearest, nearest == columns


def _put_at_labels(block: Tensor, head: Head, rows: Rows, values: Tensor) -> None:
    columns, here = _label_columns(head, rows)
    put_in_rows(block, columns, torch.where(here, values.to(block.dtype), block.gather(1, columns)))


def _blocks(head: Head, rows: Rows, scratch_bytes: int) -> tuple[list[slice], list[slice]]:
    """A CPU wants blocks that stay in its cache, and a GPU wants few launches."""
    most = 2**20 if rows.hidden.device.type == "cpu" else 2**25
    elements = max(min(scratch_bytes // (_BLOCKS_ALIVE * wide(rows.hidden.dtype).itemsize), most), 2**13)
    row_blocks = cut_evenly(rows.n, math.isqrt(elements))
    return row_blocks, cut(head.vocab_size, elements // row_blocks[0].stop)
