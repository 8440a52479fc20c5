"""RLPR's policy update, from token log-probs."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastpref._common.checks import check_choice, check_number
from fastpref._losses.common import check_alike, token_count, widened

AGGREGATIONS = ("token-mean", "seq-mean-token-mean", "seq-mean-token-sum")
ENTROPY_COEF = 0.001


class RLPROutput(NamedTuple):
    """The loss, and detached metrics. Its three parts are aggregated as it is, before their coefficients."""

    loss: Tensor
    pg_loss: Tensor
    entropy: Tensor
    """0 if no entropy was given or computed."""
    kl: Tensor
    """0 without reference log-probs."""
    clip_fraction: Tensor
    """The share of tokens whose ratio was clipped, and which so have no policy gradient."""
    approx_kl: Tensor
    """The token mean of old minus new log-probs."""


def rlpr_loss(
    logprobs: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    mask: Tensor,
    *,
    entropy: Tensor | None = None,
    ref_logprobs: Tensor | None = None,
    clip_low: float = 0.2,
    clip_high: float = 0.27,
    entropy_coef: float = ENTROPY_COEF,
    kl_coef: float = 0.0,
    aggregation: str = "token-mean",
    max_tokens: float | None = None,
    num_tokens: float | Tensor | None = None,
) -> RLPROutput:
    """RLPR's loss (Yu et al., 2025, arXiv:2506.18254). With ρ = exp(logprobs − old) and d = ref − logprobs, it averages

        max(−A·ρ, −A·clip(ρ, 1 − clip_low, 1 + clip_high)) − entropy_coef · H + kl_coef · min(e^d − d − 1, 10).

    Tensors are `[B, T]`, and `advantages` may be `[B]`. Values where `mask` is 0 are never read. The entropy bonus
    needs `entropy`: without it, pass `entropy_coef=0`.

    Args:
        aggregation: `"token-mean"`; `"seq-mean-token-mean"`, the mean of the rows' means; or `"seq-mean-token-sum"`,
            the mean of the rows' sums, divided by `max_tokens` (T by default). Empty rows are not counted.
        num_tokens: divides a token mean in place of this batch's count, so that micro-batches and ranks add up.

    Example:
        >>> x = torch.zeros(1, 2)
        >>> rlpr_loss(x, x, torch.tensor([0.5]), torch.ones(1, 2), entropy_coef=0).loss
        tensor(-0.5000)
    """
    check_alike(
        "[B, T]", logprobs=logprobs, old_logprobs=old_logprobs, mask=mask, entropy=entropy, ref_logprobs=ref_logprobs
    )
    advantages = per_token(advantages, logprobs)
    check_number("clip_low", clip_low, least=0, most=1)
    check_number("clip_high", clip_high, least=0)
    check_number("entropy_coef", entropy_coef)
    check_number("kl_coef", kl_coef, least=0)
    if entropy_coef != 0 and entropy is None:
        raise ValueError(f"entropy_coef={entropy_coef} needs entropy, which token_stats gives. Or pass entropy_coef=0.")
    if kl_coef != 0 and ref_logprobs is None:
        raise ValueError(f"kl_coef={kl_coef} needs ref_logprobs. Pass them, or kl_coef=0.")

    ignored = mask == 0
    counts = (~ignored).sum(1)
    logprobs = widened(logprobs)
    divisor = _divisor(counts.to(logprobs.dtype), mask.shape[1], aggregation, max_tokens, num_tokens)

    def aggregate(values: Tensor) -> Tensor:
        return (values.sum(1) / divisor).sum()

    log_ratio = (logprobs - old_logprobs.detach()).masked_fill(ignored, 0)
    advantages = advantages.masked_fill(ignored, 0)
    # A ratio past e^80 would be infinite, and turn a clipped token's zero gradient into NaN.
    ratio = log_ratio.clamp(max=80).exp()
    plain, clipped = -advantages * ratio, -advantages * ratio.detach().clamp(1 - clip_low, 1 + clip_high)
    is_clipped = clipped > plain
    loss = pg_loss = aggregate(torch.where(is_clipped, clipped, plain))
    mean_entropy = kl = torch.zeros_like(loss)
    if entropy is not None:
        mean_entropy = aggregate(widened(entropy).masked_fill(ignored, 0))
        loss = loss - entropy_coef * mean_entropy if entropy_coef else loss
    if ref_logprobs is not None:
        d = (ref_logprobs.detach() - logprobs).masked_fill(ignored, 0).clamp(-20, 20)
        kl = aggregate((d.expm1() - d).clamp(max=10))
        loss = loss + kl_coef * kl if kl_coef else loss
    tokens = counts.sum().clamp(min=1).to(loss.dtype)
    metrics = pg_loss, mean_entropy, kl, is_clipped.sum() / tokens, -log_ratio.sum() / tokens
    return RLPROutput(loss, *(metric.detach() for metric in metrics))


def per_token(advantages: Tensor, like: Tensor) -> Tensor:
    """`[B]`, `[B, 1]` or `[B, T]` advantages as a detached `[B, T]` view."""
    check_alike("[...]", advantages=advantages)
    if advantages.shape not in (like.shape[:1], (like.shape[0], 1), like.shape):
        raise ValueError(
            f"advantages must be [B] or [B, T] = {list(like.shape)}, got {list(advantages.shape)}. Flatten the "
            "[prompts, rollouts] of group_advantages."
        )
    if advantages.device != like.device:
        raise ValueError(f"advantages is on {advantages.device} but the batch is on {like.device}. Move it there.")
    return (advantages[:, None] if advantages.ndim == 1 else advantages).detach().expand(like.shape)


def _divisor(
    counts: Tensor, width: int, aggregation: str, max_tokens: float | None, num_tokens: float | Tensor | None
) -> Tensor | float:
    """What each row's sum is divided by."""
    check_choice("aggregation", aggregation, AGGREGATIONS)
    if num_tokens is not None and aggregation != "token-mean":
        raise ValueError(f"aggregation={aggregation!r} would ignore num_tokens. Leave it out, or use 'token-mean'.")
    if max_tokens is not None and aggregation != "seq-mean-token-sum":
        raise ValueError(
            f"aggregation={aggregation!r} would ignore max_tokens. Leave it out, or use 'seq-mean-token-sum'."
        )
    if aggregation == "token-mean":
        return token_count(num_tokens, counts.sum())
    rows = (counts > 0).sum().clamp(min=1).to(counts.dtype)
    if aggregation == "seq-mean-token-mean":
        return rows * counts.clamp(min=1)
    if max_tokens is not None:
        check_number("max_tokens", max_tokens, least=1)
    return rows * (max(width, 1) if max_tokens is None else max_tokens)
