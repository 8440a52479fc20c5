"""Trainers that never ask for a fused head: distillation, GKD, ORPO, CPO and online DPO.

In each, one method turns a model and a batch into log-probs or a divergence. That method is replaced.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref._common.types import DivergenceKind, TokenDivergence
from fastpref._trainers.mean_logits import with_mean_logits
from fastpref._trainers.seams import around
from fastpref.hf._adapter import ModelHandle, Request, Teacher, compare, of_labels, score, teacher_of
from fastpref.trl._settings import kind_of, settings_of, stock_class

_IMAGE_INPUTS = ("pixel_values", "pixel_attention_mask", "image_sizes", "image_grid_thw", "mm_token_type_ids")
_DISTILLATION_INPUTS = (*_IMAGE_INPUTS, "spatial_shapes", "token_type_ids", "image_position_ids")


def teachers_of(trainer: Any) -> dict[Any, Any]:
    """By their ids. Older releases have one teacher, and other trainers none."""
    if kind_of(trainer) not in ("DistillationTrainer", "GKDTrainer"):
        return {}
    return getattr(trainer, "teacher_models", None) or {None: trainer.teacher_model}


def _request(trainer: Any, model: Any, inputs: dict[str, Any], labels: Tensor, *, shifted: bool = False) -> Request:
    settings = settings_of(trainer)
    keywords = inputs | {"workspace_mib": settings.workspace_mib, "backend": settings.backend}
    how: dict[str, Any] = {"pack": settings.pack and "auto", "share": settings.share, "stock": True, "shifted": shifted}
    return of_labels(ModelHandle.of(model), keywords, labels, **how)


def _teacher(trainer: Any, model: Any, inputs: dict[str, Any], labels: Tensor) -> Teacher:
    model.eval()
    return teacher_of(_request(trainer, model, inputs, labels))


def _mean_divergence(trainer: Any, count: Any) -> tuple[DivergenceKind, float, Callable[[TokenDivergence], Tensor]]:
    """TRL's β runs from the forward KL at 0, through JSD, to the reverse KL at 1."""
    ends: dict[float, DivergenceKind] = {0: "forward_kl", 1: "reverse_kl"}
    return ends.get(trainer.beta, "jsd"), trainer.beta, lambda values: values.divergence.sum() / count


def _distillation_loss(trainer: Any, replaced: object, model: Any, batch: Any, count: Any) -> tuple[Tensor, ...]:
    ids, mask = (torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], 1) for name in ("ids", "mask"))
    scored = batch["completion_mask"] * batch.get("tool_mask", 1) != 0
    labels = ids.masked_fill(~torch.nn.functional.pad(scored, (ids.shape[1] - scored.shape[1], 0)), -100)
    shared = {name: batch[name] for name in _DISTILLATION_INPUTS if name in batch}
    shared["temperature"] = trainer.temperature
    models, teachers, rows_of = teachers_of(trainer), [], []
    owners = batch["teacher_id"] if getattr(trainer, "_multi_teacher", False) else [next(iter(models))] * len(ids)
    with trainer.accelerator.autocast():
        for name, teacher in models.items():
            rows_of.append(rows := [row for row, owner in enumerate(owners) if owner == name])
            if rows or trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled:  # where other ranks wait for its pass
                own = rows or [0]
                inputs = shared | {"input_ids": ids[own], "attention_mask": mask[own]}
                found = _teacher(trainer, teacher, inputs, labels[own])
                teachers.append(found if len(rows) == len(ids) else found.of_rows(rows, len(ids)))
        request = _request(trainer, model, shared | {"input_ids": ids, "attention_mask": mask}, labels)
        mean = _mean_divergence(trainer, scored.sum().clamp(min=1) if count is None else count)
        loss, divergence, _, _, entropy = compare(request, teachers, *mean).values
    results = loss, entropy.detach().sum(), scored.sum()
    if not hasattr(trainer, "teacher_models"):
        return results
    by_row = torch.stack([divergence.detach().sum(1), scored.sum(1)])
    return *results, torch.stack([by_row[:, rows].sum(1) for rows in rows_of], 1)


def _gkd_loss(
    trainer: Any,
    stock: Callable[..., Any],
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Any = None,
) -> Any:
    if return_outputs:  # they are the student's logits
        return stock(model, inputs, return_outputs, num_items_in_batch)
    tokens, labels = {name: inputs[name] for name in ("input_ids", "attention_mask")}, inputs["labels"]
    count = (labels[:, 1:] != -100).sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    teacher = _teacher(trainer, trainer.teacher_model, tokens, labels)
    return compare(_request(trainer, model, tokens, labels), [teacher], *_mean_divergence(trainer, count)).values[0]


def _pair_scores(trainer: Any, replaced: object, model: Any, batch: Any) -> tuple[Tensor, ...]:
    """ORPO's and CPO's `concatenated_forward`. They only log the mean of its logits, so each side's stands for them."""
    is_orpo, pairs = kind_of(trainer) == "ORPOTrainer", len(batch["chosen_labels"])
    padding = trainer.padding_value if is_orpo else trainer.pad_token_id
    joined = trainer.concatenated_inputs(batch, padding_value=padding, device=trainer.accelerator.device)
    ids, mask, labels = (joined[f"concatenated_{name}"] for name in ("input_ids", "attention_mask", "labels"))
    answers = labels[:, 1:] != -100
    in_nll = (mask[:, 1:] == 1 if is_orpo else answers).clone()  # ORPO's has the prompt too
    in_nll[pairs:] = False
    inputs = {"input_ids": ids, "attention_mask": mask} | (
        {"output_router_logits": True} if trainer.aux_loss_enabled else {}
    )
    # Every position has a mean logit, even the last, but only those that are wanted are scored.
    request = _request(trainer, model, inputs, torch.where(labels == -100, ids, labels).roll(-1, 1), shifted=True)
    wanted = torch.nn.functional.pad(answers | in_nll, (0, 1))
    (logprobs, means, present), aux_loss, _ = with_mean_logits(request, wanted)
    logprobs, last = logprobs[:, :-1], -1 if is_orpo else None
    logps = logprobs.masked_fill(~answers, 0).sum(1)
    if is_orpo or trainer.loss_type in ("ipo", "simpo"):
        logps = logps / answers.sum(1)
    nll = (
        -logprobs.masked_fill(~in_nll, 0).sum() / in_nll.sum() if is_orpo or trainer.cpo_alpha else logps.new_zeros(())
    )
    sums, counts = (each[:, :last].reshape(2, -1).sum(1) for each in (means, present))
    results = *logps.split(pairs), *(sums / counts), nll
    return (*results, logps.new_zeros(()) if aux_loss is None else aux_loss) if trainer.aux_loss_enabled else results


def _online_logprobs(
    trainer: Any,
    replaced: object,
    model: Any,
    prompt_ids: Tensor,
    prompt_mask: Tensor,
    completion_ids: Tensor,
    completion_mask: Tensor,
    vision_inputs: Any = None,
) -> Tensor:
    """Online DPO's `_forward`. Its logged KL and entropy count the padding after a completion, so that is scored."""
    width = completion_ids.shape[1]
    cut = max(prompt_ids.shape[1] + width - trainer.max_length, 0) if vision_inputs is None else 0
    ids, mask = (
        torch.cat([prompt_ids[:, cut:], completion_ids], 1),
        torch.cat([prompt_mask[:, cut:], completion_mask], 1),
    )
    inputs = {name: vision_inputs[name] for name in _IMAGE_INPUTS if name in (vision_inputs or ())}
    if "mm_token_type_ids" in inputs:
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(inputs["mm_token_type_ids"], (0, width))
    first, labels = max(ids.shape[1] - width - 1, 0), torch.full_like(ids, -100)
    labels[:, first : first + width] = completion_ids
    request = _request(trainer, model, inputs | {"input_ids": ids, "attention_mask": mask}, labels, shifted=True)
    return score(request, stats=False).values[0][:, first : first + width]


class _Replacement(NamedTuple):
    method: str
    ours: Callable[..., Any]
    bypassed: tuple[str, ...] = ()  # the methods that the stock one calls, and ours does not


_REPLACEMENTS = {
    "DistillationTrainer": _Replacement("_compute_loss", _distillation_loss, ("_get_last_hidden_state",)),
    "GKDTrainer": _Replacement("compute_loss", _gkd_loss, ("generalized_jsd_loss",)),
    "ORPOTrainer": _Replacement("concatenated_forward", _pair_scores, ("get_batch_logps",)),
    "CPOTrainer": _Replacement("concatenated_forward", _pair_scores, ("get_batch_logps",)),
    "OnlineDPOTrainer": _Replacement("_forward", _online_logprobs),
}


def own_loss_obstacles(trainer: Any) -> dict[str, bool]:
    """A subclass's version of a method that we replace would be dropped."""
    stock, (method, _, bypassed) = stock_class(trainer), _REPLACEMENTS[kind_of(trainer)]
    mend = "Call fastpref.hf.model_logprobs or model_divergence_loss in it"
    return {
        f"a {stock.__name__} with its own {name}. {mend}": getattr(type(trainer), name) is not getattr(stock, name)
        for name in (method, *bypassed)
    }


def replace_loss(trainer: Any) -> None:
    if kind_of(trainer) == "DistillationTrainer":  # which unwraps the student to read its head. We call it.
        trainer._forward_redirection = lambda wrapper, unwrapped, method, model, *others: method(wrapper, *others)
    around(trainer, *_REPLACEMENTS[kind_of(trainer)][:2])
