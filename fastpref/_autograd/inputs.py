"""A call as the operators take it, after `fastpref._api` has checked it."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.types import Number

from fastpref._common.types import DivergenceKind
from fastpref._engine import backends
from fastpref._engine.backends.protocol import Backend
from fastpref._engine.divergence_state import KINDS, TwoHeads
from fastpref._engine.head import Head
from fastpref._engine.workspace import Workspace

Schedule = Literal["score", "frozen_head", "cached", "single_pass"]
SCHEDULES: tuple[Schedule, ...] = get_args(Schedule)


class Settings(NamedTuple):
    """Everything about a call that is not a tensor."""

    ignore_index: int
    logit_scale: float
    softcap: float | None
    temperature: float
    workspace_bytes: int
    backend: backends.BackendName
    schedule: Schedule = "score"
    stats: bool = False

    @property
    def workspace(self) -> Workspace:
        return Workspace(self.workspace_bytes)

    def head(self, weight: Tensor, bias: Tensor | None, start: int = 0) -> Head:
        return Head(weight, bias, self.logit_scale, self.softcap, self.temperature, start)

    def load_backend(self, weight: Tensor, tokens: int) -> Backend:
        return backends.load(self.backend, weight.device, weight.dtype, multiply_adds=tokens * weight.numel())

    def pack(self) -> tuple[Tensor | None, list[Number]]:
        """In types that an operator may take.

        A compiled graph gets the temperature as a tensor, because it would be compiled again for each new number.
        """
        tensor, temperature = None, self.temperature
        if torch.compiler.is_compiling():
            tensor, temperature = torch.ones((), dtype=torch.float64, device="cpu") * temperature, 1.0
        transform = self.logit_scale, self.softcap or 0.0, temperature
        choices = backends.NAMES.index(self.backend), SCHEDULES.index(self.schedule), self.stats
        return tensor, [self.ignore_index, *transform, self.workspace_bytes, *choices]

    @classmethod
    def unpack(cls, tensor: Tensor | None, numbers: Sequence[Any]) -> "Settings":
        """Shape functions cannot read the tensor, and pass None."""
        ignore_index, logit_scale, softcap, temperature, workspace_bytes, backend, schedule, stats = numbers
        transform = logit_scale, softcap or None, temperature if tensor is None else tensor.item()
        return cls(ignore_index, *transform, workspace_bytes, backends.NAMES[backend], SCHEDULES[schedule], stats)


class Comparison(NamedTuple):
    """The same for a second head: its own transform, and the divergence to take."""

    logit_scale: float
    softcap: float | None
    kind: DivergenceKind
    beta: float
    prepared: tuple[bool, ...] = (False, False, True)  # the `GradOutputs` that the frozen_head schedule expects

    def heads(self, policy: Head, weight: Tensor, bias: Tensor | None) -> TwoHeads:
        ref = policy._replace(weight=weight, bias=bias, logit_scale=self.logit_scale, softcap=self.softcap)
        return TwoHeads(policy, ref, self.kind, self.beta)

    def pack(self) -> list[Number]:
        return [self.logit_scale, self.softcap or 0.0, KINDS.index(self.kind), self.beta, *self.prepared]

    @classmethod
    def unpack(cls, numbers: Sequence[Any]) -> "Comparison":
        return cls(numbers[0], numbers[1] or None, KINDS[numbers[2]], numbers[3], tuple(numbers[4:]))


class Reference(NamedTuple):
    """A second head, detached, and in the policy's dtypes."""

    hidden: Tensor  # [N, H']
    weight: Tensor  # [V, H']; the same rows as the policy's if there is a shard
    bias: Tensor | None
    comparison: Comparison


class Shard(NamedTuple):
    """Where this rank's rows lie in a head whose vocabulary is split over a process group."""

    group: Any
    start: int
    vocab_size: int  # of the whole head
    reduce_hidden_grad: bool

    @property
    def mean_size(self) -> int:
        """Of a rank's rows. A plan that the ranks must share is made for this many."""
        return -(-self.vocab_size // int(self.group.size()))


class Inputs(NamedTuple):
    hidden: Tensor  # [N, H]
    weight: Tensor  # [V, H], in the dtype of hidden; this rank's rows if there is a shard
    bias: Tensor | None  # [V], contiguous, float32 or wider
    labels: Tensor  # [N], int64
    shape: torch.Size  # the labels' own
    settings: Settings
    shard: Shard | None
    support: Tensor | None = None  # [N, K], int64
    positions: Tensor | None = None  # of the scored rows, on the host. Unknown in a compiled graph.
    ids_checked: bool = False  # a support and further ids have been checked on the host, and no row is ignored
    ref: Reference | None = None

    @property
    def vocab_size(self) -> int:
        return self.weight.shape[0] if self.shard is None else self.shard.vocab_size

    def preparing(self, prepared: Sequence[bool]) -> "Inputs":
        assert self.ref is not None
        return self._replace(ref=self.ref._replace(comparison=self.ref.comparison._replace(prepared=tuple(prepared))))

    @property
    def mask(self) -> Tensor:
        return (self.labels != self.settings.ignore_index).view(self.shape)
