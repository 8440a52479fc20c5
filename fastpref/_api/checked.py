"""Checks on the values of tensors. They are operators, so that a compiled graph makes them too."""

import torch
from torch import Tensor

from fastpref._autograd.shared import WAITS
from fastpref._engine.rows import scored_positions


@torch.library.custom_op("fastpref::checked_ids", mutates_args=(), tags=WAITS)
def checked_ids(ids: Tensor, labels: Tensor, ignore_index: int, vocab_size: int, is_support: bool) -> Tensor:
    """`[N, K]` ids, with −1 in the rows that are ignored. A support must hold its label. Waits for the device."""
    ignored = labels == ignore_index
    ids = ids.masked_fill(ignored[:, None], -1).contiguous()
    bad = (ids < -1) | (ids >= vocab_size)
    outside = ~(ignored | ((ids == labels[:, None]).any(1) & (labels >= 0))) if is_support else ignored[:0]
    if not (bad.any() | outside.any()):
        return ids
    if bad.any():
        at, slot = bad.nonzero()[0].tolist()
        raise ValueError(
            f"Id {ids[at, slot]} in {'support' if is_support else 'ids'} (flat position {at}, slot {slot}) is outside "
            f"the vocabulary of V={vocab_size}. Ids must be in [0, {vocab_size}), or -1 for padding."
        )
    scored_positions(labels.cpu(), ignore_index, vocab_size)
    at = int(outside.nonzero()[0])
    raise ValueError(
        f"Label {labels[at]} (flat position {at}) is not in its support, so it could not have been sampled. Check that "
        f"support is shifted as labels are, and that tokens which were not sampled have the label {ignore_index}."
    )


def check_offsets(offsets: Tensor, tokens: int) -> None:
    if offsets[0] != 0 or offsets[-1] != tokens or (offsets.diff() < 0).any():
        raise ValueError(
            f"cu_seqlens must rise from 0 to the token count, {tokens}, got {offsets}. It holds offsets, not lengths."
        )


@torch.library.custom_op("fastpref::checked_offsets", mutates_args=(), tags=WAITS)
def checked_offsets(offsets: Tensor, tokens: int) -> Tensor:
    check_offsets(offsets.cpu(), tokens)
    return offsets.clone()


checked_ids.register_fake(lambda ids, *others: ids.new_empty(ids.shape))
checked_offsets.register_fake(lambda offsets, tokens: offsets.clone())
