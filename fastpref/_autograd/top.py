"""The operator for each token's k likeliest ids. It has no gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from fastpref._autograd.inputs import Settings, Shard
from fastpref._autograd.schedule import log
from fastpref._autograd.shared import WAITS, scored_rows
from fastpref._autograd.vocab_parallel import sharded_top
from fastpref._engine import sparse
from fastpref._engine.context import running_on
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows


def likeliest(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    positions: Tensor | None,
    k: int,
    call: Settings,
    shard: Shard | None = None,
) -> tuple[Tensor, Tensor]:
    """`[N, k]` log-probs and ids, which are 0 and −1 in the rows that have no label."""
    scored, (logprobs, ids) = scored_rows(labels, positions, weight, call), _padding(hidden, k)
    backend, head = call.load_backend(weight, len(scored)), call.head(weight, bias, shard.start if shard else 0)
    log.debug("score")
    if len(scored):
        with running_on(hidden.device):
            rows = Rows(hidden, labels).select(scored)
            if shard is None:
                state = backend.start_state(head, rows)
                candidates = backend.scan_top(head, rows, state, k, scratch_bytes=call.workspace_bytes)
                found = sparse.likeliest(head, state, *candidates, k)
            else:
                found = sharded_top(backend, head, rows, k, shard, call)
            slots = slice(None) if rows.slots is None else rows.slots
            logprobs[slots], ids[slots] = found
    return logprobs, ids


@torch.library.custom_op("fastpref::top_logprobs", mutates_args=(), tags=WAITS)
def top_logprobs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    positions: Tensor | None,
    k: int,
    temperature: Tensor | None,
    settings: Sequence[Number],
) -> tuple[Tensor, Tensor]:
    return likeliest(hidden, weight, bias, labels, positions, k, Settings.unpack(temperature, settings))


@top_logprobs.register_fake
def _outputs(hidden: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return _padding(hidden, others[4])


def _padding(hidden: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = hidden.shape[0], k
    return hidden.new_zeros(shape, dtype=wide(hidden.dtype)), hidden.new_full(shape, -1, dtype=torch.int64)
