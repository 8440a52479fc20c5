"""Whether a model may share prompts, found by trying it once, and the pass that a batch then takes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.batch import Layout, PackedBatch
from fastpref.hf._packing.interface import packed_attention

States = Callable[[ModelHandle, dict[str, Any]], Tensor]
"""Runs the model on these inputs, and gives its last hidden states."""

_OBSTACLES: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()
_TOLERANCE = 0.05  # above the noise of a deep bfloat16 model; the trials before it need none


@contextmanager
def laid_out(
    handle: ModelHandle, states: States, batch: PackedBatch, outputs: int | None
) -> Iterator[tuple[ModelHandle, dict[str, Any], Layout]]:
    """The model's inputs for `batch`, to be run within the block, and how to index the flattened states."""
    inputs = handle.embeddings.num_embeddings
    batch._check_fits(inputs, outputs or inputs, handle.context)
    _check_rope(handle, batch)
    if obstacle_to_sharing(handle, states) is None:
        layout = batch._on(handle.device)
        yield packed_attention(handle, batch)[0], _packed_inputs(layout), layout
    else:
        layout, mask = batch._unshared(handle.device)
        yield handle, {"input_ids": layout.tokens, "attention_mask": mask, "use_cache": False}, layout


def obstacle_to_sharing(handle: ModelHandle, states: States) -> str | None:
    """Why this model takes one padded row for each completion instead. It is warned of once."""
    if handle.core not in _OBSTACLES:
        _OBSTACLES[handle.core] = obstacle = handle.trial(lambda: _try_sharing(handle, states))
        if obstacle is not None:
            warnings.warn(f"{handle.name} runs padded, without shared prompts, because {obstacle}.", stacklevel=2)
    return _OBSTACLES[handle.core]


def _packed_inputs(layout: Layout) -> dict[str, Any]:
    # Without a mask of ones, Transformers would take restarting positions for unrelated sequences.
    ids = layout.tokens[None]
    return {
        "input_ids": ids,
        "position_ids": layout.positions[None],
        "attention_mask": torch.ones_like(ids),
        "use_cache": False,
    }


def _try_sharing(handle: ModelHandle, states: States) -> str | None:
    if handle.learns_prompt:
        return "PEFT puts virtual tokens before each sequence"
    embeddings, obstacles = handle.embeddings, list[str]()
    ids = (
        (embeddings.num_embeddings // 3 + torch.arange(22) * 7 % 23)
        .remainder(embeddings.num_embeddings)
        .split([5, 4, 3, 3, 2, 5])
    )
    batch, first_group = PackedBatch([ids[0], ids[3]], [ids[1:3], ids[4:]]), 12
    layout = batch._on(handle.device)

    def packed(layout: Layout, handle: ModelHandle = handle) -> Tensor:
        attending, own = packed_attention(handle, batch, obstacles)
        found = states(attending, _packed_inputs(layout))[0].float()
        if not own.layers:
            obstacles.append("its layers do not use Transformers' attention interface")
        return found

    def poison(call: Callable[..., Tensor], *arguments: Any) -> Tensor:
        output = call(*arguments)
        return output.index_fill(-2, torch.arange(first_group, device=output.device), torch.nan)

    rows, mask = batch._unshared(handle.device)
    apart = states(handle, {"input_ids": rows.tokens, "attention_mask": mask, "use_cache": False}).flatten(0, 1).float()
    try:
        shared = packed(layout)
    except (AttributeError, TypeError, ValueError, KeyError, IndexError) as error:  # the padded run above went well
        return f"it builds its attention in a way of its own ({type(error).__name__}: {error})"
    if obstacles:
        return obstacles[0]
    poisoned = handle.with_overrides(calls={handle.core.get_input_embeddings(): poison})
    if not packed(layout, poisoned)[first_group:].isfinite().all():
        return "its tokens also mix outside attention, as in recurrent, state-space or convolution layers"
    if torch.equal(packed(layout._replace(positions=layout.positions // 2)), shared):
        return "it takes no notice of position_ids"
    actual, expected = shared[layout.sources.to(shared.device)], apart[rows.sources.to(apart.device)]
    if not (actual - expected).norm() <= _TOLERANCE * expected.norm():
        return "its packed states differ from its padded ones"
    return None


def _check_rope(handle: ModelHandle, batch: PackedBatch) -> None:
    """LongRoPE picks its frequencies from the batch's longest sequence, which would let one pair change another."""
    rope = getattr(handle.core.config.get_text_config(), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        totals, switch = batch._prompt_lengths + batch._lengths, rope["original_max_position_embeddings"]
        if totals.min() <= switch < totals.max():
            raise ValueError(
                f"{handle.name} changes its rotary frequencies past {switch} tokens, and {batch._unit} "
                f"{batch._groups[totals.argmax()]} has a sequence that long beside shorter ones. Batch them apart."
            )
