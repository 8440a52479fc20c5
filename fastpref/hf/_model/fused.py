"""A model's own forward pass, with the fused log-probs in place of its head."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref._api.inputs import prepare
from fastpref._api.options import Options, split_head_options
from fastpref._api.scores import locate, scores_of
from fastpref._autograd.inputs import Inputs
from fastpref.hf._model.fused_pass import fused_pass
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.head_call import Operands
from fastpref.hf._model.transform import Transform


class ModelStats(NamedTuple):
    """The fields of `TokenStats`, and the model's auxiliary loss."""

    logprobs: Tensor
    entropy: Tensor
    is_top1: Tensor
    mean_logit: Tensor
    log_sum_sq_probs: Tensor
    aux_loss: Tensor | None
    """A mixture of experts' balancing loss under `output_router_logits=True`, before its coefficient."""


class HeadOutputs(NamedTuple):
    values: list[Tensor]  # the log-probs alone, or the fields of `TokenStats`
    aux_loss: Tensor | None
    gathered: Tensor | None = None  # the log-probs of `Targets.ids`

    def map(self, function: Callable[[Tensor], Tensor]) -> "HeadOutputs":
        return self._replace(values=[function(values) for values in self.values])

    def as_stats(self) -> ModelStats:
        return ModelStats._make([*self.values, self.aux_loss])

    def as_logprobs(self) -> Tensor:
        if self.aux_loss is not None and self.aux_loss.requires_grad:
            warnings.warn(
                "The model computed an auxiliary loss, which log-probs alone leave out. To train on it, use "
                "model_stats or group_stats, and add their aux_loss.",
                stacklevel=3,
            )
        return self.values[0]


class Targets(NamedTuple):
    labels: Tensor
    on_host: Tensor  # the same, flat
    states: Callable[[Tensor], Tensor]  # from what the head is given to the states that predict the labels
    ids: Tensor | None = None  # [..., K] further ids to score at each label
    support: Tensor | None = None  # [..., K] ids to normalise over


def split_options(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fused head's options, and the keywords for the model."""
    head, others = split_head_options(keywords)
    if own := sorted(head.keys() & {"bias", "logit_scale", "softcap"}):
        raise ValueError(f"{own[0]} is found from the model. Leave it out.")
    Options(**head)
    return head, others


def score(
    handle: ModelHandle,
    inputs: dict[str, Any],
    targets: Targets,
    options: dict[str, Any],
    *,
    stats: bool,
    entropy_grad: bool = False,
) -> HeadOutputs:
    """One forward pass, and the values of its targets in the shape of their labels."""

    def compute(operands: Operands, transform: Transform) -> list[Tensor]:
        ids = None if targets.ids is None else targets.ids.to(operands.hidden.device)
        head = prepared(targets, operands, transform, options)
        values, gathered = scores_of(head, ids=ids, stats=stats, entropy_grad=entropy_grad)
        return values if gathered is None else [*values, gathered]

    found, output = fused_pass(handle, inputs, compute)
    values = [each.to(targets.labels.device) for each in found]
    gathered = None if targets.ids is None else values.pop()
    return HeadOutputs(values, aux_loss_of(handle, inputs, output), gathered)


def prepared(targets: Targets, operands: Operands, transform: Transform, options: dict[str, Any]) -> Inputs:
    hidden, weight, bias = operands
    inputs = prepare(
        targets.states(hidden),
        weight,
        targets.labels.to(hidden.device),
        support=None if targets.support is None else targets.support.to(hidden.device),
        bias=bias,
        logit_scale=transform.logit_scale,
        softcap=transform.softcap,
        **options,
    )
    return locate(inputs, on_host=targets.on_host)


def aux_loss_of(handle: ModelHandle, inputs: dict[str, Any], output: Any) -> Tensor | None:
    """The model's own. Some return only their routers' logits, and then it is Mixtral's loss of those, as in TRL."""
    if isinstance(own := getattr(output, "aux_loss", None), Tensor):
        return own
    if not (router_logits := getattr(output, "router_logits", None)):
        return None
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    mask, top_k = inputs.get("attention_mask"), handle.core.config.get_text_config().num_experts_per_tok
    if mask is not None:  # PEFT's virtual tokens are routed too
        virtual = router_logits[0].shape[:-1].numel() // len(mask) - mask.shape[1]
        mask = torch.nn.functional.pad(mask, (virtual, 0), value=1)
    loss: Any = load_balancing_loss_func(tuple(router_logits), router_logits[0].shape[-1], top_k, mask)
    return torch.as_tensor(loss)
