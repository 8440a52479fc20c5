"""Packed batches from a `DataLoader`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from fastpref._common.checks import check_integer
from fastpref.hf._packing.batch import PackedBatch, Tokens, pack_pairs

Example = Mapping[str, Tokens]
_COLUMNS = ("prompt_ids", "chosen_ids", "rejected_ids")


def collate_pairs(examples: Sequence[Example]) -> PackedBatch:
    """A `collate_fn` for examples with `prompt_ids`, `chosen_ids` and `rejected_ids`."""
    rows = [_parts(index, example) for index, example in enumerate(examples)]
    return pack_pairs(*([row[column] for row in rows] for column in range(len(_COLUMNS))))


class TokenBudgetSampler(torch.utils.data.Sampler[list[int]]):
    """A `batch_sampler` whose batches of pairs each pack into at most `max_tokens`. A longer pair is an error.

    With `shuffle`, the order follows `seed` and `set_epoch`. For data parallelism, pass `rank` and `world_size`: every
    rank then gets as many batches, and the first ones are used again to fill the last round.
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
        self._sizes = [sum(map(len, _parts(index, example))) for index, example in enumerate(dataset)]
        if (largest := max(self._sizes, default=0)) > max_tokens:
            raise ValueError(
                f"Pair {self._sizes.index(largest)} has {largest} tokens, more than max_tokens={max_tokens}. Raise the "
                "budget, or leave the pair out."
            )
        self._budget, self._shuffle, self._seed, self._rank, self._ranks = max_tokens, shuffle, seed, rank, world_size
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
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
