"""An actor's batch through its model: packed by us, or as OpenRLHF lays it out, padded or in one row."""

from typing import Any

import torch
from torch import Tensor

from fastpref.hf._adapter import HeadOutputs, ModelHandle, score_padded


def score(
    actor: Any, inputs: dict[str, Any], labels: Tensor, how: dict[str, Any], *, media: dict[str, Any]
) -> HeadOutputs:
    """Values of shape `[B, T − 1]`. The arguments are those of `score_padded`, and the inputs for images and videos."""
    handle, inputs = ModelHandle.of(actor.model), inputs | media
    positions = (inputs["attention_mask"].long().cumsum(1) - 1).clamp(min=0)
    # An actor made from a model, not from a name, lacks these attributes.
    if getattr(actor, "packing_samples", False) and not how["pack"]:
        return _score_in_one_row(handle, inputs | {"position_ids": positions}, labels, how)
    if not getattr(actor, "is_vlm", False):
        inputs["position_ids"] = positions
    elif media:
        name = "mm_token_type_ids" if "image_grid_thw" in media else "token_type_ids"
        inputs[name] = _token_types(handle.core.config, inputs["input_ids"])
    return score_padded(handle, inputs, labels, **how)


def _score_in_one_row(handle: ModelHandle, inputs: dict[str, Any], labels: Tensor, how: dict[str, Any]) -> HeadOutputs:
    """The model's own attention finds the sequences where the positions restart."""
    places = inputs["attention_mask"].flatten().nonzero()[:, 0]
    row = {name: inputs[name].flatten()[places][None] for name in ("input_ids", "position_ids")}

    def padded(values: Tensor) -> Tensor:
        return values.new_zeros(labels.numel()).index_copy(0, places[:-1], values[0]).view(labels.shape)[:, :-1]

    inputs = inputs | row | {"attention_mask": None}
    return score_padded(handle, inputs, labels.flatten()[places][None], **how).map(padded)


def _token_types(config: Any, sequences: Tensor) -> Tensor:
    """0 for text, 1 for an image and 2 for a video. The processor's own stop at the end of the prompt."""
    types = torch.zeros_like(sequences, dtype=torch.int32)
    for kind, name in enumerate(("image_token_id", "video_token_id"), start=1):
        if (token := getattr(config, name, None)) is not None:
            types[sequences == token] = kind
    return types
