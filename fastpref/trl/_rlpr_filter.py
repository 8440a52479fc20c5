"""RLPR's filter in a `GRPOTrainer` or `RLOOTrainer`."""

import random
from collections import defaultdict
from collections.abc import Sized
from typing import Any, TypeVar

import torch
from accelerate.utils import gather_object
from torch import Tensor
from transformers import TrainerCallback
from trl.trainer.utils import pad

from fastpref._common.checks import check_integer
from fastpref._losses.std_filter import StdFilter
from fastpref._trainers.seams import replaced
from fastpref.trl._settings import kind_of

Trainer = TypeVar("Trainer")
Batch = dict[str, Any]  # what a trainer has generated, with a row for each rollout
_TOTAL = "num_items_in_batch"  # the one entry that has no rows
_REWARD, _KEPT = "rlpr_reward", "rlpr_kept"  # and two of ours
_STATE_KEY = "fastpref.StdFilter"
_TOKEN_MEANS = ("cispo", "dapo", "vespo")  # the losses that divide by `_TOTAL`


def filter_prompts(trainer: Trainer, std_filter: StdFilter, *, max_rounds: int = 1) -> Trainer:
    """Apply RLPR's filter to each batch that a trainer generates. Returns the trainer.

    The update is that of the kept prompts alone, and a step that keeps none changes no weight. The logged rewards are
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
    if getattr(own, "multi_objective_aggregation", None) == "normalize_then_sum":
        raise ValueError("filter_prompts judges the sum of the rewards. Use multi_objective_aggregation's default.")
    installed = [callback for callback in own.callback_handler.callbacks if isinstance(callback, _Filtering)]
    filtering = installed[0] if installed else _Filtering(own)
    filtering.std_filter, filtering.max_rounds = std_filter, max_rounds
    return trainer


class _Filtering(TrainerCallback):
    """Wraps three of the trainer's methods, and is one of its callbacks."""

    std_filter: StdFilter
    max_rounds: int

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._step_has_tokens, self._optimizer = trainer, False, None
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
            donor, usable = self._sample(_draw_prompts(trainer, len(keep), f"{trainer.args.seed} {step} {rounds}"))
            rounds, kept = rounds + 1, kept + int(usable.sum())
            targets, sources = (~keep).nonzero()[:, 0].tolist(), usable.nonzero()[:, 0].tolist()
            targets, sources = targets[: len(sources)], sources[: len(targets)]
            batch, keep[targets] = _replace_rows(trainer, batch, targets, donor, sources), True

        figures = {"kept": kept / (rounds * len(keep)), "threshold": self.std_filter.threshold}
        if self.max_rounds > 1:
            figures |= {"rounds": rounds, "filled": int(keep.sum()) / len(keep)}
        for name, value in figures.items():
            trainer._metrics["train"][f"rlpr/{name}"].append(value)
        self.std_filter.step()
        trainer.state.stateful_callbacks[_STATE_KEY] = self.std_filter.state_dict()
        return _mask_rows(trainer, _normalized(trainer, batch, keep), keep)

    def _sample(self, examples: list[dict[str, Any]]) -> tuple[Batch, Tensor]:
        """A generated batch that is not yet normalised as a whole, and which rollouts of all processes are kept."""
        trainer = self._trainer
        unscaled = {"scale_rewards": "none"} if getattr(trainer, "scale_rewards", None) == "batch" else {}
        with replaced(trainer, **unscaled, normalize_advantages=False):
            batch = self._stock_generate(examples)
        rewards = self._rewards.cpu().view(-1, trainer.num_generations, self._rewards.shape[1])
        totals, scored = (rewards * trainer.reward_weights.cpu()).nansum(2), ~rewards.isnan().all(2)
        own = totals.where(scored, torch.nan).flatten()[_own_rows(trainer, totals.numel())]
        keep = self.std_filter.keep(totals, scored=scored).repeat_interleave(trainer.num_generations)
        return batch | {_REWARD: own.to(batch["advantages"].device)}, keep

    def _loss_of_kept(self, model: Any, inputs: Batch, *arguments: Any, **keywords: Any) -> Tensor:
        """TRL's means count the dropped rows, and the micro-batches that hold no other. This makes up for both."""
        trainer = self._trainer
        if not trainer.model.training:
            return self._stock_loss(model, inputs, *arguments, **keywords)
        shares = [each[_KEPT].float().mean() for each in (inputs, *trainer._buffered_inputs)]
        kept = trainer.accelerator.gather(torch.stack(shares)[None]).cpu()  # [processes, 1 + micro-batches]
        if not kept[:, 0].any():  # DDP and FSDP still need this backward pass. But TRL would log an entropy of 0.
            with replaced(trainer, _metrics={"train": defaultdict(list)}):
                return self._stock_loss(model, inputs, *arguments, **keywords) * 0
        self._step_has_tokens = True
        # Entropy, a router's loss and "bnpo" are means within a micro-batch. The rest must not gain that factor.
        rows, batches = float(kept[:, 1:].mean()), float(kept[:, 1:].bool().float().mean())
        loss_type, beta = getattr(trainer, "loss_type", "grpo"), trainer.beta
        if loss_type in _TOKEN_MEANS:
            inputs = inputs | {_TOTAL: inputs[_TOTAL] / batches}
        elif loss_type != "bnpo":
            inputs, beta = inputs | {"advantages": inputs["advantages"] * (batches / rows)}, beta * batches / rows
        with replaced(trainer, beta=beta):
            return self._stock_loss(model, inputs, *arguments, **keywords) / batches

    def on_train_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if _STATE_KEY in state.stateful_callbacks:
            self.std_filter.load_state_dict(state.stateful_callbacks[_STATE_KEY])

    def on_step_begin(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        optimizer, self._step_has_tokens = self._trainer.optimizer, False
        while hasattr(optimizer, "optimizer"):  # inside Accelerate's and DeepSpeed's
            optimizer = optimizer.optimizer
        if optimizer is not self._optimizer:
            self._optimizer = optimizer
            optimizer.register_step_pre_hook(self._skip_an_empty_step)

    def _skip_an_empty_step(self, optimizer: torch.optim.Optimizer, *unused: Any) -> None:
        """Momentum and weight decay move a weight whose gradient is 0, but not one whose gradient is None."""
        if not self._step_has_tokens and self._trainer.is_in_train:
            optimizer.zero_grad(set_to_none=True)


def _normalized(trainer: Any, batch: Batch, keep: Tensor) -> Batch:
    """Apply the trainer's normalisation across the batch, if it has one, with the statistics of the kept rows."""
    advantages, rewards = batch["advantages"], batch.pop(_REWARD)
    by_rewards = getattr(trainer, "scale_rewards", None) == "batch"
    if not (keep.any() and (by_rewards or getattr(trainer, "normalize_advantages", False))):
        return batch
    values = trainer.accelerator.gather(rewards if by_rewards else advantages + 0 * rewards).cpu()[keep]
    # The advantages of a group add up to 0, so there is no mean to take from them.
    return batch | {"advantages": advantages / (values[~values.isnan()].std().item() + 1e-4)}


def _own_rows(trainer: Any, rows: int) -> slice:
    """This process's part of the rows of all processes."""
    size, rank = rows // trainer.accelerator.num_processes, trainer.accelerator.process_index
    return slice(rank * size, (rank + 1) * size)


def _draw_prompts(trainer: Any, rows: int, seed: str) -> list[dict[str, Any]]:
    """This process's part of `rows` examples, in the layout of the trainer's own batches."""
    data, group = trainer.train_dataset, trainer.num_generations
    drawn = random.Random(seed).sample(range(len(data)), rows // group)
    return [data[drawn[row // group]] for row in range(rows)[_own_rows(trainer, rows)]]


def _replace_rows(trainer: Any, batch: Batch, targets: list[int], donor: Batch, sources: list[int]) -> Batch:
    """`batch`, with the donor's rows `sources` at `targets`. Both count the rows of all processes, in rising order."""
    if "pixel_values" in batch or "pixel_values" in donor:
        raise ValueError("filter_prompts cannot resample prompts with images. Leave max_rounds at 1.")
    keys, size = [key for key in batch if key != _TOTAL], len(batch["advantages"])
    own = _own_rows(trainer, size * trainer.accelerator.num_processes)
    given = [row - own.start for row in sources if own.start <= row < own.stop]
    moved = gather_object([{key: donor[key][row].to("cpu", copy=True) for key in keys} for row in given])
    arrivals = {target - own.start: row for target, row in zip(targets, moved, strict=True)}

    def column(key: str) -> Tensor:
        rows = [arrivals[i][key].to(row.device) if i in arrivals else row for i, row in enumerate(batch[key])]
        if rows[0].ndim == 0:
            return torch.stack(rows)
        return pad(rows, -1 if key == "sampling_mask" else 0, "left" if key.startswith("prompt_") else "right")

    return batch | {key: column(key) for key in keys}


def _mask_rows(trainer: Any, batch: Batch, keep: Tensor) -> Batch:
    """`batch`, in which the rows that are not kept have no token in the loss. `keep` covers all processes."""
    dropped, batch = ~keep[_own_rows(trainer, len(keep))].to(batch["advantages"].device), dict(batch)
    for key in batch.keys() & {"completion_mask", "advantages", "old_logps"}:
        batch[key] = batch[key].masked_fill(dropped.view(-1, *[1] * (batch[key].ndim - 1)), 0)
    if "pixel_values" not in batch:
        # Nor does the prompt reach a router's auxiliary loss. Its last token stays, since a row must not be empty.
        batch["prompt_mask"] = batch["prompt_mask"].clone()
        batch["prompt_mask"][dropped, :-1] = 0
    batch[_KEPT] = ~dropped
    if _TOTAL in batch:
        tokens = batch["completion_mask"] * batch.get("tool_mask", 1)
        batch[_TOTAL] = trainer.accelerator.gather(tokens.sum()).sum()
    return batch
