"""The `Backend` steps in plain PyTorch, on any device. Blocks of float32 logits stand in for the kernels' tiles."""

import torch
from torch import Tensor

from fastpref._engine.backends.torch_blocks import (
    BLOCKS_ALIVE,
    blocks_of,
    exp,
    label_columns,
    put_at_labels,
    raw_logits,
)
from fastpref._engine.backends.torch_sparse import gather_logits, sparse_multiply_into
from fastpref._engine.backends.torch_two_heads import divergence_grads, mixture_sums, scan_both
from fastpref._engine.head import Head
from fastpref._engine.matmuls import multiply_into, wide
from fastpref._engine.rows import Rows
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
from fastpref._engine.workspace import MIB, cut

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

CHUNK_BYTES = 320 * MIB


def new_operand(like: Tensor, *shape: int) -> Tensor:
    """Zeros: a matmul of PyTorch's may read past a slice's edge and multiply that by 0, which would keep a NaN."""
    return like.new_zeros(shape)


def as_operand(buffer: Tensor, n: int, width: int) -> Tensor:
    return buffer[: n * width].view(n, width)


def copy_rows(source: Tensor, index: Tensor, out: Tensor, targets: Tensor | None = None) -> None:
    if targets is None:
        torch.index_select(source, 0, index, out=out)
        return
    for target, row in zip(targets.tolist(), index.tolist(), strict=True):  # indexing would hold them all at once
        out[target] = source[row]


def start_state(head: Head, rows: Rows) -> Tensor:
    table = rows.hidden.new_zeros((rows.n, FIELDS), dtype=wide(rows.hidden.dtype))
    state = SoftmaxState.of(table)
    columns, here = label_columns(head, rows)
    for block in cut(rows.n, 128):  # a matmul, not a dot product, so that it rounds as the other logits do
        own = columns[block, 0]
        labelled = head._replace(weight=head.weight[own], bias=None if head.bias is None else head.bias[own])
        state.label[block] = raw_logits(labelled, rows.hidden[block]).diagonal()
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
    row_blocks, column_blocks = blocks_of(head, rows, scratch_bytes)
    for block in row_blocks:
        table, part = state[block], rows.part(block)
        shift = SoftmaxState.of(table).shift
        shifts = [shift.clone()]
        for columns in column_blocks:
            out = None if stored is None else stored[block, columns]
            _scan_block(chunk := head.part(columns), part, raw_logits(chunk, part.hidden), table, out, stats)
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
        put_at_labels(stored, head, rows, label_entry(SoftmaxState.of(state), head)[:, None])


def scan_top(head: Head, rows: Rows, state: Tensor, k: int, *, scratch_bytes: int) -> tuple[Tensor, Tensor]:
    row_blocks, column_blocks = blocks_of(head, rows, scratch_bytes // 2)
    values, ids = state.new_empty((rows.n, k)), rows.labels.new_empty((rows.n, k))
    for block in row_blocks:
        part, best, best_ids = rows.part(block), values[block, :0], ids[block, :0]
        for columns in column_blocks:
            raw = raw_logits(chunk := head.part(columns), part.hidden)
            own = torch.arange(chunk.start, chunk.start + chunk.vocab_size, device=raw.device).expand_as(raw)
            kept = _first_largest(raw, k)
            best, best_ids = torch.cat([best, raw.gather(1, kept)], 1), torch.cat([best_ids, own.gather(1, kept)], 1)
            kept = _first_largest(best, k)
            best, best_ids = best.gather(1, kept), best_ids.gather(1, kept)
            _scan_block(chunk, part, raw, state[block], None, stats=False)
        values[block], ids[block] = best, best_ids
    settle(state, head.out_scale)
    return values, ids


def logit_grads(
    head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
) -> None:
    row_blocks, column_blocks = blocks_of(head, rows, scratch_bytes)
    for block in row_blocks:
        part, shift = rows.part(block), SoftmaxState.of(state[block]).shift[:, None]
        a, b, c = terms[block].split(1, 1)
        for columns in column_blocks:
            above = raw_logits(head.part(columns), part.hidden)
            bend = None if head.softcap is None else above.square().neg_().add_(1)
            above.sub_(shift)
            grad = exp(above, head.out_scale, in_place=not entropy)
            grad.mul_(above.clamp_(min=MASKED).mul_(b).add_(a) if entropy else a)
            put_at_labels(grad, head.part(columns), part, c)
            out[block, columns] = grad if bend is None else grad.mul_(bend)


def exp_to_grads(head: Head, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor) -> None:
    fields, rounding = SoftmaxState.of(state), torch.finfo(stored.dtype).eps / 2
    tops = ((fields.row_max - fields.shift) * head.out_scale).clamp_(min=MASKED)[:, None]
    # The wide blocks take a 32nd of the memory that holds e, which is a backend's share of the workspace.
    elements = stored.untyped_storage().nbytes() // (32 * BLOCKS_ALIVE * terms.dtype.itemsize)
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


def _first_largest(values: Tensor, k: int) -> Tensor:
    """The increasing places of each row's k largest values. Of equal ones `topk` takes any, and this the first."""
    largest, where = values.topk(min(k, values.shape[1]))
    last = largest[:, -1:]
    ties = largest == last
    first = torch.searchsorted((values == last).cumsum(1, dtype=torch.int32), ties.cumsum(1, dtype=torch.int32))
    return torch.where(ties, first, where).sort().values


def _scan_block(head: Head, rows: Rows, raw: Tensor, table: Tensor, out: Tensor | None, stats: bool) -> None:
    state = SoftmaxState.of(table)
    bend = None if out is None or head.softcap is None else raw.square().neg_().add_(1)
    if stats:
        state.raw_sum.add_(raw.sum(1))
    put_at_labels(raw, head, rows, raw.new_full((1, 1), MASKED))
    update_shift(table, raw.amax(1), head.out_scale)
    above = raw.sub_(state.shift[:, None])
    e = exp(above, head.out_scale, in_place=not stats)
    state.sumexp_others.add_(e.sum(1))
    if stats:
        state.moment.add_(above.clamp_(min=MASKED).mul_(e).sum(1))
        state.squares.add_(torch.square(e, out=above).sum(1))
    if out is not None:
        out.copy_(e if bend is None else e.mul_(bend))
