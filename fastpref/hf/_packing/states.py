"""A backbone's last hidden states, for heads other than a language model's."""

import numpy as np
import torch
from torch import Tensor

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.batch import PackedBatch, rows_of
from fastpref.hf._packing.plan import Pass, at_slots, plan, plan_rows
from fastpref.hf._packing.trial import States


def last_states(
    handle: ModelHandle,
    run: States,
    batch: PackedBatch | Tensor,
    attention_mask: Tensor | None = None,
    *,
    share: bool = True,
) -> Tensor:
    """`[rows, H]`: the state at the last token of each completion, or of each row of padded token ids."""
    if isinstance(batch, PackedBatch):
        rows = rows_of(batch)
        rows.check_context(handle.context)
        ends = rows.tree.starts + rows.tree.lengths - 1
        return _run(plan(handle, rows, ends, {}, run), run, len(ends))
    real = _real(batch, attention_mask)
    if not real.any(1).all():
        raise ValueError(f"Row {real.any(1).argmin()} is all padding, so it has no last token.")
    wanted = real & (real.cumsum(1) == real.sum(1, keepdims=True))
    passes = plan_rows(handle, {"input_ids": batch, "attention_mask": attention_mask}, wanted, share=share, states=run)
    return _run([each._replace(slots=each.slots // real.shape[1]) for each in passes], run, len(real))


def padded_states(
    handle: ModelHandle, run: States, input_ids: Tensor, attention_mask: Tensor | None = None, *, share: bool = True
) -> Tensor:
    """`[B, T, H]`: every token's state, and 0 on padding."""
    inputs, real = {"input_ids": input_ids, "attention_mask": attention_mask}, _real(input_ids, attention_mask)
    return _run(plan_rows(handle, inputs, real, share=share, states=run), run, real.size).unflatten(0, real.shape)


def _real(input_ids: Tensor, attention_mask: Tensor | None) -> np.ndarray:
    return (torch.ones(input_ids.shape) if attention_mask is None else attention_mask.cpu()).ne(0).cpu().numpy()


def _run(passes: list[Pass], run: States, size: int) -> Tensor:
    return at_slots(passes, [each.states(run(each.handle, each.inputs), each.sources) for each in passes], size)
