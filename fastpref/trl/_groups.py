"""Keep a prompt's rollouts side by side, so that it is fed once, or carried for as short a time as can be.

GRPO and RLOO shuffle the rollouts over their micro-batches. Here, within one optimiser step, rows change places if the
loss is a sum over rows, and otherwise whole micro-batches do. So the update stays the same. The logged metrics are
means within each micro-batch, so they are computed afterwards on TRL's own micro-batches, from the log-probs found.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import upload
from fastpref._trainers.seams import replaced
from fastpref.trl._settings import stock_class

Batch = dict[str, Any]
_ROW_SUMS = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")  # not "bnpo", a micro-batch's token mean


@dataclass
class Window:
    """The micro-batches that one generation gives to one optimiser step, in our order."""

    stock: list[Batch]
    grouped: list[Batch]
    order: Tensor | None  # for each row of `grouped`, its row in `stock`; None if nothing has moved
    metrics: dict[str, Any]  # where the trainer logs
    scores: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # log-probs and entropies of each one done

    @classmethod
    def of(cls, trainer: Any, batches: list[Batch], rows: list[list[np.ndarray]]) -> "Window":
        """`rows` are the batches' tokens on the host. They are put in the new order too."""
        metrics, flat = trainer._metrics["train"], [row for own in rows for row in own]
        if len(batches) < 2 or not _may_reorder(trainer):
            return cls(batches, batches, None, metrics)
        ranks = np.argsort(sorted(range(len(flat)), key=lambda row: flat[row].tobytes()))
        bounds = np.cumsum([len(own) for own in rows])[:-1]
        parts = np.split(np.arange(len(flat)), bounds)
        if _is_row_sum(trainer):
            parts = np.split(ranks.argsort(), bounds)
            names = [name for name, value in batches[0].items() if isinstance(value, Tensor) and value.ndim > 0]
            order = upload(np.concatenate(parts), batches[0]["prompt_ids"].device)
            moved = {name: _joined([x[name] for x in batches])[order].tensor_split(bounds.tolist()) for name in names}
            grouped = [batch | {name: moved[name][index] for name in names} for index, batch in enumerate(batches)]
        else:
            turns = sorted(range(len(parts)), key=lambda index: ranks[parts[index]].min())
            parts, grouped = [parts[index] for index in turns], [batches[index] for index in turns]
            order = upload(np.concatenate(parts), batches[0]["prompt_ids"].device)
        rows[:] = [[flat[row] for row in part] for part in parts]
        return cls(batches, grouped, order, metrics)

    def loss(self, trainer: Any, compute_loss: Callable[[], Tensor], model: Any) -> Tensor:
        if self.order is None or len(self.scores) == len(self.stock):  # the second while the logs are made
            return compute_loss()
        score = trainer._get_per_token_logps_and_entropies

        def record(*arguments: Any, **keywords: Any) -> Any:
            logprobs, entropies, _ = found = score(*arguments, **keywords)
            self.scores.append((logprobs.detach(), entropies.detach()))
            return found

        with _replaced(trainer, record, defaultdict(list)):
            loss = compute_loss()
        if len(self.scores) == len(self.stock):
            _log_stock_batches(trainer, model, self, self.order)
        return loss


def _may_reorder(trainer: Any) -> bool:
    """Whether a micro-batch's loss depends on its own rows alone, and can be evaluated again. All ranks agree."""
    stock = stock_class(trainer)
    return (
        all(getattr(type(trainer), name) is getattr(stock, name) for name in ("compute_loss", "_compute_loss"))
        and getattr(trainer, "top_entropy_quantile", 1.0) == 1.0  # a quantile over all ranks
        and not getattr(trainer.args, "use_adaptive_entropy", False)
        and not trainer.aux_loss_enabled
    )


def _is_row_sum(trainer: Any) -> bool:
    """Whether each row's gradient is the same in whichever micro-batch it stands. RLOO's one loss is a mean of rows."""
    return getattr(trainer, "loss_type", "grpo") in _ROW_SUMS and not getattr(trainer.args, "entropy_coef", 0.0)


def _joined(tensors: Sequence[Tensor]) -> Tensor:
    """TRL trims each micro-batch to its longest completion. The zeros added here are masked, and so never fed."""
    if tensors[0].ndim == 1:
        return torch.cat(list(tensors))
    return torch.nn.utils.rnn.pad_sequence([row for tensor in tensors for row in tensor], batch_first=True)


@torch.no_grad()
def _log_stock_batches(trainer: Any, model: Any, window: Window, order: Tensor) -> None:
    logprobs, entropies = (_joined(each) for each in zip(*window.scores, strict=True))
    parts = order.argsort().split([len(batch["prompt_ids"]) for batch in window.stock])
    for batch, rows in zip(window.stock, parts, strict=True):
        width = batch["completion_ids"].shape[1]
        known = logprobs[rows, :width], entropies[rows, :width], None
        with _replaced(trainer, lambda *unused, known=known, **named: known, window.metrics):
            trainer.compute_loss(model, batch)


def _replaced(trainer: Any, score: Callable[..., Any], metrics: dict[str, Any]) -> AbstractContextManager[None]:
    """The trainer takes its log-probs from `score`, and logs to `metrics`."""
    return replaced(trainer, _get_per_token_logps_and_entropies=score, _metrics={"train": metrics})
