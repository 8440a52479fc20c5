"""RLPR on GRPOTrainer: its reward as a reward function, and its filter."""

import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers import TrainerCallback

from fastpref._losses.std_filter import StdFilter
from fastpref.hf._rlpr.scorer import RLPRScorer
from fastpref.trl._patch import kind_of

Trainer = TypeVar("Trainer")
_STATE_KEY = "fastpref.StdFilter"


class RLPRReward:
    """A reward function for `GRPOTrainer` or `RLOOTrainer`. The reference answers are in the data set's `column`."""

    def __init__(self, scorer: RLPRScorer, column: str = "reference") -> None:
        self.__name__ = "rlpr"  # under which TRL logs it
        self._scorer, self._column = scorer, column

    def __call__(
        self,
        prompts: list[Any],
        completion_ids: list[list[int]],
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        if self._column not in columns:
            raise ValueError(
                f"The data set has no column {self._column!r} of reference answers. Pass its name as column=."
            )
        references = columns[self._column]
        # From the ids, because TRL may have parsed the tags out of the text.
        texts = self._scorer.tokenizer.batch_decode(completion_ids, clean_up_tokenization_spaces=False)
        # A prompt's rollouts are adjacent, but a rank may hold only some of them.
        size = math.gcd(*(len(list(run)) for _, run in groupby(zip(prompts, references, strict=True))))
        groups = [texts[first : first + size] for first in range(0, len(texts), size)]
        scores = self._scorer.score(prompts[::size], groups, references[::size])
        if log_metric is not None:
            for name in ("probability", "format_ok", "too_long"):
                log_metric(f"rlpr/{name}", getattr(scores, name).float().mean().item())
        return scores.rewards.flatten().tolist()


def filter_prompts(trainer: Trainer, std_filter: StdFilter) -> Trainer:
    """Apply RLPR's filter to each batch that a `GRPOTrainer` or `RLOOTrainer` generates. Returns the trainer.

    A dropped prompt's rollouts all get their mean reward, and so no advantage. TRL does not sample others in their
    place. Each generated batch is one step of the filter, whose state is kept in the trainer's checkpoints.
    """
    own: Any = trainer
    if kind_of(own) not in ("GRPOTrainer", "RLOOTrainer"):
        raise TypeError(f"The filter is for trainers that sample groups of rollouts, got {type(own).__name__}.")
    calculate = own._calculate_rewards

    def filtered(*arguments: Any, **keywords: Any) -> Tensor:
        rewards: Tensor = calculate(*arguments, **keywords)  # of every rank, with a column for each reward function
        if not own.model.training:
            return rewards
        groups = rewards.view(-1, own.num_generations, rewards.shape[1])
        keep = std_filter.keep((groups * own.reward_weights.to(rewards.device)).nansum(2))
        own._metrics["train"]["rlpr/kept"].append(keep.float().mean().item())
        own._metrics["train"]["rlpr/threshold"].append(std_filter.threshold)
        std_filter.step()
        own.state.stateful_callbacks[_STATE_KEY] = std_filter.state_dict()
        return torch.where(keep[:, None, None], groups, groups.nanmean(1, keepdim=True)).view_as(rewards)

    own._calculate_rewards = filtered
    own.add_callback(_Resume(std_filter))
    return trainer


class _Resume(TrainerCallback):
    def __init__(self, std_filter: StdFilter) -> None:
        self._filter = std_filter

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if _STATE_KEY in state.stateful_callbacks:
            self._filter.load_state_dict(state.stateful_callbacks[_STATE_KEY])
