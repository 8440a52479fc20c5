"""The forward passes that score a padded batch, and the way from their values back to its shape."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._api.inputs import check_labels
from fastpref._engine.rows import scored_positions, upload
from fastpref.hf._model.fused import Targets
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.transform import transform_of
from fastpref.hf._packing.plan import distinct, plan_rows


class Pass(NamedTuple):
    handle: ModelHandle
    inputs: dict[str, Any]
    targets: Targets


class Passes(NamedTuple):
    """A slot is an index into the flattened `[B, T]`, and holds the value of the token after it."""

    each: list[Pass]
    shape: torch.Size
    device: torch.device
    slots: np.ndarray | None = None  # those that are scored; None if the one pass has the batch's own shape
    owners: np.ndarray | None = None  # for each of them, its target, counted through all the passes

    def spread(self, *values: Tensor) -> Tensor:
        """`[B, T − 1, ...]`, from each pass's values."""
        if self.slots is None or self.owners is None:
            return values[0][:, :-1].to(self.device)
        joined = torch.cat(values).to(self.device)
        slots, owners = upload(np.stack([self.slots, self.owners]), self.device)
        flat = joined.new_zeros((self.shape.numel(), *joined.shape[1:]))
        return flat.index_copy(0, slots, joined.index_select(0, owners)).unflatten(0, self.shape)[:, :-1]


def passes_for(
    handle: ModelHandle,
    inputs: dict[str, Any],
    labels: Tensor,
    ignore_index: int,
    *,
    pack: bool,
    share: bool = True,
    ids: Tensor | None = None,
    support: Tensor | None = None,
) -> Passes:
    """`labels`, and the `[B, T, K]` of `ids` and `support`, are aligned with the input. They are shifted here."""
    shifted = _next_labels(inputs, labels, ignore_index)
    ids, support = _next_ids("ids", ids, labels.shape), _next_ids("support", support, labels.shape)
    on_host = shifted.flatten().cpu()
    largest = int(on_host.masked_fill(on_host == ignore_index, 0).max())
    scored_positions(on_host, ignore_index, transform_of(handle, largest).vocab_size)  # before any collective begins
    if not pack:
        targets = Targets(shifted, on_host, partial(_states, handle, labels.shape), ids, support)
        return Passes([Pass(handle, inputs, targets)], labels.shape, labels.device)

    flat = on_host.numpy()
    passes, slots, owners, count = [], [], [], 0
    for own in plan_rows(handle, inputs, (flat != ignore_index).reshape(labels.shape), share=share):
        if ids is None and support is None:
            firsts, inverse = distinct(own.sources, flat[own.slots])
        else:  # rows that share a state and a label may still differ in these
            firsts = inverse = np.arange(len(own.slots))
        index = upload(own.slots[firsts], labels.device)
        targets = Targets(
            shifted.flatten()[index],
            torch.from_numpy(flat[own.slots[firsts]]),
            partial(own.states, sources=own.sources[firsts]),
            *(None if each is None else each.flatten(0, 1)[index.to(each.device)] for each in (ids, support)),
        )
        passes.append(Pass(own.handle, own.inputs, targets))
        slots.append(own.slots)
        owners.append(inverse + count)
        count += len(firsts)
    return Passes(passes, labels.shape, labels.device, np.concatenate(slots), np.concatenate(owners))


def _next_labels(inputs: dict[str, Any], labels: Tensor, ignore_index: int) -> Tensor:
    """They keep the width T, so that the head need not copy all but its last states."""
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    check_labels(labels)
    if labels.ndim != 2 or labels.numel() == 0 or (ids is not None and ids.shape != labels.shape):
        raise ValueError(
            f"input_ids and labels must both be [B, T] and not empty, got {list(getattr(ids, 'shape', ()))} and "
            f"{list(labels.shape)}. Do not shift the labels: that is done here."
        )
    shifted = labels[:, 1:].long()
    if positions is not None:
        shifted = shifted.masked_fill(_restarts(positions).to(labels.device), ignore_index)
    return torch.nn.functional.pad(shifted, (0, 1), value=ignore_index)


def _restarts(positions: Tensor) -> Tensor:
    """`[B, T − 1]`: whether the next token begins another sequence."""
    if positions.ndim == 3 and len(positions) != 4:  # M-RoPE's axes, which go back and forth within an image
        return (positions[..., 1:] == 0).all(0)
    counts = positions[0] if positions.ndim == 3 else positions  # of four axes, the first counts the tokens
    return (counts[..., 1:] == 0) | (counts.diff() < 0)


def _next_ids(name: str, ids: Tensor | None, shape: torch.Size) -> Tensor | None:
    if ids is None:
        return None
    check_labels(ids, name)
    if ids.ndim != 3 or ids.shape[:2] != shape:
        raise ValueError(
            f"{name} must be [B, T, K] with [B, T] = {list(shape)}, aligned with input_ids, got {list(ids.shape)}. "
            "Do not shift it: that is done here."
        )
    return torch.nn.functional.pad(ids[:, 1:].long(), (0, 0, 0, 1), value=-1)


def _states(handle: ModelHandle, shape: torch.Size, hidden: Tensor) -> Tensor:
    hidden = hidden[:, -shape[1] :] if handle.learns_prompt else hidden
    if hidden.shape[:-1] != shape:
        raise ValueError(
            f"The head of {handle.name} was given states for {list(hidden.shape[:-1])} tokens, but labels is "
            f"{list(shape)}. Leave out logits_to_keep, and give a label for each image token."
        )
    return hidden
