"""The online softmax of each token, and the statistics and gradient terms that follow from it.

A row sums e = exp(x) over every column but the label's, where x = out_scale · (raw − shift). Leaving the label out
keeps a log-prob of −1e-12 exact. The shift is the label's own raw logit, which is known before the scan, so stored
values of e are final as they are written. Only a row with a logit far above its label's moves its shift there, and is
rescaled. The log-sum-exp of a row's logits is out_scale · shift + log `total`.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide

HEADROOM = 48 * math.log(2)
"""How far a logit may exceed the shift. Sums of e² then stay finite in float32 for any vocabulary."""

MASKED = -1e30
"""The raw logit of a column that does not count. It is finite, so that e · raw is 0 and not NaN."""


class SoftmaxState(NamedTuple):
    """Views of the columns of an `[n, FIELDS]` table. The last three are filled only when statistics are asked for."""

    label: Tensor  # the label's raw logit
    row_max: Tensor  # the largest other raw logit; without statistics, the label's may count too
    shift: Tensor
    sumexp_others: Tensor  # Σ e
    log_odds: Tensor  # log(p / (1 − p)), where p is the label's probability
    moment: Tensor  # Σ e · (raw − shift)
    squares: Tensor  # Σ e²
    raw_sum: Tensor  # Σ raw, with the label's

    @classmethod
    def of(cls, table: Tensor) -> "SoftmaxState":
        return cls(*table.unbind(-1))

    def label_x(self, out_scale: float) -> Tensor:
        return (self.label - self.shift) * out_scale


FIELDS = len(SoftmaxState._fields)


class Results(NamedTuple):
    """What a finished state gives for each token. Without statistics the last two are empty."""

    logprobs: Tensor
    entropy: Tensor
    others: Tensor  # [n, 3] of is_top1, mean_logit and log_sum_sq_probs

    @classmethod
    def allocate(cls, hidden: Tensor, *, stats: bool, filled: bool) -> "Results":
        """For a whole batch. Unless every row will be `filled`, they start at 0."""
        new, size, dtype = hidden.new_empty if filled else hidden.new_zeros, hidden.shape[0], wide(hidden.dtype)
        if stats:
            return cls(new(size, dtype=dtype), new(size, dtype=dtype), new((size, 3), dtype=dtype))
        return cls(new(size, dtype=dtype), hidden.new_empty(0, dtype=dtype), hidden.new_empty((0, 3), dtype=dtype))

    @property
    def has_stats(self) -> bool:
        return self.entropy.numel() > 0


def write_logprobs(table: Tensor, out: Tensor, index: Tensor | None) -> None:
    """Write to the rows `index` of `out`, or to all of them."""
    out[slice(None) if index is None else index] = torch.nn.functional.logsigmoid(SoftmaxState.of(table).log_odds)


def write_stats(head: Head, table: Tensor, vocab_size: int, out: Results, index: Tensor | None) -> None:
    """The same for the other results. `vocab_size` is that of the whole head."""
    state, rows = SoftmaxState.of(table), slice(None) if index is None else index
    own, _, mean = _label_and_mean(state, head)
    log_total = (state.sumexp_others + (own - 1)).log1p()
    is_top1 = (state.label >= state.row_max) & (state.sumexp_others >= 0)  # a maximum skips NaN, and the sum does not
    mean_logit = state.raw_sum * (head.out_scale / vocab_size)
    log_sum_sq_probs = (state.squares + (own * own - 1)).log1p() - 2 * log_total
    out.entropy[rows] = log_total - mean
    out.others[rows] = torch.stack([is_top1.to(own.dtype), mean_logit, log_sum_sq_probs], 1)


def _label_and_mean(state: SoftmaxState, head: Head) -> tuple[Tensor, Tensor, Tensor]:
    """The label's e and x, and μ = Σ p · x. The label's x is kept finite, because a bias of −inf may ban it."""
    x = state.label_x(head.out_scale).clamp_(min=MASKED)
    own = x.exp()
    return own, x, (state.moment * head.out_scale + own * x) / (state.sumexp_others + own)


def total(state: SoftmaxState, out_scale: float) -> Tensor:
    """Σ e with the label's column: the softmax's denominator."""
    return state.label_x(out_scale).exp_().add_(state.sumexp_others)


def label_entry(state: SoftmaxState, head: Head) -> Tensor:
    """What stands in the label's column for a row of e to be −total / grad_scale times the log-prob's gradient."""
    return -state.sumexp_others if head.softcap is None else state.sumexp_others * (state.label.square() - 1)


def gradient_terms(head: Head, table: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> Tensor:
    """`[n, 3]` of (a, b, c): the gradient of the product is e · (a + b · (raw − shift)), and c in the label's column.

    A softcap multiplies both by 1 − raw². With p = e / total and μ = Σ p·x, a logit's gradient is
    grad_logprobs · (onehot − p) − grad_entropy · p · (x − μ).
    """
    state = SoftmaxState.of(table)
    share = head.grad_scale / total(state, head.out_scale)
    a, b, c = -grad_logprobs, torch.zeros_like(share), grad_logprobs * state.sumexp_others
    if grad_entropy is not None:
        own, x, mean = _label_and_mean(state, head)
        a, b, c = a + grad_entropy * mean, grad_entropy * -head.out_scale, c + grad_entropy * own * (mean - x)
    return torch.stack([a, b, c], 1).mul_(share[:, None])


def update_shift(table: Tensor, row_max: Tensor, out_scale: float) -> Tensor:
    """Let the rows know of a new `row_max`, in place. Returns the factor by which their values of e shrink."""
    state = SoftmaxState.of(table)
    torch.maximum(state.row_max, row_max, out=state.row_max)
    shift = torch.where((state.row_max - state.label) * out_scale > HEADROOM, state.row_max, state.label)
    moved = state.shift - shift
    carry = (moved * out_scale).exp()
    state.moment.addcmul_(state.sumexp_others, moved).mul_(carry)
    state.sumexp_others.mul_(carry)
    state.squares.mul_(carry * carry)
    state.shift.copy_(shift)
    return carry


def settle(table: Tensor, out_scale: float) -> None:
    """Bring `log_odds` up to date with the sums."""
    state = SoftmaxState.of(table)
    torch.sub(state.label_x(out_scale), state.sumexp_others.log(), out=state.log_odds)
