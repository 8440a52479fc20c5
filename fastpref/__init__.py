"""Fused kernels for preference training: log-probs and losses from hidden states, without the logits."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from fastpref import _moved, reference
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

__version__ = "0.1.0"
_moved.register_former_modules()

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
_moved.publish(__name__)


if TYPE_CHECKING:
    from fastpref import hf as hf
    from fastpref import openrlhf as openrlhf
    from fastpref import trl as trl
    from fastpref import verl as verl
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> ModuleType:
        """The adapters load on first use, because they import other libraries."""
        if name in ("hf", "openrlhf", "trl", "verl"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
