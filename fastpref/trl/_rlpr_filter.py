"""RLPR's filter in a `GRPOTrainer` or `RLOOTrainer`."""

from collections.abc import Sized
from typing import Any, TypeVar

from torch import Tensor
from transformers import TrainerCallback

from fastpref._common.checks import check_integer
from fastpref._losses.std_filter import StdFilter
from fastpref.trl._rlpr_batches import Batch, draw_prompts, mask_rows, replace_rows
from fastpref.trl._settings import kind_of

Trainer = TypeVar("Trainer")
_STATE_KEY = "fastpref.StdFilter"


def filter_prompts(trainer: Trainer, std_filter: StdFilter, *, max_rounds: int = 1) -> Trainer:
    """Apply RLPR's filter to each batch that a trainer generates. Returns the trainer.

    A dropped prompt has no token in the loss, and so no part in the policy, entropy or KL term. The logged rewards are
    those of all that was sampled. Each batch is one step of the filter, whose state is saved in the trainer's
    checkpoints. Calling this again replaces the filter.

    Args:
        trainer: a `GRPOTrainer` or `RLOOTrainer`, patched or not.
        std_filter: decides on the weighted sum of the reward functions. A rollout to which they all gave None is left
            out of its prompt's deviation.
        max_rounds: the most batches to sample for one step. After the first, prompts are drawn at random from the
            training set, and those that are kept take the dropped ones' places until the batch is full.

    Example:
        >>> filter_prompts(trainer, fastpref.StdFilter(), max_rounds=4).train()  # doctest: +SKIP
    """
    own: Any = trainer
    if kind_of(own) not in ("GRPOTrainer", "RLOOTrainer"):
        raise TypeError(f"The filter is for trainers that sample groups of rollouts, got {type(own).__name__}.")
    if not isinstance(std_filter, StdFilter):
        raise TypeError(f"std_filter must be a StdFilter, got {type(std_filter).__name__}.")
    check_integer("max_rounds", max_rounds, least=1)
    if max_rounds > 1 and not isinstance(own.train_dataset, Sized):
        raise ValueError("max_rounds above 1 draws prompts at random, so the training set cannot be a stream.")
    installed = [callback for callback in own.callback_handler.callbacks if isinstance(callback, _Filtering)]
    filtering = installed[0] if installed else _Filtering(own)
    filtering.std_filter, filtering.max_rounds = std_filter, max_rounds
    return trainer


class _Filtering(TrainerCallback):
    """Wraps three of the trainer's methods, and is one of its callbacks."""

    std_filter: StdFilter
    max_rounds: int

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._step_has_tokens = trainer, False
        self._stock_rewards, trainer._calculate_rewards = trainer._calculate_rewards, self._record_rewards
        self._stock_generate = trainer._generate_and_score_completions
        trainer._generate_and_score_completions = self._generate_filtered
        self._stock_loss, trainer.compute_loss = trainer.compute_loss, self._loss_of_kept
        trainer.add_callback(self)

    def _record_rewards(self, *arguments: Any, **keywords: Any) -> Tensor:
        self._rewards: Tensor = self._stock_rewards(*arguments, **keywords)  # [all processes' rollouts, functions]
        return self._rewards

    def _generate_filtered(self, examples: list[dict[str, Any]]) -> Batch:
        trainer = self._trainer
        if not trainer.model.training:
            return self._stock_generate(examples)
        batch, keep = self._sample(examples)
        rounds, kept, step = 1, int(keep.sum()), self.std_filter.state_dict()["step"]
        while rounds < self.max_rounds and not keep.all():
            # The seed makes every process draw the same prompts, and a resumed run too.
            donor, usable = self._sample(draw_prompts(trainer, len(keep), f"{trainer.args.seed} {step} {rounds}"))
            rounds, kept = rounds + 1, kept + int(usable.sum())
            targets, sources = (~keep).nonzero()[:, 0].tolist(), usable.nonzero()[:, 0].tolist()
            targets, sources = targets[: len(sources)], sources[: len(targets)]
            batch, keep[targets] = replace_rows(trainer, batch, targets, donor, sources), True

        figures = {"kept": kept / (rounds * len(keep)), "threshold": self.std_filter.threshold}
        if self.max_rounds > 1:
            figures |= {"rounds": rounds, "filled": int(keep.sum()) / len(keep)}
        for name, value in figures.items():
            trainer._metrics["train"][f"rlpr/{name}"].append(value)
        self.std_filter.step()
        trainer.state.stateful_callbacks[_STATE_KEY] = self.std_filter.state_dict()
        return mask_rows(trainer, batch, keep)

    def _sample(self, examples: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        """A generated batch, and which rollouts of all processes are kept."""
        batch, group = self._stock_generate(examples), self._trainer.num_generations
        rewards = self._rewards.cpu().view(-1, group, self._rewards.shape[1])
        totals = (rewards * self._trainer.reward_weights.cpu()).nansum(2)
        return batch, self.std_filter.keep(totals, scored=~rewards.isnan().all(2)).repeat_interleave(group)

    def _loss_of_kept(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> Tensor:
        trainer = self._trainer
        if not trainer.model.training:
            return self._stock_loss(model, inputs, *arguments, **keywords)
        if trainer.accelerator.gather(inputs["completion_mask"].sum()).any():
            self._step_has_tokens = True
            return self._stock_loss(model, inputs, *arguments, **keywords)
        # DDP and FSDP still need this backward pass. But TRL would log an entropy and a KL of 0 for it.
        logged = trainer._metrics["train"]
        trainer._metrics["train"] = type(logged)(list)
        try:
            return self._stock_loss(model, inputs, *arguments, **keywords) * 0
        finally:
            trainer._metrics["train"] = logged

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if _STATE_KEY in state.stateful_callbacks:
            self.std_filter.load_state_dict(state.stateful_callbacks[_STATE_KEY])

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        """Momentum and weight decay move a weight whose gradient is 0, but not one whose gradient is None."""
        if not self._step_has_tokens and self._trainer.accelerator.scaler is None:  # which must find gradients
            self._trainer.model.zero_grad(set_to_none=True)
        self._step_has_tokens = False
