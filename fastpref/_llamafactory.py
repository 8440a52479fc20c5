"""LLaMA-Factory's trainers for DPO, KTO and reward models."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fastpref._trainers.mean_logits import with_mean_logits
from fastpref._trainers.report import show_saving
from fastpref._trainers.seams import around, check_seam, replaced
from fastpref._trainers.stand_ins import Scorer, packed_backbone
from fastpref._trainers.vision import as_text
from fastpref.hf._adapter import ModelHandle, Pack, of_labels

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
    stand_in = partial(_stand_in, pack, bool(pack) and _may_skip_vision(trainer))
    around(trainer, name, partial(answer, Scorer(show_saving(trainer, pack), pack), stand_in))


def _pairs(
    scorer: Scorer, stand_in: Method, trainer: Any, method: Method, model: Any, batch: Any, is_ref_model: bool = False
) -> Any:
    if not scorer.serves(model):
        return method(model, batch, is_ref_model)
    with replaced(sys.modules[type(trainer).__module__], get_batch_logps=_summed):
        found = method(partial(stand_in, model, batch["labels"], not is_ref_model), batch, is_ref_model)
    for name in ("chosen_logits", "rejected_logits"):
        found[name] = found[name][..., 1].sum() / found[name][..., 2].sum()  # the trainer logs the mean
    return found


def _rows(
    scorer: Scorer, stand_in: Method, trainer: Any, method: Method, model: Any, batch: Any, prefix: str = ""
) -> Any:
    if not scorer.serves(model):
        return method(model, batch, prefix)
    with replaced(sys.modules[type(trainer).__module__], get_batch_logps=_summed):
        logits, *logps = method(partial(stand_in, model, batch[f"{prefix}labels"], not prefix), batch, prefix)
    return logits[..., 1] * scorer.vocab_size(model), *logps  # the trainer logs the sum


def _stand_in(pack: Pack, skips_vision: bool, model: Any, labels: Tensor, is_logged: bool, /, **inputs: Any) -> Any:
    """For the model's call. Its "logits" are the three values of `with_mean_logits`, which cover a prompt if logged."""
    following = torch.nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    every = following.clamp(min=0) if is_logged else following
    handle = ModelHandle.of(model)
    inputs = _without_blank_image(handle.core.config, inputs) if skips_vision else inputs
    request = of_labels(handle, inputs, every, pack=pack, stock=True, shifted=True)
    return SimpleNamespace(logits=torch.stack(with_mean_logits(request, following != -100).values, -1))


def _may_skip_vision(trainer: Any) -> bool:
    """Text gets a blank image in its padding, so that all ranks run vision layers that are trained or split."""
    tuning, deepspeed = trainer.finetuning_args, trainer.accelerator.state.deepspeed_plugin
    is_frozen = tuning.freeze_vision_tower and tuning.freeze_multi_modal_projector
    is_split = trainer.is_fsdp_enabled or (deepspeed is not None and deepspeed.zero_stage == 3)
    return is_frozen and not (is_split or tuning.additional_target or tuning.freeze_extra_modules)


def _without_blank_image(config: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    image = getattr(config, "image_token_id", None)
    if image is None or "pixel_values" not in inputs or "cross_attention_mask" in inputs:
        return inputs
    real = inputs["attention_mask"] != 0
    if (inputs["input_ids"][real] == image).any():
        return inputs
    types = {name: x * real for name, x in inputs.items() if name.endswith("token_type_ids")}
    text = {name: x for name, x in inputs.items() if name not in ("pixel_values", "image_grid_thw")} | types
    return inputs if (packable := as_text(text)) is text else packable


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
