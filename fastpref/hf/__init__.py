"""fastpref for Transformers models: log-probs through a model's own forward, packed batches, and two scorers."""

from fastpref import _moved
from fastpref.hf._data.pairs import tokenize_pairs
from fastpref.hf._data.rows import load_rows
from fastpref.hf._data.scored import stored_logprobs
from fastpref.hf._reward.model import RewardModel
from fastpref.hf._rlpr.scorer import RLPRScorer, RLPRScores
from fastpref.hf._rlpr.text import rlpr_prompt
from fastpref.hf._scoring.batch import PackedBatch, pack_groups, pack_pairs
from fastpref.hf._scoring.batching import MicroBatch, MicroBatches, TokenBudgetSampler, collate_pairs
from fastpref.hf._scoring.functions import (
    ModelDivergence,
    ModelDivergenceLossOutput,
    ModelLossOutput,
    group_logprobs,
    group_stats,
    model_divergence,
    model_divergence_loss,
    model_gather_logprobs,
    model_logprobs,
    model_loss,
    model_stats,
    model_topk_logprobs,
    pair_logprobs,
)
from fastpref.hf._scoring.run import ModelStats

__all__ = [
    "MicroBatch",
    "MicroBatches",
    "ModelDivergence",
    "ModelDivergenceLossOutput",
    "ModelLossOutput",
    "ModelStats",
    "PackedBatch",
    "RLPRScorer",
    "RLPRScores",
    "RewardModel",
    "TokenBudgetSampler",
    "collate_pairs",
    "group_logprobs",
    "group_stats",
    "load_rows",
    "model_divergence",
    "model_divergence_loss",
    "model_gather_logprobs",
    "model_logprobs",
    "model_loss",
    "model_stats",
    "model_topk_logprobs",
    "pack_groups",
    "pack_pairs",
    "pair_logprobs",
    "rlpr_prompt",
    "stored_logprobs",
    "tokenize_pairs",
]
_moved.publish(__name__)
