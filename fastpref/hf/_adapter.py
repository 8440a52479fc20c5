"""All of `fastpref.hf` that a trainer adapter may use. Adapters import no other module of it."""

from fastpref.hf._data import scored
from fastpref.hf._identity import Identity, identity_of, parameters_sha256
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head import head_of
from fastpref.hf._rlpr.scorer import RLPRScorer
from fastpref.hf._scoring.heads import HeadOutputs, backbone_states, score_padded
from fastpref.hf._scoring.request import Pack
from fastpref.hf._scoring.run import TALLY
from fastpref.hf._tree.known import findings_for, transform_of

__all__ = [
    "TALLY",
    "HeadOutputs",
    "Identity",
    "ModelHandle",
    "Pack",
    "RLPRScorer",
    "backbone_states",
    "findings_for",
    "head_of",
    "identity_of",
    "parameters_sha256",
    "score_padded",
    "scored",
    "transform_of",
]
