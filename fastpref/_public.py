"""The names that `fastpref` offers, and loads on first use."""

from fastpref import reference
from fastpref._api.divergence import linear_divergence_loss, token_divergence
from fastpref._api.linear_dpo import LinearDPOOutput, linear_dpo_loss
from fastpref._api.linear_loss import linear_loss
from fastpref._api.linear_rlpr import linear_rlpr_loss
from fastpref._api.logprobs import gather_logprobs, sequence_logprobs, token_logprobs, token_stats, topk_logprobs
from fastpref._common.types import (
    DivergenceLossOutput,
    LinearLossOutput,
    ReferenceHead,
    TokenDivergence,
    TokenStats,
    TopLogprobs,
)
from fastpref._losses.common import PreferenceOutput
from fastpref._losses.dpo import dpo_loss
from fastpref._losses.dpo_tokens import desensitized_logps, wpo_weights
from fastpref._losses.margin import last_token_rewards, margin_ranking_loss
from fastpref._losses.rlpr import RLPROutput, rlpr_loss
from fastpref._losses.rlpr_rewards import (
    group_advantages,
    is_repetitive,
    probability_reward,
    repetition_penalty,
    rlpr_reward,
)
from fastpref._losses.std_filter import StdFilter

__all__ = [
    "DivergenceLossOutput",
    "LinearDPOOutput",
    "LinearLossOutput",
    "PreferenceOutput",
    "RLPROutput",
    "ReferenceHead",
    "StdFilter",
    "TokenDivergence",
    "TokenStats",
    "TopLogprobs",
    "desensitized_logps",
    "dpo_loss",
    "gather_logprobs",
    "group_advantages",
    "is_repetitive",
    "last_token_rewards",
    "linear_divergence_loss",
    "linear_dpo_loss",
    "linear_loss",
    "linear_rlpr_loss",
    "margin_ranking_loss",
    "probability_reward",
    "reference",
    "repetition_penalty",
    "rlpr_loss",
    "rlpr_reward",
    "sequence_logprobs",
    "token_divergence",
    "token_logprobs",
    "token_stats",
    "topk_logprobs",
    "wpo_weights",
]
