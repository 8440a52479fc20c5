"""Keep a prompt's rollouts in one micro-batch, where the prompt is fed once.

GRPO and RLOO shuffle the rollouts over their micro-batches. Here rows move only between consecutive micro-batches of
one optimiser step, and only if the loss is a sum over rows, so the update stays the same. The logged metrics are means
within each micro-batch, so they are computed afterwards on TRL's own micro-batches, from the log-probs already found.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fastpref.trl._hooks import around
from fastpref.trl._settings import settings_of, stock_class

Batch = dict[str, Any]
_ROW_SUMS = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")  # not "bnpo", a micro-batch's token mean


@dataclass
class _Window:
    """Micro-batches that have exchanged rows."""

    stock: list[Batch]
    grouped: list[Batch]
    order: Tensor  # for each row of `grouped`, its row in `stock`
    metrics: dict[str, Any]  # where the trainer logs
    scores: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # log-probs and entropies of each one done


def keep_groups_together(trainer: Any) -> None:
    state = vars(trainer).setdefault("_fastpref_groups", _Regrouper())
    around(trainer, "_prepare_inputs", state.prepare_inputs)
    around(trainer, "_compute_loss", state.compute_loss)


class _Regrouper:
    def __init__(self) -> None:
        self._window: _Window | None = None
        self._state: Any = None  # each call of `train` makes a new one
        self._global_step = self._micro_steps = 0  # an optimiser step, and its micro-batches so far

    def prepare_inputs(self, trainer: Any, prepare: Callable[..., Batch], rollouts: Any) -> Batch:
        inputs = prepare(rollouts)
        if not trainer.model.training:
            return inputs
        if self._state is not trainer.state or self._global_step != trainer.state.global_step:
            self._state, self._global_step = trainer.state, trainer.state.global_step
            self._window, self._micro_steps = None, 0
        left = trainer.current_gradient_accumulation_steps - self._micro_steps
        self._micro_steps += 1
        window = self._window
        if window is None or inputs is not window.stock[len(window.scores)]:
            batches = trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation :][:left]
            movable = len(batches) > 1 and batches[0] is inputs and _may_regroup(trainer)
            self._window = window = _regrouped(batches, trainer._metrics["train"]) if movable else None
        return inputs if window is None else window.grouped[len(window.scores)]

    def compute_loss(self, trainer: Any, compute_loss: Callable[..., Tensor], model: Any, inputs: Batch) -> Tensor:
        window, score = self._window, trainer._get_per_token_logps_and_entropies
        if window is None or not trainer.model.training:
            return compute_loss(model, inputs)

        def record(*arguments: Any, **keywords: Any) -> Any:
            logprobs, entropies, _ = found = score(*arguments, **keywords)
            window.scores.append((logprobs.detach(), entropies.detach()))
            return found

        with _replaced(trainer, record, defaultdict(list)):
            loss = compute_loss(model, inputs)
        if len(window.scores) == len(window.stock):
            self._window = None
            _log_stock_batches(trainer, model, window)
        return loss


def _may_regroup(trainer: Any) -> bool:
    """Whether each row's gradient is the same in whichever micro-batch it stands. Every rank gives the same answer."""
    stock, args = stock_class(trainer), trainer.args
    return (
        settings_of(trainer).pack
        and settings_of(trainer).share
        and all(getattr(type(trainer), name) is getattr(stock, name) for name in ("compute_loss", "_compute_loss"))
        and getattr(trainer, "loss_type", "grpo") in _ROW_SUMS  # RLOO has one loss, a mean over rows
        and getattr(trainer, "top_entropy_quantile", 1.0) == 1.0
        and not (getattr(args, "entropy_coef", 0.0) or getattr(args, "use_adaptive_entropy", False))
        and not trainer.aux_loss_enabled
    )


def _regrouped(batches: list[Batch], metrics: dict[str, Any]) -> _Window:
    by_row = [name for name, value in batches[0].items() if isinstance(value, Tensor) and value.ndim > 0]
    rows = {name: _joined([batch[name] for batch in batches]) for name in by_row}
    order = rows["prompt_ids"].unique(dim=0, return_inverse=True)[1].argsort(stable=True)
    parts = order.split([len(batch["prompt_ids"]) for batch in batches])
    grouped = [batch | {name: rows[name][part] for name in rows} for batch, part in zip(batches, parts, strict=True)]
    return _Window(batches, grouped, order, metrics)


def _joined(tensors: list[Tensor]) -> Tensor:
    """TRL trims each micro-batch to its longest completion. The zeros added here are masked, and so never fed."""
    if tensors[0].ndim == 1:
        return torch.cat(tensors)
    return torch.nn.utils.rnn.pad_sequence([row for tensor in tensors for row in tensor], batch_first=True)


@torch.no_grad()
def _log_stock_batches(trainer: Any, model: Any, window: _Window) -> None:
    logprobs, entropies = (torch.cat(each) for each in zip(*window.scores, strict=True))
    parts = window.order.argsort().split([len(batch["prompt_ids"]) for batch in window.stock])
    for batch, rows in zip(window.stock, parts, strict=True):
        width = batch["completion_ids"].shape[1]
        known = logprobs[rows, :width], entropies[rows, :width], None
        with _replaced(trainer, lambda *unused, known=known, **named: known, window.metrics):
            trainer.compute_loss(model, batch)


@contextmanager
def _replaced(trainer: Any, score: Callable[..., Any], metrics: dict[str, Any]) -> Iterator[None]:
    """The trainer takes its log-probs from `score`, and logs to `metrics`."""
    attributes = {"_get_per_token_logps_and_entropies": score, "_metrics": {"train": metrics}}
    before = {name: getattr(trainer, name) for name in attributes}
    try:
        vars(trainer).update(attributes)
        yield
    finally:
        vars(trainer).update(before)
