"""The two DPO options that need token log-probs. Rows are B chosen completions, then their B rejected ones."""

import torch
from torch import Tensor

from fastpref._common.checks import check_number
from fastpref._losses.common import beside, check_alike, widened


def desensitized_logps(logprobs: Tensor, mask: Tensor, ld_alpha: float) -> Tensor:
    """Length desensitisation (Liu et al., 2024, arXiv:2409.06411): `[2B, T]` to `[2B]` sums.

    Apply it to both the policy and the reference. It is not meant for a likelihood term, which takes the plain sums
    through `dpo_loss`'s `sft_logps`.

    Args:
        logprobs: `[2B, T]`: B chosen rows, then their B rejected rows.
        mask: `[2B, T]`, 0 outside the completions.
        ld_alpha: from 0 to 1, the weight of each token beyond the length of the pair's shorter completion.

    Example:
        >>> desensitized_logps(-torch.ones(2, 3), torch.tensor([[1, 1, 1], [1, 0, 0]]), 0.5)
        tensor([-2., -1.])
    """
    check_alike("[2B, T]", logprobs=logprobs, mask=(mask := beside(logprobs, mask)))
    check_number("ld_alpha", ld_alpha, least=0, most=1)
    scored = mask != 0
    shared = scored.sum(1).view(2, count_pairs(mask)).amin(0).repeat(2)
    values = widened(logprobs).masked_fill(~scored, 0)
    return torch.where(scored.cumsum(1) <= shared[:, None], values, ld_alpha * values).sum(1)


def wpo_weights(logprobs: Tensor, log_sum_sq_probs: Tensor, mask: Tensor) -> Tensor:
    """WPO's pair weights (Zhou et al., 2024, arXiv:2406.11827): `[2B, T]` to `[B]`, without gradient.

    A completion's weight is exp(mean of log p − log Σ p²) over its tokens, and a pair's is the product of its two.

    Args:
        logprobs: `[2B, T]`: B chosen rows, then their B rejected rows.
        log_sum_sq_probs: `[2B, T]`, from `token_stats`.
        mask: `[2B, T]`, 0 outside the completions.

    Example:
        >>> wpo_weights(torch.full((2, 3), 0.25).log(), torch.full((2, 3), 0.5).log(), torch.ones(2, 3))
        tensor([0.2500])
    """
    check_alike("[2B, T]", logprobs=logprobs, log_sum_sq_probs=log_sum_sq_probs, mask=(mask := beside(logprobs, mask)))
    scored = mask != 0
    aligned = (widened(logprobs) - log_sum_sq_probs).detach().masked_fill(~scored, 0)
    return (aligned.sum(1) / scored.sum(1).clamp(min=1)).view(2, count_pairs(mask)).sum(0).exp()


def count_pairs(rows: Tensor) -> int:
    if rows.shape[0] % 2:
        raise ValueError(
            f"A batch of pairs needs an even number of rows, got {rows.shape[0]}. Concatenate the B chosen rows, then "
            "their B rejected rows."
        )
    return rows.shape[0] // 2
