"""Cut data into packed batches: for a `DataLoader`, for one optimiser step, or for scoring without gradients."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import islice
from types import TracebackType

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from fastpref._common.checks import check_integer, check_number
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.ranks import gathers_weights, has_other_ranks, largest, replica_groups
from fastpref.hf._scoring.batch import PackedBatch, Prompts, as_groups, holds_pairs, pack_pairs, rows_of, select
from fastpref.hf._tree.carry import CARRY_MIB, Step
from fastpref.hf._tree.known import findings_for, groups_of
from fastpref.hf._tree.tree import Tokens, common_length, token_ids

Example = Mapping[str, Tokens]
_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")


def collate_pairs(examples: Sequence[Example]) -> PackedBatch:
    """A `collate_fn` that packs pairs.

    Args:
        examples: Each with the lists of token ids `prompt_ids`, `chosen_ids` and `rejected_ids`.

    Example:
        >>> collate_pairs([{"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4, 5]}]).num_tokens
        5
    """
    rows = [_parts(index, example) for index, example in enumerate(examples)]
    return pack_pairs(*([row[column] for row in rows] for column in range(len(_COLUMNS))))


class TokenBudgetSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` whose batches of pairs each pack into at most `max_tokens`. A longer pair is an error.

    Args:
        dataset: Examples as for `collate_pairs`. It is read once, here.
        max_tokens: The most tokens of a batch, with each pair's prompt counted once.
        shuffle: Whether the order follows `seed` and `set_epoch`.
        seed: The same on every rank.
        rank: This process's number, for data parallelism. Leave it out if Accelerate shards the loader.
        world_size: The number of processes. Each gets as many batches: the first are used again to fill the last round.

    Example:
        >>> pairs = [{"prompt_ids": [1, 2], "chosen_ids": [3], "rejected_ids": [4]}] * 3
        >>> list(TokenBudgetSampler(pairs, max_tokens=8))
        [[0, 1], [2]]
    """

    def __init__(
        self,
        dataset: Iterable[Example],
        max_tokens: int,
        *,
        shuffle: bool = False,
        seed: int = 0,
        rank: int = 0,
        world_size: int = 1,
    ) -> None:
        check_integer("max_tokens", max_tokens, least=1)
        check_integer("rank", rank, least=0)
        check_integer("world_size", world_size, least=rank + 1)
        examples = islice(dataset, len(dataset) if isinstance(dataset, Sized) else None)  # indexing may never raise
        self._sizes = [sum(map(len, _parts(index, example))) for index, example in enumerate(examples)]
        if (largest := max(self._sizes, default=0)) > max_tokens:
            raise ValueError(
                f"Pair {self._sizes.index(largest)} has {largest} tokens, more than max_tokens={max_tokens}. Raise the "
                "budget, or leave the pair out."
            )
        self._budget, self._shuffle, self._seed, self._rank, self._ranks = max_tokens, shuffle, seed, rank, world_size
        self.set_epoch(0)

    @property
    def sampler(self) -> "TokenBudgetSampler":
        """Once Accelerate has sharded a batch sampler, it looks for `set_epoch` here."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Take that epoch's order. The number of batches may change with it."""
        count, generator = len(self._sizes), torch.Generator().manual_seed(self._seed + epoch)
        order = torch.randperm(count, generator=generator).tolist() if self._shuffle else range(count)
        self._batches = list(within_budget(order, self._sizes, self._budget))

    def __len__(self) -> int:
        return -(-len(self._batches) // self._ranks)

    def __iter__(self) -> Iterator[list[int]]:
        for turn in range(len(self)):
            yield self._batches[(turn * self._ranks + self._rank) % len(self._batches)]


def within_budget(order: Iterable[int], sizes: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Runs of `order` whose sizes add up to at most `budget`. An item that is larger stands alone."""
    batch: list[int] = []
    used = 0
    for index in order:
        if batch and used + sizes[index] > budget:
            yield batch
            batch, used = [], 0
        batch.append(index)
        used += sizes[index]
    if batch:
        yield batch


def _parts(index: int, example: Example) -> list[Tokens]:
    if missing := [column for column in _COLUMNS if column not in example]:
        raise ValueError(f"Pair {index} has no {missing[0]}. Tokenize the data into the columns {', '.join(_COLUMNS)}.")
    return [example[column] for column in _COLUMNS]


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


def batches_within(
    handle: ModelHandle, sequences: Sequence[Tokens], max_tokens: int, *, together: int = 1
) -> list[list[int]]:
    """Indices of `sequences`, with like prefixes side by side. Runs of `together` are not split, however long.

    This may run the sharing trial, so on a sharded model every rank calls it, even with no sequences.
    """
    if handle.core.get_output_embeddings() is None:  # a reward model, whose backbone is tried from within its forward
        handle.trial(partial(handle.probe, PackedBatch([[0]], [[[]]])))
    shares = findings_for(handle, warn=True).obstacle is None
    rows = [token_ids(tokens, f"row {row}") for row, tokens in enumerate(sequences)]
    units = [list(range(first, first + together)) for first in range(0, len(rows), together)]
    units.sort(key=lambda unit: rows[unit[0]].tobytes() if shares else -max(len(rows[row]) for row in unit))

    def cost(batch: list[int], unit: list[int]) -> int:
        if not shares:
            return len(unit) * max(len(rows[row]) for row in batch[:together] or unit)
        near, added = batch[-together:], 0
        for row in unit:
            added += len(rows[row]) - max((common_length(rows[each], rows[row]) for each in near), default=0)
            near.append(row)
        return added

    batches: list[list[int]] = []
    used = 0
    for unit in units:
        if batches and (used := used + cost(batches[-1], unit)) <= max_tokens:
            batches[-1] += unit
        else:
            batches.append(unit)
            used = cost([], unit)
    return batches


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
