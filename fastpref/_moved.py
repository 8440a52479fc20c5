"""The names in pickles. Public objects go by their public names, and those that older pickles hold must still open."""

import inspect
import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

_MOVED = {
    "fastpref._types": {"TokenStats": "fastpref.TokenStats"},
    "fastpref._linear_dpo": {"LinearDPOOutput": "fastpref.LinearDPOOutput"},
    "fastpref.hf._batch": {"PackedBatch": "fastpref.hf.PackedBatch", "Layout": "fastpref._moved.Unread"},
    "fastpref.hf._collate": {"TokenBudgetSampler": "fastpref.hf.TokenBudgetSampler"},
    "fastpref.hf._fused": {"ModelStats": "fastpref.hf.ModelStats"},
    "fastpref.hf._passages": {"PassageScorer": "fastpref._moved.Fields"},
    "fastpref.hf._rlpr.spans": {"SpanScorer": "fastpref._moved.Fields"},
    "fastpref.hf._reward.head": {"ScalarHead": "fastpref.hf.RewardModel._Head"},
    "fastpref.hf._reward_model": {"RewardModel": "fastpref.hf.RewardModel"},
    "fastpref.hf._rlpr_scorer": {"RLPRScorer": "fastpref.hf.RLPRScorer", "RLPRScores": "fastpref.hf.RLPRScores"},
    "fastpref.hf._model.fused": {"ModelStats": "fastpref.hf.ModelStats"},
    "fastpref.hf._packing.batch": {"PackedBatch": "fastpref.hf.PackedBatch"},
    "fastpref.hf._packing.collate": {name: f"fastpref.hf.{name}" for name in ("TokenBudgetSampler", "collate_pairs")},
    "fastpref.hf._padded.loss": {"ModelLossOutput": "fastpref.hf.ModelLossOutput"},
    "fastpref.trl._rlpr": {"RLPRReward": "fastpref.trl.RLPRReward"},
    "fastpref.hf._subject": {"Subject": "fastpref._moved.Fields"},
}


class Unread:
    """Stands for a part of a stored object that nothing reads now."""

    def __new__(cls, *fields: object) -> "Unread":
        return super().__new__(cls)


class Fields(tuple[object, ...]):
    """Stands for a named tuple whose fields are now read by position."""

    def __new__(cls, *fields: object) -> "Fields":
        return super().__new__(cls, fields)


class _FormerModule(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(name)
        return resolve_name(_MOVED[self.__name__][name])


def publish(package: str) -> None:
    """Make `package` the module of all in its `__all__`, so that moving one of them changes no pickle.

    A subpackage returns the top one's types too, whose names may not have been asked for yet.
    """
    for module in (sys.modules["fastpref"], sys.modules[package]):
        for name in module.__all__:
            if inspect.isclass(value := getattr(module, name)) or inspect.isfunction(value):
                _rename(value, value.__module__, module.__name__)


def _rename(value: Any, private: str, public: str) -> None:
    """With a class go the classes and methods that it defines."""
    value.__module__ = public
    for member in vars(value).values() if inspect.isclass(value) else ():
        member = getattr(member, "__func__", getattr(member, "fget", member))
        if (inspect.isclass(member) or inspect.isfunction(member)) and member.__module__ == private:
            _rename(member, private, public)


def register_former_modules() -> None:
    for name in _MOVED:
        sys.modules[name] = _FormerModule(name)
