"""DPOTrainer's padded batch as a packed one, and the results back in the padded shape."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import upload
from fastpref.hf._adapter import HeadOutputs, ModelHandle, PackedBatch, score_packed, spread

_TOKEN_INPUTS = ("input_ids", "attention_mask")


class _Repacked(NamedTuple):
    source: Tensor  # the labels that it was made from
    batch: PackedBatch
    wanted: np.ndarray | None  # of the completions' tokens, those with a label; None for all
    slots: Tensor  # their places in the flattened [2B, T − 1]


class Repacker:
    """The policy and the reference are given the same labels in turn, so the last batch is kept."""

    def __init__(self, *, share: bool = True) -> None:
        self._share = share
        self._last: _Repacked | None = None

    def score(
        self, handle: ModelHandle, inputs: dict[str, Any], labels: Tensor, options: dict[str, Any], *, stats: bool
    ) -> HeadOutputs:
        if others := [
            name for name, value in inputs.items() if isinstance(value, Tensor) and name not in _TOKEN_INPUTS
        ]:
            raise ValueError(f"pack=True cannot pass {others[0]} to the model. Patch the trainer without it.")
        if self._last is None or self._last.source is not labels:
            self._last = self._repack(inputs["input_ids"], inputs["attention_mask"], labels)
        _, batch, wanted, slots = self._last
        scored = score_packed(handle, batch, options, stats=stats, wanted=wanted)
        return scored.map(partial(spread, slots, labels[:, 1:].shape))

    def _repack(self, input_ids: Tensor, attention_mask: Tensor, labels: Tensor) -> _Repacked:
        ids, mask, targets = torch.stack([input_ids, attention_mask, labels]).cpu().numpy()
        pairs, width = len(ids) // 2, ids.shape[1]
        prompts: list[np.ndarray] = []
        completions: list[list[np.ndarray]] = []
        places = []
        for row in np.arange(len(ids)).reshape(2, pairs).T.ravel():
            columns = mask[row].nonzero()[0]
            # As in the padded pass, a row's very first token is never predicted.
            labelled = (targets[row, columns[1:]] != -100).nonzero()[0]
            prompt, completion = np.split(columns, [labelled[0] + 1 if len(labelled) else len(columns)])
            if self._share and row >= pairs and np.array_equal(prompts[-1], ids[row, prompt]):
                completions[-1].append(ids[row, completion])
            else:  # truncation from the left may leave the two with different prompts
                prompts.append(ids[row, prompt])
                completions.append([ids[row, completion]])
            places.append(row * width + completion)
        flat = np.concatenate(places)
        scored = targets.ravel()[flat] != -100
        slots = upload((flat - flat // width - 1)[scored], labels.device)
        return _Repacked(
            labels, PackedBatch(prompts, completions, "pair"), None if scored.all() else scored.nonzero()[0], slots
        )
