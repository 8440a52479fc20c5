"""All of `fastpref.hf` that a trainer adapter may use. Adapters import no other module of it."""

from fastpref.hf._data import scored
from fastpref.hf._data.pairs import tokenize_pairs
from fastpref.hf._identity import Identity, identity_of, parameters_sha256
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import head_of
from fastpref.hf._reward.model import RewardModel, as_reward_model, stored_tokenizer
from fastpref.hf._rlpr.scorer import RLPRScorer, score_through
from fastpref.hf._scoring.batch import PackedBatch
from fastpref.hf._scoring.heads import Call, HeadOutputs, backbone_states, padded_call, score, score_padded
from fastpref.hf._scoring.inference import score_each
from fastpref.hf._scoring.plan import TALLY
from fastpref.hf._scoring.request import Pack
from fastpref.hf._scoring.run import Targets, run
from fastpref.hf._scoring.two_models import Teacher, compare, teacher_of
from fastpref.hf._tree.carry import CARRY_MIB, Step
from fastpref.hf._tree.known import findings_for, transform_of

__all__ = [
    "CARRY_MIB",
    "TALLY",
    "Call",
    "HeadOutputs",
    "Identity",
    "ModelHandle",
    "Pack",
    "PackedBatch",
    "RLPRScorer",
    "RewardModel",
    "Step",
    "Targets",
    "Teacher",
    "as_reward_model",
    "backbone_states",
    "compare",
    "findings_for",
    "head_of",
    "identity_of",
    "padded_call",
    "parameters_sha256",
    "run",
    "score",
    "score_each",
    "score_padded",
    "score_through",
    "scored",
    "stored_tokenizer",
    "teacher_of",
    "tokenize_pairs",
    "transform_of",
]
