"""A whole step's rows, cut into micro-batches that carry their common prefixes from one to the next."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from types import TracebackType

import numpy as np
import torch
from torch import Tensor, nn

from fastpref._common.checks import check_integer, check_number
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.ranks import largest, replica_groups
from fastpref.hf._scoring.batch import PackedBatch, Prompts, as_groups, holds_pairs, rows_of, select
from fastpref.hf._scoring.plan import batches_within
from fastpref.hf._tree.carry import CARRY_MIB, Step
from fastpref.hf._tree.known import groups_of
from fastpref.hf._tree.tree import Tokens


class MicroBatch(PackedBatch):
    """One of `MicroBatches`. Give it to `group_logprobs`, `pair_logprobs`, `model_loss` or a `RewardModel`."""

    indices: Tensor
    """Which of the step's completions it holds, or which pairs for a batch from `pack_pairs`. On the host."""
    is_last: bool
    """Under DDP, the others may run inside `no_sync`."""
    _turn: tuple[Step, int]

    def check_turn(self) -> None:
        """Raise unless its step has come to this micro-batch."""
        step, index = self._turn
        if Step.running() is not step or step.index != index:
            raise RuntimeError(
                f"Micro-batch {index} is used out of its turn. Take each from the loop, inside the `with` block, "
                "and call backward() for it before you take the next."
            )


class MicroBatches:
    """An optimiser step in micro-batches. A prefix that several of them share is fed twice at most.

    Use it in a `with` block, and call `backward()` once for each micro-batch before you take the next. The gradients
    are then those of the whole batch. Leaving the loop early, or updating the weights inside it, is an error.

    Args:
        model: The model that is trained. Under DDP, FSDP2 or ZeRO-3 all ranks get as many micro-batches, of which some
            may be empty.
        prompts: Lists of token ids, or one batch from `pack_groups` or `pack_pairs`. A pair is never split.
        completions: For each prompt, one or more lists of token ids, unless `prompts` is a batch.
        max_tokens: The most distinct tokens of a micro-batch, with its prefixes. A longer row or pair is an error.
        carry_mib: The most that is carried for one model at a time. Past that, a prefix is fed again.

    Example:
        >>> from fastpref import hf
        >>> from fastpref._tools.tiny import random_llama
        >>> model, advantages = random_llama(), torch.tensor([1.0, -1.0, 0.5])
        >>> with hf.MicroBatches(model, [[7] * 100], [[[1, 2], [3, 4], [5, 6]]], max_tokens=102) as step:
        ...     for batch in step:
        ...         (-hf.group_logprobs(model, batch).sum(1) @ advantages[batch.indices]).backward()
        >>> len(step)
        3
    """

    def __init__(
        self,
        model: nn.Module,
        prompts: Prompts,
        completions: Sequence[Sequence[Tokens]] | None = None,
        *,
        max_tokens: int,
        carry_mib: float = CARRY_MIB,
    ) -> None:
        check_integer("max_tokens", max_tokens, least=1)
        check_number("carry_mib", carry_mib, least=0)
        handle, self._whole = ModelHandle.of(model), as_groups(prompts, completions)
        rows, self._unit = rows_of(self._whole), 2 if holds_pairs(self._whole) else 1
        self._rows, self._carry_mib = rows.split(), carry_mib
        parts = batches_within(handle, self._rows, max_tokens, together=self._unit)
        for part in (part for part in parts if len(part) == self._unit):
            if (size := select(self._whole, np.array(part), PackedBatch).num_tokens) > max_tokens:
                raise ValueError(
                    f"A sequence of {rows.unit} {rows.numbers[part[0]]} needs {size} tokens in one pass, more than "
                    f"max_tokens={max_tokens}. Raise the budget, or leave it out."
                )
        count = int(largest(groups_of(handle) | replica_groups(model), torch.tensor(len(parts), device="cpu")))
        while len(parts) < count:  # halve the longest, or else add an empty one
            index = max(range(len(parts)), key=lambda index: len(parts[index]))
            half = len(parts[index]) // self._unit // 2 * self._unit
            parts[index : index + 1] = parts[index][:half], parts[index][half:]
        self._parts, self._exits = [np.array(part, np.int64) for part in parts], ExitStack()
        self._step: Step | None = None

    def __len__(self) -> int:
        return len(self._parts)

    def __enter__(self) -> "MicroBatches":
        self._step = Step([[self._rows[row] for row in part] for part in self._parts], self._carry_mib)
        self._taken = 0
        self._exits.enter_context(self._step.current())
        return self

    def __iter__(self) -> Iterator[MicroBatch]:
        if (step := self._step) is None or self._taken:
            raise RuntimeError("Loop once over the micro-batches, inside `with MicroBatches(...) as step:`.")
        for index, part in enumerate(self._parts):
            batch, self._taken = select(self._whole, part, MicroBatch), index + 1
            batch.indices, batch.is_last = torch.from_numpy(part[:: self._unit] // self._unit), self._taken == len(self)
            batch._turn = step, index
            yield batch
            step.advance()

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        step, self._step = self._step, None
        assert step is not None
        with self._exits:
            try:
                if error is None and self._taken < len(self):
                    raise RuntimeError(
                        f"The step was left after {self._taken} of its {len(self)} micro-batches, so the gradients may "
                        "lack the share of a prefix that they carried. Zero them."
                    )
                if error is None:
                    step.advance()
            finally:
                step.drop()
