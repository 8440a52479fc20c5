"""Packed batches from a `DataLoader`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from itertools import islice

import torch

from fastpref._common.checks import check_integer
from fastpref.hf._scoring.batch import PackedBatch, pack_pairs
from fastpref.hf._tree.tree import Tokens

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
