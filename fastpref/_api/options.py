"""The options that every fused function takes."""

from dataclasses import dataclass
from typing import Any, TypedDict

from torch import Tensor

from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._engine import backends
from fastpref._engine.workspace import MIB


class HeadOptions(TypedDict, total=False):
    """The keywords of `token_logprobs`, for the functions that pass them on."""

    bias: Tensor | None
    ignore_index: int
    logit_scale: float
    softcap: float | None
    temperature: float
    workspace_mib: float
    backend: str


@dataclass(frozen=True)
class Options:
    ignore_index: int = -100
    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    workspace_mib: float = 640
    backend: str = "auto"

    def __post_init__(self) -> None:
        check_integer("ignore_index", self.ignore_index)
        check_number("logit_scale", self.logit_scale, above=0, mend="Use 1 for no scaling.")
        check_number("temperature", self.temperature, above=0, mend="Use 1 to score text that was decoded greedily.")
        check_number("workspace_mib", self.workspace_mib, above=0)
        if self.softcap is not None:
            check_number("softcap", self.softcap, above=0, mend="Use None for no cap.")
        check_choice("backend", self.backend, backends.NAMES)

    @property
    def workspace(self) -> int:
        return max(int(self.workspace_mib * MIB), 1)

    @property
    def transform(self) -> tuple[float, float | None, float]:
        """The fields of a `Head` that follow its tensors."""
        return float(self.logit_scale), None if self.softcap is None else float(self.softcap), float(self.temperature)


def split_head_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `token_logprobs`, and the others."""
    head = {name: value for name, value in options.items() if name in _HEAD_KEYWORDS}
    return head, {name: value for name, value in options.items() if name not in _HEAD_KEYWORDS}


_HEAD_KEYWORDS = tuple(HeadOptions.__annotations__)
