"""TRL's trainers ask a model for log-probs with `model(..., labels=, fused_lm_head=True)`. This answers that call.

`RewardTrainer` has no vocabulary to fuse. It is given a flag of its own, under which its classifier runs packed.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutputWithPast
from transformers.utils import ModelOutput

from fastpref._trainers.seams import around
from fastpref.hf._adapter import ModelHandle, backbone_states, score_padded
from fastpref.trl._hooks import Call, answer_flag
from fastpref.trl._settings import SAMPLING_KINDS, Settings, kind_of, settings_of

_STATISTICS = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")  # TRL's names for `TokenStats`


@dataclass
class FusedOutput(ModelOutput):
    """The fields of TRL's `FusedCausalLMOutput`. Those for each token are `[B, T − 1]`, and 0 without a label."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    entropy: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    mean_logits: Tensor | None = None
    is_top1: Tensor | None = None
    score_log_probs: Tensor | None = None
    label_mask: Tensor | None = None
    aux_loss: Tensor | None = None

    # The sums that an `SFTTrainer` without a fused head reads.
    num_valid_tokens = property(lambda self: self.label_mask.sum())
    num_correct_tokens = property(lambda self: self.is_top1.sum())
    entropy_sum = property(lambda self: self.entropy.detach().sum())


def fuse_head(trainer: Any, core: Any, settings: Settings, *, stats: bool) -> None:
    options: dict[str, Any] = {"workspace_mib": settings.workspace_mib, "backend": settings.backend}
    if kind_of(trainer) in SAMPLING_KINDS:
        options["temperature"] = trainer.temperature
    # Knowing that the entropy will get a gradient saves a frozen head one matmul. It never changes a result.
    how = {"stats": stats, "entropy_grad": getattr(trainer, "_entropy_bonus_enabled", False)}
    how |= {"pack": settings.pack and "auto", "share": settings.share}  # a batch with images runs as it is
    answer = partial(_answer, options, how, handle_of(trainer, core).float32_head)
    answer_flag(core, "fused_lm_head", answer, trainer.accelerator)


def handle_of(trainer: Any, core: Any) -> ModelHandle:
    if kind_of(trainer) == "RewardTrainer":
        return ModelHandle.of(core.base_model)._replace(headless=True)
    return ModelHandle.of(core)._replace(float32_head=getattr(trainer.args, "cast_lm_head_to_fp32", False))


def _answer(options: dict[str, Any], how: dict[str, Any], float32_head: bool, call: Call) -> FusedOutput:
    inputs = options | call.inputs
    if "shift_labels" in inputs:
        raise ValueError("A trainer patched by fastpref cannot take shift_labels. Pass labels, aligned with input_ids.")
    labels, num_tokens = inputs.pop("labels"), inputs.pop("num_items_in_batch", None)
    ids, support = inputs.pop("score_ids", None), inputs.pop("support_ids", None)
    configured = getattr(call.core.config.get_text_config(), "router_aux_loss_coef", 0.0)
    aux_loss_coef = inputs.pop("router_aux_loss_coef", configured)
    handle = ModelHandle(call.core, call.compile(call.own_forward), call.own_forward, float32_head=float32_head)
    scored = score_padded(handle, inputs, labels, ids=ids, support=support, **how)

    fields = dict(zip(_STATISTICS, scored.values, strict=False))
    if "entropy" in fields and fields["entropy"].requires_grad:  # a subclass may have an entropy bonus of its own
        fields["entropy"].register_hook(lambda grad: how.update(entropy_grad=how["entropy_grad"] or grad is not None))
    mask = labels[:, 1:] != -100
    loss = -fields["log_probs"].sum() / (mask.sum().clamp(min=1) if num_tokens is None else num_tokens)
    aux_loss = scored.aux_loss
    if aux_loss is not None:
        loss = loss + aux_loss_coef * aux_loss.to(loss.device)
    elif inputs.get("output_router_logits"):  # a model of a mixture's family that has no experts
        aux_loss = loss.new_zeros(())
    return FusedOutput(loss=loss, score_log_probs=scored.gathered, label_mask=mask, aux_loss=aux_loss, **fields)


def pools_last_token(core: Any) -> bool:
    """Transformers' classifiers with a `score` layer apply it to each row's last state. The others pool otherwise."""
    return hasattr(core, "score") and type(core).forward.__module__.startswith("transformers.")


def pack_classifier(trainer: Any, core: Any, settings: Settings) -> None:
    answer_flag(core, "fastpref_pack", partial(_classify, settings), trainer.accelerator)
    around(trainer, "compute_loss", _flagged)


def _flagged(trainer: Any, loss: Callable[..., Any], model: Any, inputs: Any, *others: Any, **named: Any) -> Any:
    return loss(model, {**inputs, "fastpref_pack": settings_of(trainer).pack}, *others, **named)


def _classify(settings: Settings, call: Call) -> Any:
    core, inputs = call.core, call.inputs
    if any(torch.is_tensor(x) and name not in ("input_ids", "attention_mask", "margin") for name, x in inputs.items()):
        return call.own_forward(**inputs)
    # The classifier reads the last token that differs from the padding token. Where that is EOS, it stops before EOS.
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    columns = torch.arange(ids.shape[1], device=ids.device)
    last = (columns * (ids != core.config.get_text_config().pad_token_id)).argmax(1, keepdim=True)
    backbone = ModelHandle(core.base_model, call.compile(core.base_model), core.base_model)
    states = backbone_states(backbone, ids, mask * (columns <= last), pack="auto", share=settings.share, stock=True)
    return SequenceClassifierOutputWithPast(logits=core.score(states))
