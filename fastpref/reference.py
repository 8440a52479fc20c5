"""Plain full-logits twins of the fused log-probs.

They build the `[..., V]` logits, in float32 or wider, and leave the gradient to autograd. Pass float64 copies of the
inputs to get the ground truth that the tests and `fastpref verify` compare with. They do not check their arguments.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Literal, TypedDict, Unpack

import torch
from torch import Tensor

from fastpref._common.types import (
    DivergenceKind,
    DivergenceLossOutput,
    LinearLossOutput,
    ReferenceHead,
    TokenDivergence,
    TokenStats,
    TopLogprobs,
)

__all__ = [
    "gather_logprobs",
    "linear_divergence_loss",
    "linear_loss",
    "logits",
    "sequence_logprobs",
    "token_divergence",
    "token_logprobs",
    "token_stats",
    "topk_logprobs",
]


class _Transform(TypedDict, total=False):
    bias: Tensor | None
    logit_scale: float
    softcap: float | None
    temperature: float


class _Options(_Transform, total=False):
    ignore_index: int
    support: Tensor | None


def logits(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """`(hidden @ weight.T + bias) * logit_scale`, then `softcap * tanh(z / softcap)`, then `/ temperature`.

    `hidden` is `[..., H]`, `weight` is `[V, H]`, `bias` is `[V]`, and the result is `[..., V]`.

    Example:
        >>> logits(torch.ones(1), torch.tensor([[1.0], [3.0]]), temperature=2)
        tensor([0.5000, 1.5000])
    """
    dtype = torch.promote_types(torch.promote_types(hidden.dtype, weight.dtype), torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        z = torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if logit_scale != 1:
        z = z * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z if temperature == 1 else z / temperature


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    support: Tensor | None = None,
    **transform: Unpack[_Transform],
) -> Tensor:
    """The twin of `fastpref.token_logprobs`, with its `hidden`, `weight`, `labels`, `ignore_index` and `support`.

    `transform` holds the options of `logits`.

    Example:
        >>> token_logprobs(torch.zeros(1, 8), torch.randn(4, 8), torch.tensor([3]))
        tensor([-1.3863])
    """
    ignored = labels.long() == ignore_index
    return _logprobs(_masked_logits(hidden, weight, ignored, transform), labels, ignored, support)


def token_stats(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    support: Tensor | None = None,
    **transform: Unpack[_Transform],
) -> TokenStats:
    """The twin of `fastpref.token_stats`, with the arguments of `token_logprobs`.

    Example:
        >>> token_stats(torch.zeros(1, 8), torch.randn(4, 8), torch.tensor([3])).entropy
        tensor([1.3863])
    """
    ignored = labels.long() == ignore_index
    z = _masked_logits(hidden, weight, ignored, transform)
    log_p = z.log_softmax(-1)
    stats = (
        -(log_p.exp() * log_p.masked_fill(log_p == -torch.inf, 0)).sum(-1),
        _at(z, labels, ignored) >= z.amax(-1),
        z.detach().mean(-1),
        (2 * log_p.detach()).logsumexp(-1),
    )
    return TokenStats(_logprobs(z, labels, ignored, support), *(stat.masked_fill(ignored, 0) for stat in stats))


def gather_logprobs(
    hidden: Tensor, weight: Tensor, ids: Tensor, *, ignore_index: int = -100, **transform: Unpack[_Transform]
) -> Tensor:
    """The twin of `fastpref.gather_logprobs`, with its `hidden`, `weight`, `ids` and `ignore_index`.

    `transform` holds the options of `logits`.

    Example:
        >>> gather_logprobs(torch.zeros(1, 8), torch.randn(4, 8), torch.tensor([[3, -1]]))
        tensor([[-1.3863,  0.0000]])
    """
    padding = (ids.long() == -1) | (ids.long() == ignore_index)
    log_p = _masked_logits(hidden, weight, padding.all(-1), transform).log_softmax(-1)
    return log_p.gather(-1, ids.long().masked_fill(padding, 0)).masked_fill(padding, 0)


def sequence_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    reduction: Literal["sum", "mean"] = "sum",
    cu_seqlens: Tensor | None = None,
    **options: Unpack[_Options],
) -> Tensor:
    """The twin of `fastpref.sequence_logprobs`: its `reduction` and `cu_seqlens`, and the rest of `token_logprobs`.

    Example:
        >>> sequence_logprobs(torch.zeros(1, 2, 8), torch.randn(4, 8), torch.tensor([[3, 0]]))
        tensor([-2.7726])
    """
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', got {reduction!r}.")

    def per_sequence(values: Tensor) -> Tensor:
        if cu_seqlens is None:
            return values.sum(-1)
        return torch.stack([values.flatten()[start:stop].sum() for start, stop in pairwise(cu_seqlens.tolist())])

    sums = per_sequence(token_logprobs(hidden, weight, labels, **options))
    scored = labels.long() != options.get("ignore_index", -100)
    return sums if reduction == "sum" else sums / per_sequence(scored).clamp(min=1)


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss_fn: Callable[..., Tensor],
    *,
    units: Tensor | None = None,
    entropy: bool = False,
    **options: Unpack[_Options],
) -> LinearLossOutput:
    """The twin of `fastpref.linear_loss`: its `loss_fn` and `entropy`, and the rest of `token_logprobs`.

    `units` is a hint for speed, and has no effect here.

    Example:
        >>> linear_loss(torch.zeros(2, 8), torch.randn(4, 8), torch.tensor([3, 0]), torch.mean).loss
        tensor(-1.3863)
    """
    if not entropy:
        logprobs = token_logprobs(hidden, weight, labels, **options)
        return LinearLossOutput(loss_fn(logprobs.clone()), logprobs, None)
    stats = token_stats(hidden, weight, labels, **options)
    return LinearLossOutput(loss_fn(stats.logprobs.clone(), stats.entropy.clone()), stats.logprobs, stats.entropy)


def topk_logprobs(
    hidden: Tensor, weight: Tensor, k: int, *, mask: Tensor | None = None, **transform: Unpack[_Transform]
) -> TopLogprobs:
    """The twin of `fastpref.topk_logprobs`, with its `hidden`, `weight`, `k` and `mask`.

    `transform` holds the options of `logits`.

    Example:
        >>> topk_logprobs(torch.ones(1), torch.tensor([[0.0], [2.0], [0.0]]), 2).ids
        tensor([1, 0])
    """
    ignored = hidden.new_zeros(hidden.shape[:-1], dtype=torch.bool) if mask is None else mask == 0
    z = _masked_logits(hidden, weight, ignored, transform).detach()
    ids = z.sort(descending=True, stable=True).indices[..., :k]
    logprobs = z.log_softmax(-1).gather(-1, ids)
    return TopLogprobs(logprobs.masked_fill(ignored[..., None], 0), ids.masked_fill(ignored[..., None], -1))


def token_divergence(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ref: ReferenceHead,
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    ignore_index: int = -100,
    **transform: Unpack[_Transform],
) -> TokenDivergence:
    """The twin of `fastpref.token_divergence`, with its `hidden`, `weight`, `labels`, `ref`, `kind` and `beta`.

    `ignore_index` marks the labels to skip, and `transform` holds the options of `logits`.

    Example:
        >>> hidden, weight = torch.ones(1, 1), torch.tensor([[0.0], [1.0]])
        >>> token_divergence(hidden, weight, torch.tensor([0]), ReferenceHead(hidden, -weight)).divergence
        tensor([0.4621])
    """
    ignored = labels.long() == ignore_index
    own: _Transform = {**transform, "bias": ref.bias, "logit_scale": ref.logit_scale, "softcap": ref.softcap}
    dtype = reduce(torch.promote_types, (each.dtype for each in (hidden, weight, ref.hidden, ref.weight)))
    log_p = _masked_logits(hidden.to(dtype), weight, ignored, transform).log_softmax(-1)
    log_q = _masked_logits(ref.hidden.to(dtype), ref.weight, ignored, own).detach().log_softmax(-1)
    if kind == "jsd":
        lowest = torch.finfo(log_p.dtype).min
        log_m = torch.logaddexp(log_q.clamp(min=lowest) + math.log(beta), log_p.clamp(min=lowest) + math.log1p(-beta))
        divergence = beta * _kl(log_q, log_m) + (1 - beta) * _kl(log_p, log_m)
    elif kind == "forward_kl":
        divergence = _kl(log_q, log_p)
    else:
        infinite = ((log_q == -math.inf) & (log_p > -math.inf)).any(-1)  # then it has no gradient
        divergence = _kl(log_p, log_q.masked_fill(log_q == -math.inf, 0)).masked_fill(infinite, math.inf)
    values = divergence, _at(log_p, labels, ignored), _at(log_q, labels, ignored), -_kl(log_p, torch.zeros_like(log_p))
    return TokenDivergence(*(each.masked_fill(ignored, 0) for each in values))


def linear_divergence_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    ref: ReferenceHead,
    loss_fn: Callable[[TokenDivergence], Tensor],
    *,
    kind: DivergenceKind = "reverse_kl",
    beta: float = 0.5,
    units: Tensor | None = None,
    ignore_index: int = -100,
    **transform: Unpack[_Transform],
) -> DivergenceLossOutput:
    """The twin of `fastpref.linear_divergence_loss`: its `loss_fn`, and the rest of `token_divergence`.

    `units` is a hint for speed, and has no effect here.

    Example:
        >>> hidden, weight = torch.ones(1, 1), torch.tensor([[0.0], [1.0]])
        >>> ref = ReferenceHead(hidden, -weight)
        >>> linear_divergence_loss(hidden, weight, torch.tensor([0]), ref, lambda t: t.divergence.mean()).loss
        tensor(0.4621)
    """
    values = token_divergence(hidden, weight, labels, ref, kind=kind, beta=beta, ignore_index=ignore_index, **transform)
    return DivergenceLossOutput(loss_fn(TokenDivergence(*(each.clone() for each in values))), *values)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """A token that p bans adds 0. One that only q bans adds infinity, even if p underflows there."""
    banned, p = log_p == -math.inf, log_p.exp()
    terms = p * (log_p.masked_fill(banned, 0) - log_q.masked_fill(banned, 0))
    return terms.masked_fill((p == 0) & ~banned & (log_q == -math.inf), math.inf).sum(-1)


def _masked_logits(hidden: Tensor, weight: Tensor, ignored: Tensor, transform: _Transform) -> Tensor:
    """The hidden states of ignored positions may hold anything, NaN included."""
    return logits(hidden.masked_fill(ignored[..., None], 0), weight, **transform)


def _logprobs(z: Tensor, labels: Tensor, ignored: Tensor, support: Tensor | None) -> Tensor:
    if support is not None:
        ids = support.long().masked_fill((support.long() < 0) | ignored[..., None], z.shape[-1])  # to a spare column
        allowed = ignored.new_zeros((*labels.shape, z.shape[-1] + 1)).scatter_(-1, ids, True)[..., :-1]
        z = z.masked_fill(~(allowed | ignored[..., None]), -torch.inf)
    return _at(z.log_softmax(-1), labels, ignored).masked_fill(ignored, 0)


def _at(values: Tensor, labels: Tensor, ignored: Tensor) -> Tensor:
    return values.gather(-1, labels.long().masked_fill(ignored, 0)[..., None]).squeeze(-1)
