"""Next-token log-probs of a batch in Transformers' own layout."""

from typing import Any

import torch
from torch import Tensor, nn

from fastpref._api.inputs import check_labels
from fastpref.hf._model.fused import HeadOutputs, ModelStats, Targets, score, split_options
from fastpref.hf._model.handle import ModelHandle


def model_logprobs(
    model: nn.Module, input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """The log-prob of `labels[:, t + 1]` at each position t: `[B, T − 1]` in float32, and 0 where it is ignored.

    The model runs its own forward, with the fused kernel in place of its head. It may be wrapped by PEFT, DDP or FSDP2.
    Its scale, softcap and vocabulary padding are measured on the first call. A head that does anything else is refused.

    Args:
        labels: `[B, T]`, aligned with `input_ids`, and -100 on prompts and padding. They are shifted here.
        options: `temperature`, `ignore_index`, `workspace_mib` and `backend`, as in `token_logprobs`. Other keywords,
            such as `pixel_values`, go to the model. Where `position_ids` restart at 0, no label crosses the boundary.
    """
    inputs = options | {"input_ids": input_ids, "attention_mask": attention_mask}
    return score_padded(ModelHandle.of(model), inputs, labels, stats=False).as_logprobs()


def model_stats(
    model: nn.Module, input_ids: Tensor, labels: Tensor, attention_mask: Tensor | None = None, **options: Any
) -> ModelStats:
    """`model_logprobs`, with the statistics of `token_stats` and any auxiliary loss."""
    inputs = options | {"input_ids": input_ids, "attention_mask": attention_mask}
    return score_padded(ModelHandle.of(model), inputs, labels, stats=True).as_stats()


def score_padded(handle: ModelHandle, keywords: dict[str, Any], labels: Tensor, *, stats: bool) -> HeadOutputs:
    options, inputs = split_options(keywords)
    ids, positions, ignored = inputs.get("input_ids"), inputs.get("position_ids"), options.get("ignore_index", -100)
    check_labels(labels)
    if labels.ndim != 2 or labels.numel() == 0 or (ids is not None and ids.shape != labels.shape):
        raise ValueError(
            f"input_ids and labels must both be [B, T] and not empty, got {list(getattr(ids, 'shape', ()))} and "
            f"{list(labels.shape)}. Do not shift the labels: that is done here."
        )
    shifted = labels[:, 1:].long()
    if positions is not None and positions.ndim == 2:
        shifted = shifted.masked_fill(positions[:, 1:].to(labels.device) == 0, ignored)
    shifted = torch.nn.functional.pad(shifted, (0, 1), value=ignored)  # rather than copy all but the last states

    def states(hidden: Tensor) -> Tensor:
        hidden = hidden[:, -labels.shape[1] :] if handle.learns_prompt else hidden
        if hidden.shape[:-1] != labels.shape:
            raise ValueError(
                f"The head of {handle.name} was given states for {list(hidden.shape[:-1])} tokens, but labels is "
                f"{list(labels.shape)}. Leave out logits_to_keep, and give a label for each image token."
            )
        return hidden

    targets = Targets(shifted, shifted.flatten().cpu(), states)
    return score(handle, inputs, targets, options, stats=stats).map(lambda values: values[:, :-1])
