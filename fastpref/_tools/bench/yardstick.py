"""G, the unit of time: one `hidden @ weight.T` over the scored tokens, written to memory that is already touched."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastpref._tools.bench import measure
from fastpref._tools.bench.work import IGNORED, Batch

_TRIAL_COLUMNS = 2048


def matmul(batch: Batch) -> Callable[[], object]:
    """A call that takes 1 G. A CPU multiplies in the inputs' dtype or in float32, whichever it does faster."""
    hidden, weight = batch.hidden.detach()[batch.labels != IGNORED], batch.weight.detach()
    if not hidden.is_cuda and hidden.dtype != torch.float32:

        def trial(dtype: torch.dtype) -> float:
            call = _in_blocks(hidden[:1024].to(dtype), weight[:_TRIAL_COLUMNS].to(dtype))
            return min(measure.seconds(call, hidden.device) for _ in range(3))

        dtype = min(hidden.dtype, torch.float32, key=trial)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
    return _in_blocks(hidden, weight)


def _in_blocks(hidden: Tensor, weight: Tensor) -> Callable[[], object]:
    """All blocks of tokens share one output. It is zeroed here, so that no timed call pays for its page faults."""
    blocks = hidden.split(8192 if hidden.is_cuda else max(2**27 // len(weight), 1))
    logits = hidden.new_zeros((len(blocks[0]), len(weight)))
    return lambda: [torch.mm(block, weight.T, out=logits[: len(block)]) for block in blocks]
