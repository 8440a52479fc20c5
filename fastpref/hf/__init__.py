"""fastpref for Transformers models: log-probs through a model's own forward, packed batches, and two scorers."""

from fastpref.hf._data.pairs import tokenize_pairs
from fastpref.hf._data.rows import load_rows
from fastpref.hf._data.scored import stored_logprobs
from fastpref.hf._model.fused import ModelStats
from fastpref.hf._packing.batch import PackedBatch, pack_groups, pack_pairs
from fastpref.hf._packing.collate import TokenBudgetSampler, collate_pairs
from fastpref.hf._packing.logprobs import group_logprobs, group_stats, pair_logprobs
from fastpref.hf._padded.logprobs import model_logprobs, model_stats
from fastpref.hf._padded.loss import ModelLossOutput, model_loss
from fastpref.hf._reward.model import RewardModel
from fastpref.hf._rlpr.scorer import RLPRScorer, RLPRScores
from fastpref.hf._rlpr.tags import rlpr_prompt

__all__ = [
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
    "model_logprobs",
    "model_loss",
    "model_stats",
    "pack_groups",
    "pack_pairs",
    "pair_logprobs",
    "rlpr_prompt",
    "stored_logprobs",
    "tokenize_pairs",
]
