"""Tell the packed passes which micro-batches make up an optimiser step, so that they carry its common prefixes.

GRPO and RLOO shuffle the rollouts over their micro-batches. So that a prompt is fed once, or carried for as short a
time as can be, rows change places within the step if the loss is a sum over rows, and otherwise whole micro-batches do.
The update stays the same. The logged metrics are means within each micro-batch, so they are computed afterwards on
TRL's own micro-batches, from the log-probs found.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import download, upload
from fastpref._trainers.seams import around, replaced
from fastpref.hf._adapter import Step
from fastpref.trl._settings import SAMPLING_KINDS, kind_of, settings_of, stock_class

_Inputs = dict[str, Any]
_ROW_SUMS = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")  # not "bnpo", a micro-batch's token mean
_IMAGES = ("pixel_values", "token_type_ids", "mm_token_type_ids")


def share_across_steps(trainer: Any) -> None:
    steps = vars(trainer).setdefault("_fastpref_steps", _Steps())
    around(trainer, "get_batch_samples", steps.get_batch_samples)
    around(trainer, "training_step", steps.training_step)
    samples = kind_of(trainer) in SAMPLING_KINDS
    around(trainer, "_compute_loss" if samples else "compute_loss", steps.compute_loss)
    around(trainer, "_inner_training_loop", steps.train)
    if samples:
        around(trainer, "_prepare_inputs", steps.prepare_rollouts)
        around(trainer, "_get_per_token_logps_and_entropies", _score_in_chunks)


class _Steps:
    def __init__(self) -> None:
        self._step: Step | None = None
        self._window: _Window | None = None
        self._left = 0  # micro-batches of this optimiser step that are still to come
        self._trains = False  # whether `training_step` is running

    def _end(self) -> None:
        if self._step is not None:
            self._step.drop()
        self._step = self._window = None

    def train(self, trainer: Any, loop: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        try:
            return loop(*arguments, **keywords)
        finally:
            self._end()

    def get_batch_samples(self, trainer: Any, get: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        while self._step is not None and self._step.index < len(self._step.batches):
            self._step.advance()  # an error, if a callback cut the last step short while a prefix was owed
        self._end()
        batches, _ = found = get(*arguments, **keywords)
        self._left = len(batches)
        if len(batches) > 1 and _shares(trainer) and kind_of(trainer) not in SAMPLING_KINDS:
            self._step = _step_of(trainer, _rows([(x["input_ids"], x.get("attention_mask")) for x in batches]))
        return found

    def prepare_rollouts(self, trainer: Any, prepare: Callable[..., _Inputs], rollouts: Any) -> _Inputs:
        inputs = prepare(rollouts)
        if not (self._trains and trainer.model.training):
            return inputs
        if self._step is None or self._window is None or inputs is not self._window.stock[self._step.index]:
            self._end()
            batches = trainer._buffered_inputs[trainer._step % trainer.args.steps_per_generation :][: self._left]
            if len(batches) < 2 or batches[0] is not inputs or not _shares(trainer) or "pixel_values" in inputs:
                return inputs
            parts = [[torch.cat([x[f"prompt_{y}"], x[f"completion_{y}"]], 1) for y in ("ids", "mask")] for x in batches]
            self._window = _Window.of(trainer, batches, rows := _rows(parts))
            self._step = _step_of(trainer, rows)
        return self._window.grouped[self._step.index]

    def compute_loss(self, trainer: Any, loss: Callable[..., Any], model: Any, *others: Any, **named: Any) -> Any:
        compute = partial(loss, model, *others, **named)
        if self._step is None or not (self._trains and trainer.model.training):
            return compute()
        with self._step.current():
            return compute() if self._window is None else self._window.loss(trainer, compute, model)

    def training_step(self, trainer: Any, step: Callable[..., Tensor], *arguments: Any, **keywords: Any) -> Tensor:
        try:
            self._trains = True
            loss = step(*arguments, **keywords)
            if self._step is not None:
                self._step.advance()
        except BaseException:
            self._end()
            raise
        finally:
            self._trains, self._left = False, self._left - 1
        if self._step is not None and self._step.index >= len(self._step.batches):
            self._end()
        return loss


def _shares(trainer: Any) -> bool:
    return settings_of(trainer).pack and settings_of(trainer).share


def _step_of(trainer: Any, rows: list[list[np.ndarray]]) -> Step:
    """LOMO and the layer-wise optimisers change the weights in every backward pass."""
    updates_early = any(name in str(trainer.args.optim).lower() for name in ("lomo", "layerwise"))
    return Step(rows, 0 if updates_early else settings_of(trainer).carry_mib)


def _rows(batches: list[Any]) -> list[list[np.ndarray]]:
    """The real tokens of each padded row, in one wait for the device."""
    host = download(*(x for ids, mask in batches for x in (ids, torch.ones_like(ids) if mask is None else mask)))
    pairs = zip(host[::2], host[1::2], strict=True)
    return [[row[real != 0] for row, real in zip(ids.long().numpy(), mask.numpy(), strict=True)] for ids, mask in pairs]


def _score_in_chunks(
    trainer: Any, score: Callable[..., Any], model: Any, ids: Tensor, mask: Tensor, *others: Any, **named: Any
) -> Any:
    """The reference's and the old log-probs of a whole generation, which TRL takes a micro-batch's rows at a time."""
    size = (others[1] if len(others) > 1 else named.get("batch_size")) or len(ids)
    has_images = any(named.get(name) is not None for name in _IMAGES)
    if torch.is_grad_enabled() or not _shares(trainer) or has_images or size >= len(ids):
        return score(model, ids, mask, *others, **named)

    def chunk(index: int) -> Any:
        rows = slice(index * size, (index + 1) * size)
        own = {name: x[rows] if isinstance(x, Tensor) else x for name, x in named.items()}
        return score(model, ids[rows], mask[rows], *others, **own)

    step = _step_of(trainer, _rows(list(zip(ids.split(size), mask.split(size), strict=True))))
    logprobs, entropies, aux = zip(*step.run(chunk), strict=True)
    entropy = None if entropies[0] is None else torch.cat(entropies)
    return torch.cat(logprobs), entropy, None if aux[0] is None else torch.stack(aux).mean()


@dataclass
class _Window:
    """The micro-batches that one generation gives to one optimiser step, in our order."""

    stock: list[_Inputs]
    grouped: list[_Inputs]
    order: Tensor | None  # for each row of `grouped`, its row in `stock`; None if nothing has moved
    metrics: dict[str, Any]  # where the trainer logs
    scores: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # log-probs and entropies of each one done

    @classmethod
    def of(cls, trainer: Any, batches: list[_Inputs], rows: list[list[np.ndarray]]) -> "_Window":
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
def _log_stock_batches(trainer: Any, model: Any, window: _Window, order: Tensor) -> None:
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
