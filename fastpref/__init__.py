"""Fused kernels for preference training: log-probs and losses from hidden states, without the logits."""

import importlib
from typing import TYPE_CHECKING

from fastpref import _moved

__version__ = "0.1.0"
_moved.register_former_modules()

if TYPE_CHECKING:
    from fastpref import hf as hf
    from fastpref import openrlhf as openrlhf
    from fastpref import trl as trl
    from fastpref import verl as verl
    from fastpref._public import *  # noqa: F403
else:  # hidden from type checkers, which would otherwise accept any misspelt name

    def __getattr__(name: str) -> object:
        """Everything loads on first use, so that `fastpref run` does not wait for PyTorch."""
        if name in ("hf", "openrlhf", "reference", "trl", "verl"):
            return importlib.import_module(f"{__name__}.{name}")
        if name == "__all__" or not name.startswith("_"):
            public = importlib.import_module(f"{__name__}._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
            _moved.publish(__name__)
        if name not in globals():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
