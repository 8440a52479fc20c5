"""The `Backend` steps on a few ids a token, in plain PyTorch. They gather the rows that they need a block at a time."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.workspace import cut


def gather_logits(head: Head, hidden: Tensor, ids: Tensor) -> Tensor:
    columns = (ids - head.start).clamp_(0, head.vocab_size - 1)
    raw, most = hidden.new_empty(ids.shape, dtype=wide(hidden.dtype)), _block_rows(hidden)
    for block in cut(ids.shape[0], max(most // ids.shape[1], 1)):
        own = hidden[block, None].to(raw.dtype)
        for slots in cut(ids.shape[1], most):
            raw[block, slots] = torch.embedding(head.weight, columns[block, slots]).to(raw.dtype).mul_(own).sum(2)
    if head.bias is not None:
        raw.add_(head.bias[columns])
    if head.tanh_scale is not None:
        raw.mul_(head.tanh_scale).tanh_()
    return raw.masked_fill_(columns != ids - head.start, 0)


def sparse_multiply_into(
    out: Tensor, offsets: Tensor, index: Tensor, values: Tensor, dense: Tensor, *, add: bool
) -> None:
    if not add:
        out.zero_()
    (present,) = (index >= 0).nonzero(as_tuple=True)
    index, values, offsets = index[present], values[present], torch.searchsorted(present, offsets)
    (filled,) = offsets.diff().nonzero(as_tuple=True)  # the rows of `out` that have entries
    offsets = torch.cat([offsets[filled], offsets[-1:]])
    ends = offsets.cpu().numpy()
    firsts = np.unique(ends[:-1] // _block_rows(dense), return_index=True)[1].tolist()
    for first, last in pairwise([*firsts, len(filled)]):
        entries, rows = slice(ends[first], ends[last]), filled[first:last]
        gathered = dense.index_select(0, index[entries]).to(values.dtype)
        each, bags = torch.arange(len(gathered), device=out.device), offsets[first:last] - entries.start
        sums = torch.nn.functional.embedding_bag(each, gathered, bags, mode="sum", per_sample_weights=values[entries])
        out.index_copy_(0, rows, (sums.add_(out.index_select(0, rows)) if add else sums).to(out.dtype))


def _block_rows(matrix: Tensor) -> int:
    """How many rows to gather at once. A CPU wants them to stay in its cache, and a GPU wants few launches."""
    return max((2**18 if matrix.device.type == "cpu" else 2**23) // max(matrix.shape[1], 1), 1)
