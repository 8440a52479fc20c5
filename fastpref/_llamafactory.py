"""LLaMA-Factory's trainers for DPO, KTO and reward models."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastpref._trainers.report import show_saving
from fastpref._trainers.seams import around, check_seam, replaced
from fastpref._trainers.stand_ins import Scorer, StandIn, packed_backbone
from fastpref.hf._adapter import ModelHandle, Pack

Method = Callable[..., Any]
_check = partial(check_seam, release="LLaMA-Factory 0.9.5")


def patch(trainer: Any, pack: Pack) -> None:
    kind = type(trainer)
    core = ModelHandle.of(trainer.model).core
    if kind.__name__ == "PairwiseTrainer":
        _check(kind, "compute_loss", "self, model, inputs, return_outputs, kwargs")
        keeps = "logits_to_keep" in inspect.signature(core.forward).parameters
        show_saving(trainer, pack)
        fewer_logits: dict[str, Any] = {"logits_to_keep": 1, "labels": None} if keeps else {}
        around(trainer, "compute_loss", partial(_reward_loss, pack, fewer_logits))
        return
    if kind.__name__ not in _SEAMS:
        raise ValueError("of LLaMA-Factory's stages, fastpref serves dpo, kto and rm")
    name, parameters, answer = _SEAMS[kind.__name__]
    _check(kind, name, parameters, calls="get_batch_logps")
    _check(sys.modules[kind.__module__], "get_batch_logps", "logits, labels, label_pad_token_id, ld_alpha")
    if trainer.data_collator.label_pad_token_id != -100:
        raise ValueError("with ignore_pad_token_for_loss off, it trains on the padding")
    around(trainer, name, partial(answer, Scorer(show_saving(trainer, pack), pack)))


def _pairs(scorer: Scorer, trainer: Any, method: Method, model: Any, batch: Any, is_ref_model: bool = False) -> Any:
    if not scorer.serves(model):
        return method(model, batch, is_ref_model)
    labels = batch["labels"]
    with replaced(sys.modules[type(trainer).__module__], get_batch_logps=_summed):
        found = method(StandIn(scorer, model, lambda ids: labels, stats=not is_ref_model), batch, is_ref_model)
    for name, scored in zip(("chosen_logits", "rejected_logits"), (labels[:, 1:] != -100).chunk(2), strict=True):
        found[name] = found[name][..., 1].sum() / scored.sum()  # the trainer logs the mean
    return found


def _rows(scorer: Scorer, trainer: Any, method: Method, model: Any, batch: Any, prefix: str = "") -> Any:
    if not scorer.serves(model):
        return method(model, batch, prefix)
    stand_in = StandIn(scorer, model, lambda ids: batch[f"{prefix}labels"], stats=not prefix)
    with replaced(sys.modules[type(trainer).__module__], get_batch_logps=_summed):
        logits, *logps = method(stand_in, batch, prefix)
    return logits[..., 1] * scorer.vocab_size(model), *logps  # the trainer logs the sum


def _summed(logits: Tensor, labels: Tensor, ld_alpha: float | None = None) -> tuple[Tensor, Tensor]:
    """`get_batch_logps`, for a stand-in's logits."""
    logprobs, scored = logits[:, :-1, 0], labels[:, 1:] != -100
    lengths = scored.sum(1)
    if ld_alpha is not None:  # unlike `desensitized_logps`, it counts the tokens between a chat's answers too
        ends = scored.int().argmax(1) + lengths.view(2, -1).amin(0).repeat(2)
        columns = torch.arange(scored.shape[1], device=ends.device)
        logprobs = torch.where(columns < ends[:, None], logprobs, ld_alpha * logprobs)
    return logprobs.sum(1), lengths


def _reward_loss(
    pack: Pack,
    unread: dict[str, Any],
    trainer: Any,
    method: Method,
    model: Any,
    inputs: Any,
    *others: Any,
    **named: Any,
) -> Any:
    """The value head sits on a language model, whose logits and loss nobody reads."""
    with packed_backbone(model, pack):
        return method(model, {**inputs, **unread}, *others, **named)


_SEAMS: dict[str, tuple[str, str, Method]] = {
    "CustomDPOTrainer": ("concatenated_forward", "self, model, batch, is_ref_model", _pairs),
    "CustomKTOTrainer": ("forward", "self, model, batch, prefix", _rows),
}
