"""The earlier names of classes that have moved. A pickle names a class by its module, and must still open."""

import sys
from pkgutil import resolve_name
from types import ModuleType

_MOVED = {
    "fastpref._types": {"TokenStats": "fastpref.TokenStats"},
    "fastpref._linear_dpo": {"LinearDPOOutput": "fastpref.LinearDPOOutput"},
    "fastpref.hf._batch": {"PackedBatch": "fastpref.hf.PackedBatch", "Layout": "fastpref._moved.Unread"},
    "fastpref.hf._collate": {"TokenBudgetSampler": "fastpref.hf.TokenBudgetSampler"},
    "fastpref.hf._fused": {"ModelStats": "fastpref.hf.ModelStats"},
    "fastpref.hf._passages": {"PassageScorer": "fastpref.hf._rlpr.spans.SpanScorer"},
    "fastpref.hf._reward.head": {"ScalarHead": "fastpref.hf.RewardModel._Head"},
    "fastpref.hf._reward_model": {"RewardModel": "fastpref.hf.RewardModel"},
    "fastpref.hf._rlpr_scorer": {"RLPRScorer": "fastpref.hf.RLPRScorer", "RLPRScores": "fastpref.hf.RLPRScores"},
    "fastpref.hf._model.fused": {"ModelStats": "fastpref.hf.ModelStats"},
    "fastpref.hf._packing.batch": {"PackedBatch": "fastpref.hf.PackedBatch"},
    "fastpref.hf._packing.collate": {name: f"fastpref.hf.{name}" for name in ("TokenBudgetSampler", "collate_pairs")},
    "fastpref.hf._padded.loss": {"ModelLossOutput": "fastpref.hf.ModelLossOutput"},
    "fastpref.hf._subject": {"Subject": "fastpref.hf._model.handle.ModelHandle"},
}


class Unread:
    """Stands for a part of a stored object that nothing reads now."""

    def __new__(cls, *fields: object) -> "Unread":
        return super().__new__(cls)


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        return resolve_name(_MOVED[self.__name__][name])


def register_former_modules() -> None:
    for name in _MOVED:
        sys.modules[name] = _FormerModule(name)
