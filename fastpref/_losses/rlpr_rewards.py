"""RLPR's rewards and advantages (Yu et al., 2025, arXiv:2506.18254)."""

import re
from collections import Counter
from typing import get_args

import torch
from torch import Tensor

from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._losses.common import beside, check_alike, widened
from fastpref._losses.options import ProbabilityAggregation

PROBABILITY_AGGREGATIONS = get_args(ProbabilityAggregation)
_NO_SPREAD = 1e-6


def probability_reward(logprobs: Tensor, mask: Tensor, *, aggregation: ProbabilityAggregation = "mean_prob") -> Tensor:
    """The mean probability of the reference answer's tokens: `[B, T]` to `[B]`, without gradient.

    Args:
        logprobs: `[B, T]`.
        mask: `[B, T]`, 0 outside the reference answer. A row with no scored token gets 0.
        aggregation: `"geometric_mean"` gives exp(mean log-prob) instead.

    Example:
        >>> probability_reward(torch.tensor([[0.2, 0.6, 0.9]]).log(), torch.tensor([[1, 1, 0]]))
        tensor([0.4000])
    """
    check_alike("[B, T]", logprobs=logprobs, mask=(mask := beside(logprobs, mask)))
    check_choice("aggregation", aggregation, PROBABILITY_AGGREGATIONS)
    values, ignored = widened(logprobs.detach()), mask == 0
    counts = (~ignored).sum(1)
    if aggregation == "mean_prob":
        return values.exp().masked_fill(ignored, 0).sum(1) / counts.clamp(min=1)
    return (values.masked_fill(ignored, 0).sum(1) / counts).exp().masked_fill(counts == 0, 0)


def rlpr_reward(
    reward: Tensor, baseline: Tensor, *, format_ok: Tensor | None = None, format_weight: float = 0.1
) -> Tensor:
    """(1 − c) · clip(reward − baseline, 0, 1) + c · format_ok, where c is `format_weight`.

    Args:
        reward: of any shape, as from `probability_reward`. The result has the same shape.
        baseline: the probability with no reasoning: of that shape, or `[prompts, 1]` for `[prompts, rollouts]`.
        format_ok: of that shape, true where the tags are right. Without it the result is the clipped difference alone.
        format_weight: c, from 0 to 1. With −1 the result is the clipped difference, or −1 where the format is wrong.

    Example:
        >>> rlpr_reward(torch.tensor([0.7, 0.1]), torch.tensor([0.2, 0.2]), format_ok=torch.tensor([True, True]))
        tensor([0.5500, 0.1000])
    """
    baseline, format_ok = beside(reward, baseline), beside(reward, format_ok)
    check_alike("[...]", reward=reward, format_ok=format_ok)
    if isinstance(baseline, Tensor) and reward.ndim == 2 and baseline.shape == (reward.shape[0], 1):
        baseline = baseline.expand_as(reward)
    check_alike("[...]", reward=reward, baseline=baseline)
    check_format_weight(format_weight)
    debiased = (widened(reward) - widened(baseline)).clamp(0, 1)
    if format_ok is None:
        if format_weight not in (0, 0.1):
            raise ValueError(
                f"format_weight={format_weight} would be ignored without format_ok. Pass both, or neither."
            )
        return debiased
    if format_weight == -1:
        return debiased.masked_fill(format_ok == 0, -1)
    return (1 - format_weight) * debiased + format_weight * format_ok.to(debiased.dtype)


def check_format_weight(format_weight: float) -> None:
    if format_weight != -1:
        check_number("format_weight", format_weight, least=0, most=1, mend="Or use -1 to gate on the format.")


def is_repetitive(response: str, *, window: int = 10, repeats: int = 10) -> bool:
    """Whether a response keeps repeating a phrase.

    Args:
        response: one text. Whitespace and underscores split it into words.
        window: the words in a phrase.
        repeats: how often a phrase must occur, overlaps included.

    Example:
        >>> is_repetitive("and so on and so on", window=3, repeats=2)
        True
    """
    if not isinstance(response, str):
        raise TypeError(f"response must be one string, got {type(response).__name__}.")
    check_integer("window", window, least=1)
    check_integer("repeats", repeats, least=2)
    words = re.findall(r"[^\s_]+", response)
    counts = Counter(zip(*(words[first:] for first in range(window)), strict=False))
    return max(counts.values(), default=0) >= repeats


def repetition_penalty(rewards: Tensor, repetitive: Tensor) -> Tensor:
    """Take 1 from each reward whose response `is_repetitive`, unless that reward is 0.

    Args:
        rewards: of any shape, as from `rlpr_reward`.
        repetitive: of the same shape, true where the response is repetitive.

    Example:
        >>> repetition_penalty(torch.tensor([0.5, 0.5, 0.0]), torch.tensor([True, False, True]))
        tensor([-0.5000,  0.5000,  0.0000])
    """
    check_alike("[...]", rewards=rewards, repetitive=(repetitive := beside(rewards, repetitive)))
    rewards = widened(rewards)
    return torch.where((repetitive != 0) & (rewards != 0), rewards - 1, rewards)


def group_std(rewards: Tensor) -> Tensor:
    """The unbiased standard deviation of each prompt's rollouts. A lone rollout's is 1, as in the authors' code."""
    check_alike("[prompts, rollouts]", rewards=rewards)
    if rewards.shape[1] == 0:
        raise ValueError("rewards must be [prompts, rollouts] with at least one rollout.")
    rewards = widened(rewards.detach())
    return rewards.std(1) if rewards.shape[1] > 1 and rewards.shape[0] else rewards[:, 0] * 0 + 1


def group_advantages(rewards: Tensor) -> Tensor:
    """GRPO's advantages, (R − mean) / (std + 1e-6) within each row of `[prompts, rollouts]`.

    A group whose std is under 1e-6, or that holds a NaN or an infinity, gets 0 and so teaches nothing. A lone rollout
    takes mean 0 and std 1.

    Args:
        rewards: `[prompts, rollouts]`. The result has the same shape, and no gradient.

    Example:
        >>> group_advantages(torch.tensor([[1.0, 0.0], [0.5, 0.5]]))
        tensor([[ 0.7071, -0.7071],
                [ 0.0000,  0.0000]])
    """
    std, rewards = group_std(rewards)[:, None], widened(rewards.detach())
    centred = rewards - rewards.mean(1, keepdim=True) if rewards.shape[1] > 1 else rewards
    return torch.where(std.isfinite() & (std >= _NO_SPREAD), centred / (std + _NO_SPREAD), 0)
