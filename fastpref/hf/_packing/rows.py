"""A batch's sequences without their padding, and whether a model can take them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import download
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.tree import PrefixTree

_TOKEN_INPUTS = ("input_ids", "attention_mask", "position_ids")


class Rows(NamedTuple):
    tree: PrefixTree
    unit: str  # an error names row r as this,
    numbers: np.ndarray  # followed by `numbers[r]`

    def name(self, row: int) -> str:
        return f"{self.unit} {self.numbers[row]}"

    def check_vocabulary(self, places: np.ndarray, vocab_size: int) -> None:
        tokens = self.tree.tokens[self.tree.nodes[places]]
        if (bad := (tokens < 0) | (tokens >= vocab_size)).any():
            where = self.name(self.tree.row_of(places[bad.argmax()]))
            raise ValueError(
                f"Token {tokens[bad.argmax()]} in {where} is outside the vocabulary of V={vocab_size}. Check the "
                "tokenizer, and that no padding is given as a token."
            )

    def check_context(self, context: int | None) -> None:
        lengths = self.tree.lengths
        if context is not None and lengths.max() > context:
            raise ValueError(
                f"A prompt and completion of {self.name(int(lengths.argmax()))} have {lengths.max()} tokens, and the "
                f"model's context is {context}. Nothing is truncated here: shorten it or leave it out."
            )

    def check_rope(self, handle: ModelHandle) -> None:
        lengths = self.tree.lengths
        switch, kinds = rope_kinds(handle, lengths)
        if kinds.min() != kinds.max():
            raise ValueError(
                f"{handle.name} changes its rotary frequencies past {switch} tokens, and "
                f"{self.name(int(lengths.argmax()))} has a sequence that long beside shorter ones. Batch them apart."
            )


def rope_kinds(handle: ModelHandle, lengths: np.ndarray) -> tuple[int | None, np.ndarray]:
    """LongRoPE and dynamic scaling pick their frequencies from a batch's longest sequence, once that passes a switch.

    Returns the switch, and a number for each length. Sequences with different numbers would change each other.
    """
    config = handle.core.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    for scaling in (each for each in (rope, *rope.values()) if isinstance(each, Mapping)):  # or one a kind of layer
        kind = scaling.get("rope_type", scaling.get("type"))
        if kind == "longrope":
            name = "original_max_position_embeddings"
            switch = scaling.get(name) or getattr(config, name, config.max_position_embeddings)
            return switch, (lengths > switch).astype(np.int64)
        if kind == "dynamic":
            return config.max_position_embeddings, np.maximum(lengths, config.max_position_embeddings)
    return None, 0 * lengths


def unpadded(inputs: Mapping[str, Any], *, share: bool) -> tuple[Rows | None, np.ndarray]:
    """The sequences of a padded batch, if it has any, and for each of its `[B, T]` slots a place or -1.

    A slot has the place whose state predicts the next slot's token. So the last of a gap has the one before the gap.
    """
    if others := [name for name, x in inputs.items() if isinstance(x, Tensor) and name not in _TOKEN_INPUTS]:
        raise ValueError(f"pack=True takes token ids alone, and cannot pass {others[0]} to the model. Use pack=False.")
    given = {name: inputs[name] for name in _TOKEN_INPUTS if inputs.get(name) is not None}
    shapes = {name: list(tensor.shape) for name, tensor in given.items()}
    ids = given.get("input_ids", torch.empty(0))
    if ids.ndim != 2 or any(
        x.shape != ids.shape and (name, shapes[name]) != ("position_ids", [1, ids.shape[1]])
        for name, x in given.items()
    ):
        raise ValueError(f"pack=True needs input_ids, and any mask or positions, as [B, T]. Got {shapes}.")
    if ids.is_floating_point():
        raise TypeError(f"input_ids must be integers, got {ids.dtype}.")
    if "attention_mask" in given:
        given["attention_mask"] = given["attention_mask"] != 0
    host = {name: tensor.numpy() for name, tensor in zip(given, download(*given.values()), strict=True)}
    real = host.get("attention_mask", np.ones(ids.shape, bool))
    counts = real.cumsum(1)
    opens = real & (counts == 1)
    if "position_ids" in host:
        opens |= real & (host["position_ids"] == 0)
    starts, places = np.flatnonzero(opens[real]), real.cumsum().reshape(real.shape) - 1
    served = real.copy()
    served[:, :-1] |= real[:, 1:] & ~opens[:, 1:]
    places = np.where(served, places, -1)
    if not len(starts):
        return None, places
    flat = host["input_ids"][real].astype(np.int64)
    tree = PrefixTree.of(flat, np.diff(starts, append=len(flat)), share=share)
    if (
        "position_ids" in host
        and (np.broadcast_to(host["position_ids"], real.shape)[real] != tree.positions[tree.nodes]).any()
    ):
        raise ValueError("With pack=True, position_ids must count each sequence's tokens from 0. Leave them out.")
    return Rows(tree, "row", opens.nonzero()[0]), places
