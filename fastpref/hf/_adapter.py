"""All of `fastpref.hf` that a trainer adapter may use. Adapters import no other module of it."""

from fastpref.hf._model.fused import HeadOutputs
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import head_of
from fastpref.hf._model.transform import transform_of
from fastpref.hf._packing.batch import PackedBatch
from fastpref.hf._packing.logprobs import score_packed, spread
from fastpref.hf._padded.logprobs import score_padded
from fastpref.hf._rlpr.scorer import RLPRScorer

__all__ = [
    "HeadOutputs",
    "ModelHandle",
    "PackedBatch",
    "RLPRScorer",
    "head_of",
    "score_packed",
    "score_padded",
    "spread",
    "transform_of",
]
