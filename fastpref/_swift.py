"""ms-swift's trainers for DPO, KTO, GRPO and reward models."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from fastpref._trainers.report import show_saving
from fastpref._trainers.seams import around, check_seam, replaced
from fastpref._trainers.stand_ins import Scorer, StandIn, packed_backbone
from fastpref._trainers.vision import as_text
from fastpref.hf._adapter import HeadOutputs, ModelHandle, Pack

Method = Callable[..., Any]
_check = partial(check_seam, release="ms-swift 4.6.0")


def patch(trainer: Any, pack: Pack) -> None:
    kind = type(trainer)
    if kind.__name__ not in _SEAMS:
        raise ValueError("of ms-swift's trainers, fastpref serves those of rlhf_type dpo, kto, grpo and rm")
    name, parameters, answer = _SEAMS[kind.__name__]
    _check(kind, name, parameters)
    if answer in (_pairs, _rows):
        _check(kind, "get_per_token_logps", "self, logits, labels, label_pad_token_id, reduction")
        _check(kind, "get_use_logits_to_keep", "self, default_value")
    core, template = ModelHandle.of(trainer.model).core, trainer.template
    rewards = answer is _reward_loss
    obstacles = {
        "fastpref does not serve sequence parallelism": template.sequence_parallel_size > 1,
        "use_liger_kernel takes its loss past fastpref": getattr(trainer, "use_liger_loss", False),
        "it has no vocabulary to fuse, and packing is off": rewards and not pack,
        "it has no vocabulary to fuse, and padding_free packs it": rewards and template.padding_free,
        "its model does not score one token with a `score` layer": rewards and not hasattr(core, "score"),
    }
    for obstacle, applies in obstacles.items():
        if applies:
            raise ValueError(obstacle)
    saving = show_saving(trainer, pack)
    around(trainer, name, partial(answer, pack if rewards else (_TextScorer if pack else Scorer)(saving, pack)))


class _TextScorer(Scorer):
    def score(self, model: Any, inputs: dict[str, Any], labels: Tensor, *, stats: bool) -> HeadOutputs:
        return super().score(model, as_text(inputs), labels, stats=stats)


def _pairs(scorer: Scorer, trainer: Any, method: Method, model: Any, batch: Any, is_ref_model: bool = False) -> Any:
    return _with_stand_in(scorer, trainer, partial(method, is_ref_model=is_ref_model), model, batch, not is_ref_model)


def _rows(scorer: Scorer, trainer: Any, method: Method, model: Any, batch: Any) -> Any:
    return _with_stand_in(scorer, trainer, method, model, batch, True)


def _with_stand_in(scorer: Scorer, trainer: Any, method: Method, model: Any, batch: Any, stats: bool) -> Any:
    if not scorer.serves(model):
        return method(model, batch)

    def labels_of(ids: Tensor) -> Any:
        """KTO's batch holds two sets of rows, under different prefixes."""
        return next(batch[name.replace("input_ids", "labels")] for name, value in batch.items() if value is ids)

    def per_token(logits: Tensor, labels: Tensor, label_pad_token_id: int, reduction: str = "mean") -> Any:
        logprobs, means = logits.unbind(-1)
        return logprobs, means * (scorer.vocab_size(model) if reduction == "sum" else 1), labels != label_pad_token_id

    with replaced(trainer, get_per_token_logps=per_token, get_use_logits_to_keep=lambda default: False):
        return method(StandIn(scorer, model, labels_of, stats), batch)


def _rollouts(
    scorer: Scorer,
    trainer: Any,
    method: Method,
    model: Any,
    model_inputs: dict[str, Any],
    logits_to_keep: int,
    input_ids: Tensor,
    compute_entropy: bool = False,
) -> Any:
    if not scorer.serves(model):
        return method(model, model_inputs, logits_to_keep, input_ids, compute_entropy)
    mask = model_inputs.get("attention_mask")
    labels = input_ids.clone() if mask is None else input_ids.masked_fill(mask == 0, -100)
    labels[:, :-logits_to_keep] = -100
    scored = scorer.score(model, model_inputs | {"temperature": trainer.temperature}, labels, stats=compute_entropy)
    logprobs, *others = (values[:, -logits_to_keep:] for values in scored.values)
    return logprobs, others[0] if compute_entropy else None


def _reward_loss(pack: Pack, trainer: Any, method: Method, model: Any, *others: Any, **named: Any) -> Any:
    with packed_backbone(model, pack):
        return method(model, *others, **named)


_SEAMS: dict[str, tuple[str, str, Method]] = {
    "DPOTrainer": ("concatenated_forward", "self, model, batch, is_ref_model", _pairs),
    "KTOTrainer": ("forward", "self, model, batch", _rows),
    "GRPOTrainer": (
        "_get_logps_via_local_forward",
        "self, model, model_inputs, logits_to_keep, input_ids, compute_entropy",
        _rollouts,
    ),
    "RewardTrainer": ("compute_loss", "self, model, inputs, return_outputs, num_items_in_batch", _reward_loss),
}
