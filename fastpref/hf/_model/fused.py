"""A model's own forward pass, with the fused log-probs in place of its head."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastpref._api.inputs import prepare
from fastpref._api.options import Options, split_head_options
from fastpref._autograd.schedule import logprobs_of, stats_of
from fastpref._engine.rows import scored_positions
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


def split_options(options: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fused head's options, and the keywords for the model."""
    head, others = split_head_options(options)
    if own := sorted(head.keys() & {"bias", "logit_scale", "softcap"}):
        raise ValueError(f"{own[0]} is found from the model. Leave it out.")
    Options(**head)
    return head, others


def score(
    handle: ModelHandle, inputs: dict[str, Any], targets: Targets, options: dict[str, Any], *, stats: bool
) -> HeadOutputs:
    def compute(operands: Operands, transform: Transform) -> list[Tensor]:
        positions = scored_positions(targets.on_host, options.get("ignore_index", -100), transform.vocab_size)
        tensors = targets.states(operands.hidden), operands.weight, targets.labels.to(operands.hidden.device)
        settings = {"bias": operands.bias, "logit_scale": transform.logit_scale, "softcap": transform.softcap}
        prepared = prepare(*tensors, **settings, **options)._replace(positions=torch.from_numpy(positions))
        return list(stats_of(prepared)) if stats else [logprobs_of(prepared)]

    values, output = fused_pass(handle, inputs, compute)
    aux_loss = getattr(output, "aux_loss", None)
    values = [each.to(targets.labels.device) for each in values]
    return HeadOutputs(values, aux_loss if isinstance(aux_loss, Tensor) else None)
