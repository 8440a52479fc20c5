"""The options that every fused function takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

import torch.distributed as dist
from torch import Tensor

from fastpref._autograd.inputs import Settings
from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._engine.backends import NAMES, BackendName
from fastpref._engine.workspace import MIB


class HeadOptions(TypedDict, total=False):
    """The keywords of `token_logprobs`, except `support`, for the functions that pass them on."""

    bias: Tensor | None
    ignore_index: int
    logit_scale: float
    softcap: float | None
    temperature: float
    workspace_mib: float
    backend: BackendName
    process_group: "dist.ProcessGroup | None"
    reduce_hidden_grad: bool


@dataclass(frozen=True)
class Options:
    """The same without the bias, checked."""

    ignore_index: int = -100
    logit_scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0
    workspace_mib: float = 640
    backend: BackendName = "auto"
    process_group: "dist.ProcessGroup | None" = None
    reduce_hidden_grad: bool = True

    def __post_init__(self) -> None:
        check_integer("ignore_index", self.ignore_index)
        check_number("logit_scale", self.logit_scale, above=0, mend="Use 1 for no scaling.")
        check_number("temperature", self.temperature, above=0, mend="Use 1 to score text that was decoded greedily.")
        check_number("workspace_mib", self.workspace_mib, above=0)
        if self.softcap is not None:
            check_number("softcap", self.softcap, above=0, mend="Use None for no cap.")
        check_choice("backend", self.backend, NAMES)
        if self.process_group is not None and not isinstance(self.process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group must be a ProcessGroup that this rank is in, got {type(self.process_group).__name__}. "
                "For a DeviceMesh, pass its get_group()."
            )

    @property
    def settings(self) -> Settings:
        softcap, workspace = None if self.softcap is None else float(self.softcap), int(self.workspace_mib * MIB)
        transform = float(self.logit_scale), softcap, float(self.temperature)
        return Settings(int(self.ignore_index), *transform, max(workspace, 1), self.backend)


def split_head_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `HeadOptions`, and the others."""
    head = {name: value for name, value in options.items() if name in _HEAD_KEYWORDS}
    return head, {name: value for name, value in options.items() if name not in _HEAD_KEYWORDS}


_HEAD_KEYWORDS = tuple(HeadOptions.__annotations__)
