"""One number for each of any count of sequences, without gradients and in passes of a bounded size."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.ranks import gathers_weights, has_other_ranks
from fastpref.hf._scoring.batch import PackedBatch
from fastpref.hf._scoring.batching import batches_within
from fastpref.hf._tree.carry import Step


def score_each(
    model: nn.Module,
    rows: Sequence[tuple[list[int], list[int]]],
    score: Callable[[nn.Module, PackedBatch], Tensor],
    max_tokens: int,
    *,
    around: Callable[[], AbstractContextManager[None]] = nullcontext,
    synchronize: bool = False,
) -> Tensor:
    """`[rows]` in float64, on the host: what `score` gives each prompt and its completion, as in evaluation mode.

    The passes carry their prefixes, and run within `around()`. All ranks of a sharded model make as many.
    """
    handle, sequences = ModelHandle.of(model), [np.array(prompt + completion) for prompt, completion in rows]
    batches, found = batches_within(handle, sequences, max_tokens), torch.zeros(len(rows), dtype=torch.float64)
    if has_other_ranks() and (synchronize or gathers_weights(model)):
        dist.all_gather_object(counts := [0] * dist.get_world_size(), len(batches))
        batches += [[]] * (max(counts) - len(batches))

    def run(index: int) -> None:
        own = [rows[row] for row in batches[index]] or [([0], [0])]
        batch = PackedBatch([prompt for prompt, _ in own], [[completion] for _, completion in own], "rollout")
        values = handle.evaluate(lambda: score(unwrapped(model), batch))
        found[batches[index]] = values[: len(batches[index])].cpu().double()

    with around() if batches else nullcontext():
        Step([[sequences[row] for row in batch] for batch in batches]).run(run)
    return found


def unwrapped(model: nn.Module) -> nn.Module:
    """Past DDP, a call through which would wait for the other ranks."""
    return ModelHandle.of(model).root or model
