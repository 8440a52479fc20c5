"""The online softmax of two heads at once, and the divergences and gradient terms that follow from it.

p is the policy and q the reference. Over a set of columns, x and y are their logits less the largest of each there,
so e = exp(x) and e' = exp(y) are at most 1. δ = log p − log q. Logits are raised to `MASKED`, so these are finite.

When the heads nearly agree, a divergence is far smaller than the rounding of either log-sum-exp. So x − y and e − e'
are summed as differences, and each sum's error is relative to how far apart the heads are.
"""

import math
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from fastpref._common.types import DivergenceKind
from fastpref._engine.grads import GradOutputs
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.softmax_state import MASKED

KINDS: tuple[DivergenceKind, ...] = get_args(DivergenceKind)
COARSE = 1024.0  # float32 rounds a larger logit too far for the rounded value to anchor its exponential


class TwoHeads(NamedTuple):
    policy: Head
    ref: Head
    kind: DivergenceKind
    beta: float  # the reference's share of JSD's mixture

    def part(self, columns: slice) -> "TwoHeads":
        return self._replace(policy=self.policy.part(columns), ref=self.ref.part(columns))


class Sums(NamedTuple):
    """Views of the columns of an `[..., SUMS]` table, which describes a set of columns of the vocabulary."""

    top: Tensor  # the policy's largest logit; `MASKED` if the set is empty
    ref_top: Tensor
    sumexp: Tensor  # Σ e
    ref_sumexp: Tensor  # Σ e'
    moment: Tensor  # Σ e · x
    excess: Tensor  # Σ (e − e')
    gap: Tensor  # Σ e · (x − y), or for the forward KL Σ e' · (x − y). JSD does not read it.

    @classmethod
    def of(cls, table: Tensor) -> "Sums":
        return cls(*table.unbind(-1))


class DivergenceState(NamedTuple):
    """Views of the columns of an `[n, STATE_FIELDS]` table, for the whole vocabulary. Backends read the first four."""

    top: Tensor
    ref_top: Tensor
    log_total: Tensor  # log Σ e, so log p = x − log_total
    log_ratio: Tensor  # log(Σ e / Σ e'), so δ = x − y − log_ratio
    label: Tensor  # the label's logit
    label_gap: Tensor  # the label's δ
    mean: Tensor  # Σ ψ, as in `gradient_terms`
    logprobs: Tensor
    entropy: Tensor
    divergence: Tensor
    ref_logprobs: Tensor

    @classmethod
    def of(cls, table: Tensor) -> "DivergenceState":
        return cls(*table.unbind(-1))


SUMS, STATE_FIELDS = len(Sums._fields), len(DivergenceState._fields)
RESULTS = slice(DivergenceState._fields.index("logprobs"), STATE_FIELDS)
"""The columns that a caller gets. The first three are differentiable, in the order of `GradOutputs`."""


def empty_sums(hidden: Tensor) -> Tensor:
    table = hidden.new_zeros((hidden.shape[0], SUMS), dtype=wide(hidden.dtype))
    table[:, :2] = MASKED
    return table


def anchored(logits: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """In place, the logits less their largest in the last dimension, and that. Only then are they rounded."""
    top = logits.amax(-1, keepdim=True)
    anchor = top.to(dtype)
    if logits.dtype != dtype:
        top = torch.where(top.abs() < COARSE, anchor, top)
    return logits.sub_(top).to(dtype), anchor


def exp_difference(x: Tensor, y: Tensor, gap: Tensor | None = None) -> Tensor:
    """exp(x) − exp(y), to the precision of their `gap`, x − y."""
    gap = x - y if gap is None else gap
    return gap.abs().neg_().expm1_().mul_(torch.maximum(x, y).exp_()).copysign_(gap)


def merged(parts: Tensor, kind: DivergenceKind) -> Tensor:
    """From the `[n, parts, SUMS]` of disjoint sets of columns, the `[n, SUMS]` of their union."""
    each = Sums.of(parts)
    top, ref_top = each.top.amax(1), each.ref_top.amax(1)
    x, y = each.top - top[:, None], each.ref_top - ref_top[:, None]
    factor, ref_factor = x.exp(), y.exp()
    sumexp, ref_sumexp = factor * each.sumexp, ref_factor * each.ref_sumexp
    moment = factor * each.moment + sumexp * x
    excess = factor * each.excess + exp_difference(x, y) * each.ref_sumexp
    weight, mass = (ref_factor, ref_sumexp) if kind == "forward_kl" else (factor, sumexp)
    sums = torch.stack([sumexp, ref_sumexp, moment, excess, weight * each.gap + mass * (x - y)], 2).sum(1)
    return torch.cat([top[:, None], ref_top[:, None], sums], 1)


def finished(labels: Tensor, others: Tensor, kind: DivergenceKind) -> Tensor:
    """The state, from the `[n, 2]` logits of the labels and the sums of every other column. JSD still lacks its value.

    As with one head, leaving the label out of the sums keeps the digits of a log-prob near 0.
    """
    logprobs = torch.nn.functional.logsigmoid((labels - others[:, :2]).to(others.dtype) - others[:, 2:4].log())
    rest, labels = (each[..., 0] for each in anchored(labels.clamp(min=MASKED)[..., None], others.dtype))
    gap = rest[:, :1] - rest[:, 1:]  # what float32 left of wider logits is so small that each sum is linear in it
    own = torch.cat([labels, rest + 1, rest[:, :1], gap, gap], 1)
    sums = Sums.of(merged(torch.stack([own, others], 1), kind))
    log_total, share = sums.sumexp.log(), sums.excess / sums.ref_sumexp
    log_ratio = torch.where(share.abs() < 0.5, share.log1p(), log_total - sums.ref_sumexp.log())
    label_gap = (labels[:, 0] - sums.top) - (labels[:, 1] - sums.ref_top) + gap[:, 0] - log_ratio
    if kind == "forward_kl":
        mean, divergence = torch.zeros_like(share), log_ratio - sums.gap / sums.ref_sumexp
    else:
        mean = divergence = sums.gap / sums.sumexp - log_ratio
    results = logprobs[:, 0], log_total - sums.moment / sums.sumexp, divergence.clamp(min=0), logprobs[:, 1]
    return torch.stack([sums.top, sums.ref_top, log_total, log_ratio, labels[:, 0], label_gap, mean, *results], 1)


def unshared_bans(heads: TwoHeads) -> Tensor | None:
    """Whether the KL is infinite: its second distribution bans a token that its first allows. None if it cannot be.

    The sums cannot tell, because that token's probability may be below the range of float32.
    """
    first, second = (heads.ref, heads.policy) if heads.kind == "forward_kl" else (heads.policy, heads.ref)
    if heads.kind == "jsd" or second.bias is None or second.softcap is not None:
        return None
    banned = second.bias == -math.inf
    return (banned if first.bias is None or first.softcap is not None else banned & (first.bias > -math.inf)).any()


def mixture_terms(log_p: Tensor, log_q: Tensor, gap: Tensor, beta: float) -> tuple[Tensor, Tensor, Tensor]:
    """Of columns whose δ is `gap`: their terms of JSD, p · log(p / m), and p, where m = β · q + (1 − β) · p.

    All come from the larger probability and δ, so that what cancels between p and q cancels exactly.
    """
    larger, lag = torch.maximum(log_p, log_q).exp_(), gap.abs().neg_()
    weights = gap.new_full((), beta), gap.new_full((), 1 - beta)
    share, ratio = torch.where(gap > 0, *weights), lag.exp()  # the smaller one's in m, and it over the larger
    shortfall, mixture = lag.expm1().mul_(share), torch.where(gap > 0, *weights[::-1]).addcmul_(share, ratio)
    log_mixture = torch.where(shortfall > -0.5, shortfall.log1p(), mixture.log())  # log(m / larger)
    value = share.mul_(ratio).mul_(lag).addcmul_(mixture, log_mixture, value=-1).mul_(larger)
    p = ratio.masked_fill_(gap > 0, 1).mul_(larger)
    return value, gap.clamp(max=0).sub_(log_mixture).mul_(p), p


def finish_mixture(table: Tensor, others: Tensor, beta: float) -> None:
    """Complete JSD's state from the `[n, 3]` sums of the `mixture_terms` of every column but the label's.

    Σ ψ is divided by the Σ p of the same rounded values, so that a row of the gradient still sums to 0.
    """
    state = DivergenceState.of(table)
    own = mixture_terms(*_label_logprobs(state), state.label_gap, beta)
    value, mean, mass = (torch.stack(own, 1) + others).unbind(1)
    state.divergence.copy_(value.clamp(min=0))
    state.mean.copy_(mean / mass)


def direction(log_p: Tensor, log_q: Tensor, gap: Tensor, heads: TwoHeads) -> Tensor:
    """ψ: p · δ for the reverse KL, p − q for the forward KL, and p · log(p / m) for JSD."""
    if heads.kind == "jsd":
        return mixture_terms(log_p, log_q, gap, heads.beta)[1]
    return exp_difference(log_p, log_q, gap) if heads.kind == "forward_kl" else log_p.exp().mul_(gap)


def gradient_terms(heads: TwoHeads, table: Tensor, grad_output: GradOutputs) -> Tensor:
    """`[n, 4]` of (a, b, w, c): the product's gradient is p · (a + b · log p) + w · ψ, and c in the label's column.

    A divergence's gradient by a logit is ψ − p · Σ ψ, times 1 − β for JSD. An infinite reverse KL has none. A softcap
    multiplies every column by 1 − raw², which c already includes.
    """
    state, head = DivergenceState.of(table), heads.policy
    grad_logprobs, grad_entropy, weight = (torch.zeros_like(state.top) if g is None else g for g in grad_output)
    if heads.kind == "jsd":
        weight = weight * (1 - heads.beta)
    elif heads.kind == "reverse_kl":
        weight = weight.masked_fill(state.divergence == math.inf, 0)
    log_p, log_q = _label_logprobs(state)
    shared = -(grad_entropy * state.entropy + weight * state.mean)
    own = log_p.exp() * (shared - grad_entropy * log_p) - grad_logprobs * state.logprobs.expm1()
    own += weight * direction(log_p, log_q, state.label_gap, heads)
    if head.softcap is not None:
        own *= 1 - (state.label / head.out_scale).square()
    return torch.stack([shared - grad_logprobs, -grad_entropy, weight, own], 1).mul_(head.grad_scale)


def _label_logprobs(state: DivergenceState) -> tuple[Tensor, Tensor]:
    return state.logprobs.clamp(min=MASKED), state.ref_logprobs.clamp(min=MASKED)
