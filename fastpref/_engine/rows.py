"""The tokens that take part. They are chosen on the host, so that the device never multiplies an ignored row."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Rows(NamedTuple):
    hidden: Tensor  # [n, H], contiguous
    labels: Tensor  # [n], int64
    slots: Tensor | None = None  # their positions in the batch; None if they are all of it, in order
    ids: Tensor | None = None  # [n, K], int64: the label, then other ids to score. See `sparse`.
    ref_hidden: Tensor | None = None  # [n, H'], contiguous: the reference's, where there are two heads

    @property
    def n(self) -> int:
        return self.hidden.shape[0]

    def of_reference(self) -> "Rows":
        assert self.ref_hidden is not None
        return Rows(self.ref_hidden, self.labels, self.slots)

    def part(self, block: slice) -> "Rows":
        if block.stop - block.start == self.n:
            return self
        return Rows._make(None if values is None else values[block] for values in self)

    def select(self, positions: np.ndarray) -> "Rows":
        """Of a whole batch, the rows at increasing `positions`."""
        if len(positions) < self.n:
            return self.take(upload(positions, self.hidden.device))
        return Rows._make(None if values is None else values.contiguous() for values in self)

    def take(self, index: Tensor) -> "Rows":
        """Of a whole batch, the rows at `index`."""
        batch = self._replace(slots=None)
        return Rows._make(None if each is None else each.index_select(0, index) for each in batch)._replace(slots=index)

    def gather(self, values: Tensor) -> Tensor:
        """These rows' entries of a tensor over the batch."""
        return values if self.slots is None else values.index_select(0, self.slots)

    def output_for(self, block: slice, out: Tensor | None) -> Tensor | None:
        """What the slots of `part(block)` refer to, of an output over the batch."""
        return out[block] if out is not None and self.slots is None and block.stop - block.start < self.n else out

    def spread(self, values: Tensor, size: int) -> Tensor:
        """The inverse of `gather`, with zeros for the rest of the batch."""
        if self.slots is None:
            return values
        return values.new_zeros((size, *values.shape[1:])).index_copy_(0, self.slots, values)


def scored_positions(host_labels: Tensor, ignore_index: int, vocab_size: int) -> np.ndarray:
    """The positions whose label is not ignored. Every such label must be in the vocabulary."""
    labels = host_labels.numpy()
    scored = labels != ignore_index
    bad = scored & (labels.view(np.uint64) >= vocab_size)
    if bad.any():
        at = bad.argmax()
        raise ValueError(
            f"Label {labels[at]} (flat position {at}) is outside the vocabulary of V={vocab_size}. Labels must be in "
            f"[0, {vocab_size}) or equal ignore_index={ignore_index}: check the tokenizer and the padding label."
        )
    return scored.nonzero()[0]


def put_in_rows(block: Tensor, columns: Tensor, values: Tensor) -> None:
    """`block.scatter_(1, columns, values)`, which on a CPU would widen a copy of a whole 16-bit block."""
    block[torch.arange(block.shape[0], device=block.device)[:, None], columns] = values


def upload(values: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, so that the host does not wait for the work already queued."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def download(*tensors: Tensor) -> list[Tensor]:
    """Copy tensors to the host. Those on the last one's device share its wait."""
    *early, last = tensors
    waits = last.is_cuda and last.numel() > 0
    return [*(tensor.to("cpu", non_blocking=waits and tensor.device == last.device) for tensor in early), last.cpu()]
