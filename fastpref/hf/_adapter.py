"""All of `fastpref.hf` that a trainer adapter may use. Adapters import no other module of it."""
# ruff: noqa: F401

from fastpref.hf._data import scored
from fastpref.hf._data.pairs import tokenize_pairs
from fastpref.hf._identity import Identity, identity_of, parameters_sha256
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import head_layers, head_of
from fastpref.hf._reward.model import RewardModel, as_reward_model, stored_tokenizer
from fastpref.hf._rlpr.scorer import RLPRScorer, score_through
from fastpref.hf._scoring.batch import PackedBatch
from fastpref.hf._scoring.batching import score_each
from fastpref.hf._scoring.heads import Teacher, backbone_states, compare, score, score_padded, teacher_of
from fastpref.hf._scoring.plan import TALLY
from fastpref.hf._scoring.request import Pack, Request, check_pack, of_labels
from fastpref.hf._scoring.run import HeadOutputs, Targets, run
from fastpref.hf._tree.carry import CARRY_MIB, Step
from fastpref.hf._tree.known import findings_for, transform_of
