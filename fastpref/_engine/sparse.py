"""Logits at K ids a token, and their gradient. Nothing here is of size n × K × H. An id of −1 is padding.

Beside a pass over the vocabulary, the ids' columns are left out of its matmuls, and their whole gradient is formed
here in float32. In distillation it is a small difference of two probabilities, which would not survive the rounding of
either to 16 bits.
"""

import torch
from torch import Tensor

from fastpref._engine.backends.protocol import Backend
from fastpref._engine.grads import Grads
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows, put_in_rows
from fastpref._engine.softmax_state import MASKED, SoftmaxState, total


def id_logprobs(head: Head, state: Tensor, ids: Tensor, raw: Tensor) -> Tensor:
    """The log-probs of `ids`, whose first column is the label, from their `raw` logits and a finished state."""
    fields = SoftmaxState.of(state)
    values = (raw - fields.shift[:, None]).mul_(head.out_scale).sub_(total(fields, head.out_scale).log_()[:, None])
    own = torch.nn.functional.logsigmoid(fields.log_odds)[:, None]
    return torch.where(ids == ids[:, :1], own, values.clamp_(max=0)).masked_fill_(ids < 0, 0)


def likeliest(head: Head, state: Tensor, raw: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """From a finished state and the candidates of `scan_top`: the log-probs and ids of the first k, in order."""
    ids, order = ids.sort()
    raw, order = raw.gather(1, order).sort(descending=True, stable=True)
    raw, fields = raw[:, :k], SoftmaxState.of(state)
    above = (raw.masked_fill(raw <= MASKED, -torch.inf) - fields.shift[:, None]).mul_(head.out_scale)
    return above.sub_(total(fields, head.out_scale).log_()[:, None]).clamp_(max=0), ids.gather(1, order[:, :k])


def id_logit_grads(
    head: Head, state: Tensor, terms: Tensor, ids: Tensor, raw: Tensor, grad_ids: Tensor | None
) -> Tensor:
    """What each of `ids` adds to the gradient of its column of the product, before a softcap's derivative.

    `terms` treats the gradients of all the ids as the label's, so each id's own share moves from there to its column.
    """
    a, b, c = terms.split(1, 1)
    above = (raw - SoftmaxState.of(state).shift[:, None]).clamp_(min=MASKED)
    values = (above * head.out_scale).exp_().mul_(above.mul_(b).add_(a)).masked_fill_(repeats(ids), 0)
    values[:, :1] = c
    if grad_ids is not None:
        own = grad_ids.masked_fill(ids == ids[:, :1], 0).mul_(head.grad_scale)
        values.add_(own)[:, 0].sub_(own.sum(1))
    return values


def multiply_out(
    backend: Backend, head: Head, hidden: Tensor, ids: Tensor, raw: Tensor, values: Tensor, grads: Grads, *, add: bool
) -> None:
    """Write or add to `grads` what follows from `values` in the columns `ids` of the product's gradient."""
    (n, count), columns = ids.shape, (ids - head.start).flatten()
    columns.masked_fill_(columns >= head.vocab_size, -1)
    values = (values if head.softcap is None else values * (1 - raw.square())).flatten()
    if grads.hidden is not None:
        offsets = torch.arange(0, n * count + 1, count, device=ids.device)
        backend.sparse_multiply_into(grads.hidden, offsets, columns, values, head.weight, add=add)
    if grads.weight is None and grads.bias is None:
        return
    columns, order = columns.int().sort(stable=True)
    offsets = torch.searchsorted(columns, torch.arange(head.vocab_size + 1, dtype=torch.int32, device=ids.device))
    transposed = offsets, order.div(count, rounding_mode="trunc"), values[order]
    if grads.weight is not None:
        backend.sparse_multiply_into(grads.weight, *transposed, hidden, add=add)
    if grads.bias is not None:
        backend.sparse_multiply_into(grads.bias[:, None], *transposed, hidden.new_ones((n, 1)), add=add)


def repeats(ids: Tensor) -> Tensor:
    """True where an id has already stood in its row."""
    ordered, order = ids.sort(dim=1, stable=True)
    again = torch.nn.functional.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
    return torch.empty_like(again).scatter_(1, order, again)


def leave_out_ids(block: Tensor, head: Head, rows: Rows) -> None:
    """Zero the columns of the rows' ids, if they have any, in a block that covers this part of the head."""
    if rows.ids is None:
        return
    columns = rows.ids - head.start
    columns.masked_fill_(columns >= head.vocab_size, -1)
    # An id outside the block repeats the write of one inside it. A row with none rewrites its first entry unchanged.
    inside = columns.amax(1, keepdim=True)
    values = block[:, :1].masked_fill(inside >= 0, 0)
    put_in_rows(block, torch.where(columns < 0, inside.clamp(min=0), columns), values)
