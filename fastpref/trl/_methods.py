"""Trainers that never ask for a fused head, as in TRL 1.14. Their log-prob methods are replaced by ones that do."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastpref._trainers.seams import around
from fastpref.trl._fused_head import FusedOutput
from fastpref.trl._settings import SAMPLING_KINDS, kind_of, stock_class

_METHOD = "_get_per_token_logps_and_entropies"


def offers_methods(trainer: Any) -> bool:
    """Whether the trainer has the methods that `redirect_methods` replaces, with the arguments that ours take."""
    stock = stock_class(trainer)
    if stock.__name__ == "SFTTrainer":
        return "num_valid_tokens" in inspect.getsource(stock.compute_loss)
    wanted = "compute_aux_loss" if stock.__name__ in SAMPLING_KINDS else "completion_mask"
    return hasattr(stock, _METHOD) and wanted in inspect.signature(getattr(stock, _METHOD)).parameters


def method_obstacles(trainer: Any) -> dict[str, bool]:
    """The options under which these trainers read full logits, or replace the model's forward."""
    kind, args = kind_of(trainer), trainer.args
    obstacles = {
        "use_liger_kernel": args.use_liger_kernel,
        "use_weighting": getattr(args, "use_weighting", False),
        "compute_metrics": trainer.compute_metrics is not None,
    }
    if kind == "SFTTrainer":
        obstacles |= {
            f"loss_type={args.loss_type!r}": args.loss_type != "chunked_nll",
            "label smoothing or compute_loss_func": bool(trainer.label_smoother or trainer.compute_loss_func),
        }
    return obstacles


def redirect_methods(trainer: Any) -> None:
    kind = kind_of(trainer)
    if kind == "SFTTrainer":
        around(trainer, "compute_loss", _sft_loss)
    elif kind in SAMPLING_KINDS:
        around(trainer, _METHOD, _rollout_logprobs)
    else:
        # Despite its name, this attribute only selects the path without logits. That path unwraps the model to read
        # its head. Ours calls the model, so it keeps the wrapper.
        trainer.use_liger_kernel = True
        trainer._forward_redirection = lambda wrapper, unwrapped, method, model, *others: method(wrapper, *others)
        trainer._fastpref_outputs = None
        around(trainer, _METHOD, _completion_logprobs)
        around(trainer, "_compute_loss", _loss_and_logit_metrics)


def _sft_loss(
    trainer: Any, compute_loss: Callable[..., Any], model: Any, inputs: Any, *others: Any, **named: Any
) -> Any:
    return compute_loss(model, {**inputs, "fused_lm_head": True}, *others, **named)


def _rollout_logprobs(
    trainer: Any,
    replaced: object,
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    compute_entropy: bool = False,
    compute_aux_loss: bool = False,
    **image_inputs: Any,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if given := [name for name, value in image_inputs.items() if value is not None]:
        raise ValueError(f"A patched {kind_of(trainer)} cannot take {given[0]} in this TRL release. Upgrade TRL.")
    labels = input_ids.masked_fill(attention_mask == 0, -100)
    labels[:, :-logits_to_keep] = -100
    common = {"fused_lm_head": True, "temperature": trainer.temperature}
    if compute_aux_loss:
        common["output_router_logits"] = True
    parts = zip(*(each.split(batch_size or len(labels)) for each in (input_ids, attention_mask, labels)), strict=True)
    outputs = [model(input_ids=ids, attention_mask=mask, labels=own, **common) for ids, mask, own in parts]
    return (
        torch.cat([each.log_probs for each in outputs])[:, -logits_to_keep:],
        torch.cat([each.entropy for each in outputs])[:, -logits_to_keep:] if compute_entropy else None,
        torch.stack([each.aux_loss for each in outputs]).mean() if compute_aux_loss else None,
    )


def _completion_logprobs(
    trainer: Any, replaced: object, model: Any, inputs: dict[str, Any], input_ids: Tensor, completion_mask: Tensor
) -> tuple[Tensor, Tensor | None, FusedOutput]:
    with trainer.accelerator.autocast():
        output = model(**inputs, labels=input_ids.masked_fill(completion_mask == 0, -100), fused_lm_head=True)
    for name in ("log_probs", "entropy", "mean_logits", "is_top1", "label_mask"):
        if name in output:
            output[name] = output[name][:, 1 - input_ids.shape[1] :]  # without PEFT's virtual tokens
    output.label_mask = completion_mask[:, 1:].bool()
    if trainer._fastpref_outputs is not None:
        trainer._fastpref_outputs.append(output)
    return output.log_probs, output.entropy, output


def _loss_and_logit_metrics(
    trainer: Any, compute_loss: Callable[..., Any], model: Any, inputs: Any, *others: Any
) -> Any:
    """Without logits, the stock loss leaves out the metrics that come from them. They are added here."""
    trainer._fastpref_outputs = outputs = list[Any]()
    try:
        loss = compute_loss(model, inputs, *others)
    finally:
        trainer._fastpref_outputs = None
    pairs = kind_of(trainer) == "DPOTrainer"
    policy = outputs[0 if pairs else int(trainer.calculate_KL)]  # KTO scores its mismatched rows first
    mask = policy.label_mask
    chosen = torch.arange(len(mask)) < len(mask) // 2 if pairs else torch.as_tensor(inputs["label"])
    chosen = chosen.to(mask.device, torch.bool)[:, None]
    means = {"logits/chosen": (policy.mean_logits, chosen), "logits/rejected": (policy.mean_logits, ~chosen)}
    if pairs:
        means["mean_token_accuracy"] = policy.is_top1, chosen
    for name, (values, rows) in means.items():
        total, count = (trainer.accelerator.gather_for_metrics((x * mask * rows).sum()).sum() for x in (values, 1))
        if count > 0 or pairs:
            metrics = trainer._metrics["train" if trainer.model.training else "eval"]
            metrics[name].append((total / count.clamp(min=1)).item())
    return loss
