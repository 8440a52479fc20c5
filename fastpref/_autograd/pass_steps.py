"""What the single pass does with a group of rows, for one head and for two."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fastpref._autograd.inputs import Reference, Settings, Shard
from fastpref._autograd.vocab_parallel import ranks_of
from fastpref._engine import forward
from fastpref._engine.backward import CachedExp, backward
from fastpref._engine.batch import ScoredBatch
from fastpref._engine.grads import GradOutputs, Grads
from fastpref._engine.groups import group_width, keep_active_rows
from fastpref._engine.head import Head
from fastpref._engine.matmuls import wide
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import Results
from fastpref._engine.two_head_store import as_one_head, as_store, store_bytes
from fastpref._engine.two_heads import TwoHeadPass


class OneHeadSteps:
    hidden_dtype = None

    def __init__(self, head: Head, batch: Rows, call: Settings, scored: np.ndarray) -> None:
        self.head, self.batch, self.backend = head, batch, call.load_backend(head.weight, len(scored))
        self._stats, self._workspace, self._scored = call.stats, call.workspace, scored

    def start(self) -> Sequence[Tensor]:
        """The loss's flat arguments, at 0. `scan` and `score` fill them."""
        self._out = Results.allocate(self.batch.hidden, stats=self._stats, filled=False)
        return self._out[: 1 + self._stats]

    def stores(self, sizes: Sequence[int]) -> list[Tensor]:
        """One for each group. They share a buffer, because a CPU pays for each page of fresh memory."""
        shapes = [(n, group_width(n, self.head.vocab_size, self.head.weight.dtype, self._workspace)) for n in sizes]
        buffer = self.backend.new_operand(self.batch.hidden, max(n * width for n, width in shapes))
        return [self.backend.as_operand(buffer, n, width) for n, width in shapes]

    def scan(self, rows: Rows, stored: Tensor) -> Tensor:
        return forward.cached(self.backend, self.head, rows, self._workspace, self._out, stored)

    def score(self, rows: Rows) -> Tensor:
        return forward.score(self.backend, self.head, rows, self._workspace, self._out)

    def multiply(
        self, rows: Rows, state: Tensor, guess: GradOutputs, stored: Tensor, grads: Grads, *, add: bool
    ) -> bool:
        """Returns whether the head's gradients were written."""
        # A GPU would stand idle while the host learnt which rows were clipped, so it multiplies them too.
        if not stored.is_cuda:
            rows, state, guess, stored = keep_active_rows(self.backend, rows, state, guess, stored, grads)
        if rows.n:
            cached = CachedExp(stored, disposable=True)
            backward(self.backend, self.head, rows, state, guess, cached, grads, self._workspace, add=add)
        return rows.n > 0

    def recompute(self, state: Tensor, active: np.ndarray, given: GradOutputs, wanted: Sequence[bool]) -> Grads:
        batch = ScoredBatch(self.backend, self.head, self._workspace, self.batch, self._scored, state)
        return batch.from_rows(active, given, wanted)


def two_head_pass(
    weight: Tensor, bias: Tensor | None, ref: Reference, call: Settings, n: int, shard: Shard | None
) -> TwoHeadPass:
    heads = ref.comparison.heads(call.head(weight, bias, shard.start if shard else 0), ref.weight, ref.bias)
    return TwoHeadPass(call.load_backend(weight, n), heads, call.workspace, ranks_of(shard))


class TwoHeadSteps:
    def __init__(self, both: TwoHeadPass, batch: Rows, scored: np.ndarray) -> None:
        self.head, self.batch, self.backend, self.hidden_dtype = (
            both.heads.policy,
            batch,
            both.backend,
            both.hidden_dtype,
        )
        self._pass, self._scored = both, scored

    def start(self) -> Sequence[Tensor]:
        self._out = self.batch.hidden.new_zeros((4, self.batch.n), dtype=wide(self.head.weight.dtype))
        return self._out.unbind()

    def stores(self, sizes: Sequence[int]) -> list[Tensor]:
        dtype = self.head.weight.dtype
        room = as_one_head(self._pass.workspace, dtype)
        shapes = [(n, group_width(n, self.head.vocab_size, dtype, room), dtype) for n in sizes]
        buffer = self.batch.hidden.new_empty(max(store_bytes(*shape) for shape in shapes), dtype=torch.uint8)
        return [as_store(buffer, *shape) for shape in shapes]

    def scan(self, rows: Rows, stored: Tensor) -> Tensor:
        return self._pass.forward(rows, self._out, stored)

    def score(self, rows: Rows) -> Tensor:
        return self._pass.score(rows, self._out)

    def multiply(
        self, rows: Rows, state: Tensor, guess: GradOutputs, stored: Tensor, grads: Grads, *, add: bool
    ) -> bool:
        self._pass.backward(rows, state, guess, stored, grads, add=add)
        return True

    def recompute(self, state: Tensor, active: np.ndarray, given: GradOutputs, wanted: Sequence[bool]) -> Grads:
        return self._pass.gradients(self.batch, self._scored, state, given, wanted, active=active)


Steps = OneHeadSteps | TwoHeadSteps


def steps_for(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    ref: Reference | None,
    call: Settings,
    scored: np.ndarray,
    shard: Shard | None,
) -> Steps:
    if ref is None:
        return OneHeadSteps(call.head(weight, bias), Rows(hidden, labels), call, scored)
    both = two_head_pass(weight, bias, ref, call, len(scored), shard)
    return TwoHeadSteps(both, Rows(hidden, labels, ref_hidden=ref.hidden), scored)
