"""RLPR's policy update, from token log-probs."""

from torch import Tensor

from fastpref._losses.common import beside, check_alike
from fastpref._losses.options import TokenAggregation
from fastpref._losses.rlpr_objective import ENTROPY_COEF, RLPRObjective, RLPROutput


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
    aggregation: TokenAggregation = "token-mean",
    max_tokens: float | None = None,
    num_tokens: float | Tensor | None = None,
    num_sequences: float | Tensor | None = None,
) -> RLPROutput:
    """RLPR's loss (Yu et al., 2025, arXiv:2506.18254). With ρ = exp(logprobs − old) and d = ref − logprobs, it averages

        max(−A·ρ, −A·clip(ρ, 1 − clip_low, 1 + clip_high)) − entropy_coef · H + kl_coef · min(e^d − d − 1, 10).

    Args:
        logprobs: `[B, T]`, the policy's log-probs of the sampled tokens.
        old_logprobs: `[B, T]`, those of the policy that sampled them. They get no gradient.
        advantages: A, `[B]` or `[B, T]`, as from `group_advantages`.
        mask: `[B, T]`. Values where it is 0 are never read.
        entropy: H, `[B, T]`, as from `token_stats`. Without it, pass `entropy_coef=0`.
        ref_logprobs: `[B, T]`, the reference model's, for the KL term. They get no gradient.
        clip_low: how far ρ may fall below 1 before a token with A < 0 gets no gradient.
        clip_high: how far ρ may rise above 1 before a token with A > 0 gets no gradient.
        entropy_coef: the weight of the entropy bonus.
        kl_coef: the weight of the KL term.
        aggregation: `"token-mean"`; `"seq-mean-token-mean"`, the mean of the rows' means; or `"seq-mean-token-sum"`,
            the mean of the rows' sums, divided by `max_tokens`. Empty rows are not counted.
        max_tokens: the divisor of `"seq-mean-token-sum"`, T by default.
        num_tokens: the tokens in the whole step, by which `"token-mean"` divides.
        num_sequences: the rows in the whole step, by which the other two divide. Given both counts, the
            micro-batches' losses add up to the step's under any aggregation.

    Returns:
        The loss and detached metrics, all scalars in float32 or wider.

    Example:
        >>> import torch
        >>> x = torch.zeros(1, 2)
        >>> rlpr_loss(x, x, torch.tensor([0.5]), torch.ones(1, 2), entropy_coef=0).loss
        tensor(-0.5000)
    """
    old_logprobs, mask = beside(logprobs, old_logprobs), beside(logprobs, mask)
    check_alike("[B, T]", logprobs=logprobs, old_logprobs=old_logprobs, mask=mask, entropy=entropy)
    objective = RLPRObjective(
        old_logprobs,
        advantages,
        mask,
        ref_logprobs=ref_logprobs,
        clip_low=clip_low,
        clip_high=clip_high,
        entropy_coef=entropy_coef,
        kl_coef=kl_coef,
        aggregation=aggregation,
        max_tokens=max_tokens,
        num_tokens=num_tokens,
        num_sequences=num_sequences,
    )
    return objective.output(logprobs, entropy)
