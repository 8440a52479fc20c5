"""RLPR's curriculum: drop the prompts whose rollouts all score much the same."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fastpref._common.checks import check_integer, check_number
from fastpref._losses.common import beside, check_alike, widened
from fastpref._losses.rlpr_rewards import group_std

_FORMAT_VERSION = 1
_SETTINGS = ("scale", "decay", "ema_start", "filter_start")


class StdFilter:
    """Keeps a prompt if the standard deviation s of its rewards is at least `scale` times a moving average of s.

    Steps count from 1. From step `ema_start`, each step's mean s is recorded, dropped prompts included. At step
    `filter_start` the average begins as the mean of those records, and filtering starts. After that each finished step
    moves it by `1 − decay`, so a step never affects its own threshold. A prompt with no finite s is always dropped.

    Args:
        scale: the threshold, as a share of the moving average.
        decay: the share of the average that each step keeps.
        ema_start: the first step that is recorded.
        filter_start: the first step that filters.
        distributed: under `torch.distributed`, every rank must call `step`, and they then hold the same threshold.
            Pass False for a filter that lives on one rank.
        process_group: the ranks that share the filter, all by default.

    Example:
        >>> prompts = StdFilter(ema_start=1, filter_start=2)
        >>> prompts.keep(torch.tensor([[0.0, 1.0], [0.5, 0.5]]))
        tensor([True, True])
        >>> prompts.step()
        >>> prompts.keep(torch.tensor([[0.0, 1.0], [0.5, 0.5]]))
        tensor([ True, False])
    """

    def __init__(
        self,
        scale: float = 0.5,
        decay: float = 0.99,
        ema_start: int = 6,
        filter_start: int = 11,
        *,
        distributed: bool = True,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        check_number("scale", scale, least=0)
        check_number("decay", decay, least=0, most=1)
        check_integer("ema_start", ema_start, least=1)
        check_integer("filter_start", filter_start, least=ema_start + 1)
        self.scale, self.decay, self.ema_start, self.filter_start = scale, decay, ema_start, filter_start
        self._distributed, self._group = distributed, process_group
        self._step = 1
        self._records: list[float] = []
        self._average: float | None = None
        self._pending = torch.zeros(2, dtype=torch.float64)  # this step's sum and count of finite s, on this rank

    @property
    def threshold(self) -> float:
        """The least standard deviation that is kept in this step. It is 0 until filtering starts."""
        return 0.0 if self._average is None else self.scale * self._average

    def keep(self, rewards: Tensor, *, scored: Tensor | None = None) -> Tensor:
        """Which prompts to train on. Call it for every batch that is generated in a step.

        Args:
            rewards: `[prompts, rollouts]`. A prompt with a NaN or an infinity among them is dropped.
            scored: `[prompts, rollouts]`, false for a rollout that has no reward, which is left out of the deviation.
                A prompt with fewer than two rewards is dropped.

        Returns:
            `[prompts]` booleans.
        """
        std = group_std(rewards)
        if rewards.shape[1] < 2:
            raise ValueError("The filter needs at least two rollouts a prompt: rewards must be [prompts, rollouts].")
        if scored is not None:
            check_alike("[prompts, rollouts]", rewards=rewards, scored=(scored := beside(rewards, scored)))
            std = _std_of_scored(widened(rewards.detach()), scored != 0)
        finite = std.isfinite()
        self._pending += torch.stack([std.masked_fill(~finite, 0), finite]).cpu().double().sum(1)
        return finite & (std >= self.threshold)

    def step(self) -> None:
        """End the step. One with no finite s leaves the average as it was."""
        total, count = self._over_ranks(self._pending.tolist())
        if count and self._average is not None:
            self._average = self.decay * self._average + (1 - self.decay) * total / count
        elif count and self._step >= self.ema_start:
            self._records.append(total / count)
        self._step += 1
        self._pending.zero_()
        if self._records and self._step >= self.filter_start:
            self._average, self._records = sum(self._records) / len(self._records), []

    def state_dict(self) -> dict[str, Any]:
        """Plain numbers, fit for JSON. Between steps all ranks hold the same state; within one, each holds its own."""
        settings = {name: getattr(self, name) for name in _SETTINGS}
        progress = {"step": self._step, "records": list(self._records), "average": self._average}
        return {"format_version": _FORMAT_VERSION, **settings, **progress, "pending": self._pending.tolist()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take over a saved filter, settings included. Nothing changes if the state is refused."""
        if state.get("format_version") != _FORMAT_VERSION:
            raise ValueError(
                f"Expected a StdFilter state of format_version {_FORMAT_VERSION}, got {state.get('format_version')!r}. "
                "If a later fastpref saved it, upgrade."
            )
        if missing := sorted(self.state_dict().keys() - state.keys()):
            raise ValueError(f"The StdFilter state lacks {missing}.")
        StdFilter(*(state[name] for name in _SETTINGS))
        check_integer("step", state["step"], least=1)
        total, count = state["pending"]
        for value in (*state["records"], total, count, state["average"] or 0):
            check_number("Each figure in a StdFilter state", value, least=0)
        self.scale, self.decay, self.ema_start, self.filter_start = (state[name] for name in _SETTINGS)
        self._step, self._records, self._average = state["step"], list(state["records"]), state["average"]
        self._pending = torch.tensor([total, count], dtype=torch.float64)

    def _over_ranks(self, own: list[float]) -> list[float]:
        if not (self._distributed and dist.is_available() and dist.is_initialized()):
            return own
        everyone: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(everyone, own, self._group)  # which picks the device that the backend needs
        return [sum(column) for column in zip(*everyone, strict=True)]


def _std_of_scored(rewards: Tensor, scored: Tensor) -> Tensor:
    """Each row's unbiased standard deviation, which is NaN for fewer than two values."""
    counts = scored.sum(1, keepdim=True)
    centred = rewards - rewards.where(scored, 0).sum(1, keepdim=True) / counts
    return (centred.where(scored, 0).square().sum(1) / (counts[:, 0] - 1).clamp(min=0)).sqrt()
