"""All of `fastpref.hf` that a trainer adapter may use. Adapters import no other module of it."""

from fastpref.hf._data import scored
from fastpref.hf._identity import Identity, identity_of, parameters_sha256
from fastpref.hf._model.fused import HeadOutputs
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import head_of
from fastpref.hf._model.transform import transform_of
from fastpref.hf._packing.states import last_states
from fastpref.hf._padded.logprobs import score_padded
from fastpref.hf._rlpr.scorer import RLPRScorer

__all__ = [
    "HeadOutputs",
    "Identity",
    "ModelHandle",
    "RLPRScorer",
    "head_of",
    "identity_of",
    "last_states",
    "parameters_sha256",
    "score_padded",
    "scored",
    "transform_of",
]
