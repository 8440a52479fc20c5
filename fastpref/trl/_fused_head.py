"""TRL's trainers ask a model for log-probs with `model(..., labels=, fused_lm_head=True)`. This answers that call.

`RewardTrainer` has no vocabulary to fuse. It is given a flag of its own, under which its classifier runs packed.
"""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from types import MethodType
from typing import Any, NamedTuple

import torch
from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager
from torch import Tensor
from transformers.modeling_outputs import SequenceClassifierOutputWithPast
from transformers.utils import ModelOutput

from fastpref._trainers.seams import around
from fastpref.hf._adapter import ModelHandle, backbone_states, score_padded
from fastpref.trl._settings import SAMPLING_KINDS, Settings, kind_of, settings_of

Forward = Callable[..., Any]
_STATISTICS = ("log_probs", "entropy", "is_top1", "mean_logits", "log_sum_sq_probs")  # TRL's names for `TokenStats`


class _Call(NamedTuple):
    core: Any  # the model that was called
    own_forward: Forward  # its unpatched forward
    inputs: dict[str, Any]  # without those that are None, which PEFT passes on
    compile: Callable[[Forward], Forward]  # `torch.compile` if the caller was being compiled, or else the identity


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
    _answer_flag(core, "fused_lm_head", answer, trainer.accelerator)


def handle_of(trainer: Any, model: Any) -> ModelHandle:
    if kind_of(trainer) == "RewardTrainer":
        return ModelHandle.of(ModelHandle.of(model).core.base_model)._replace(headless=True)
    return ModelHandle.of(model)._replace(float32_head=getattr(trainer.args, "cast_lm_head_to_fp32", False))


def _answer(options: dict[str, Any], how: dict[str, Any], float32_head: bool, call: _Call) -> FusedOutput:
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
    _answer_flag(core, "fastpref_pack", partial(_classify, settings), trainer.accelerator)
    around(trainer, "compute_loss", _flagged)


def _flagged(trainer: Any, loss: Callable[..., Any], model: Any, inputs: Any, *others: Any, **named: Any) -> Any:
    return loss(model, {**inputs, "fastpref_pack": settings_of(trainer).pack}, *others, **named)


def _classify(settings: Settings, call: _Call) -> Any:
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


def _answer_flag(core: Any, flag: str, answer: Callable[[_Call], Any], accelerator: Any) -> None:
    """Calls of `core` with `flag=True` go to `answer`, and all others to the model's own forward.

    The new method refers to no model but its `self`, and nothing else is stored on the model. So a deep copy runs its
    own weights, and a pickle holds a plain model.
    """
    own_forward = _unbound(_beneath_patches(core.forward))
    compiler = partial(torch.compile, **{"dynamic": True} | accelerator.state.dynamo_plugin.to_kwargs())

    @torch.compiler.disable  # an answer plans on the host, differently for each batch, and compiles only the model
    def eagerly(self: Any, inputs: dict[str, Any], compiling: bool) -> Any:
        given = {name: value for name, value in inputs.items() if value is not None}
        call = _Call(self, MethodType(own_forward, self), given, compiler if compiling else lambda same: same)
        # Transformers' layers share decorators, so between graph breaks one frame is compiled for each kind of layer.
        limit = max(torch._dynamo.config.recompile_limit, 32)
        with torch._dynamo.config.patch(recompile_limit=limit) if compiling else nullcontext():
            return answer(call)

    @wraps(type(core).forward)  # generation checks its keywords against the signature
    def forward(self: Any, *arguments: Any, **inputs: Any) -> Any:
        if not inputs.pop(flag, False):
            return own_forward(self, *arguments, **inputs)
        if arguments:
            (inputs["input_ids"],) = arguments
        return eagerly(self, inputs, torch.compiler.is_compiling())

    core.forward = MethodType(forward, core)
    if "_original_forward" in vars(core):  # Accelerate had put the forward under autocast
        core._original_forward = core.forward
        autocast = get_mixed_precision_context_manager(accelerator.native_amp, accelerator.autocast_handler)
        if isinstance(autocast, torch.autocast):
            core.forward = MethodType(convert_outputs_to_fp32(autocast(forward)), core)


def _beneath_patches(forward: Any) -> Any:
    """`forward` without Accelerate's autocast, TRL's fused head and our own patch.

    TRL's patch must go because it holds on to the model that it was made for, also in a deep copy.
    """
    function = getattr(forward, "__func__", forward)
    if not inspect.isfunction(function):
        return forward
    module = function.__globals__.get("__name__", "")
    if module == convert_outputs_to_fp32.__module__:
        inner = function.__wrapped__.__wrapped__.__wrapped__  # type: ignore[attr-defined]  # two casts and autocast
    elif module == __name__ or module.startswith("trl."):
        held = inspect.getclosurevars(function).nonlocals
        if "original_forward" in held:
            return _beneath_patches(held["original_forward"])
        inner = held.get("own_forward")
    else:
        inner = None
    if inner is None:
        return forward
    return _beneath_patches(MethodType(inner, forward.__self__) if inspect.ismethod(forward) else inner)


def _unbound(forward: Any) -> Forward:
    """`forward` as a function that takes the model first."""
    if inspect.ismethod(forward):
        return forward.__func__
    if isinstance(forward, partial) and [isinstance(x, torch.nn.Module) for x in forward.args] == [True]:
        return partial(forward.func, **forward.keywords)  # the form of Accelerate's offloading hook
    return lambda model, *arguments, **inputs: forward(*arguments, **inputs)
