"""Frameworks prepare every batch of a vision model for images. One that has none can still be packed."""

from typing import Any

import torch

_OF_TEXT = {"input_ids", "attention_mask", "position_ids", "token_type_ids", "mm_token_type_ids"}


def as_text(inputs: dict[str, Any]) -> dict[str, Any]:
    """Padded text with M-RoPE's axes, which all count its tokens, as one. Any other batch is returned as it is."""
    kept = {name: x for name, x in inputs.items() if name not in ("rope_deltas", "text_position_ids")}
    tensors = {name for name, x in kept.items() if torch.is_tensor(x)}
    if "attention_mask" not in tensors or tensors - _OF_TEXT:
        return inputs
    if "position_ids" in tensors and kept["position_ids"].ndim == 3:
        kept["position_ids"] = kept["position_ids"][-1]
    return kept
