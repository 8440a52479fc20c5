"""Prompts and their completions, as the rows of a prefix tree."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from fastpref.hf._tree.tree import PrefixTree, Tokens, ranges, token_ids

_BY_COMPLETION = "_groups", "_prompt_starts", "_prompt_lengths", "_starts", "_lengths"


class Rows(NamedTuple):
    """Sequences without their padding."""

    tokens: np.ndarray  # one row after another
    lengths: np.ndarray
    numbers: np.ndarray  # an error names row r as `unit` and `numbers[r]`
    unit: str = "row"

    def split(self) -> list[np.ndarray]:
        return np.split(self.tokens, self.lengths.cumsum())[:-1]

    def places(self, rows: np.ndarray) -> np.ndarray:
        return ranges((self.lengths.cumsum() - self.lengths)[rows], self.lengths[rows])

    def check_vocabulary(self, vocab_size: int) -> None:
        if (bad := self.tokens.view(np.uint64) >= vocab_size).any():
            number = self.numbers[np.searchsorted(self.lengths.cumsum(), bad.argmax(), side="right")]
            raise ValueError(
                f"Token {self.tokens[bad.argmax()]} in {self.unit} {number} is outside the vocabulary of "
                f"V={vocab_size}. Check the tokenizer, and that no padding is given as a token."
            )


class PackedBatch:
    """Made by `pack_pairs` or `pack_groups`. It lives on the host, and can be given to any number of models.

    Completions are counted in the order given, so in a batch of pairs the chosen and the rejected alternate.

    Args:
        prompts: Lists of token ids, without padding.
        completions: For each prompt, one or more lists of token ids.
        unit: What error messages call a prompt with its completions.

    Example:
        >>> batch = PackedBatch([[1, 2, 3]], [[[4, 5], [6]]])
        >>> batch.lengths.tolist(), batch.mask.tolist()
        ([2, 1], [[True, True], [True, False]])
    """

    def __init__(
        self, prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]], unit: str = "prompt"
    ) -> None:
        if len(prompts) != len(completions) or len(prompts) == 0:
            raise ValueError(
                f"Expected a list of completions for each of one or more prompts, got {len(prompts)} prompts and "
                f"{len(completions)} lists."
            )
        pieces: list[np.ndarray] = []
        spans: list[tuple[int, int, int, int, int]] = []
        size = 0
        for group, (prompt, own) in enumerate(zip(prompts, completions, strict=True)):
            first, *others = (token_ids(tokens, f"{unit} {group}") for tokens in (prompt, *own))
            if len(first) == 0:
                raise ValueError(
                    f"The prompt of {unit} {group} is empty, so nothing predicts its first token. Add BOS."
                )
            if not others:
                raise ValueError(f"There is no completion for {unit} {group}.")
            start, size = size, size + len(first)
            for tokens in others:
                spans.append((group, start, len(first), size, len(tokens)))
                size += len(tokens)
            pieces += [first, *others]
        # Pickles hold these seven, so they keep their names.
        self._unit, self._tokens = unit, np.concatenate(pieces)
        self._groups, self._prompt_starts, self._prompt_lengths, self._starts, self._lengths = np.array(spans).T

    @property
    def num_tokens(self) -> int:
        """How many the backbone sees: each distinct prefix's last token."""
        return PrefixTree.of(*rows_of(self)[:2]).num_tokens

    @property
    def lengths(self) -> Tensor:
        """`[completions]` token counts, on the host."""
        return torch.from_numpy(self._lengths.copy())

    @property
    def mask(self) -> Tensor:
        """`[completions, longest]`, on the host: which of the values of `group_logprobs` belong to tokens."""
        return torch.from_numpy(np.arange(self._lengths.max(initial=0)) < self._lengths[:, None])

    def check_turn(self) -> None:
        """A whole batch may be used at any time."""


Prompts = Sequence[Tokens] | PackedBatch
_Part = TypeVar("_Part", bound=PackedBatch)


def select(batch: PackedBatch, rows: np.ndarray, cls: type[_Part]) -> _Part:
    """Some of the completions."""
    part = cls.__new__(cls)
    vars(part).update({name: getattr(batch, name)[rows] for name in _BY_COMPLETION})
    part._unit, part._tokens = batch._unit, batch._tokens
    return part


def holds_pairs(batch: PackedBatch) -> bool:
    return batch._unit == "pair"


def rows_of(batch: PackedBatch) -> Rows:
    """A row for each completion, which begins with its prompt."""
    starts, lengths = (batch._prompt_starts, batch._starts), (batch._prompt_lengths, batch._lengths)
    tokens = batch._tokens[ranges(np.stack(starts, 1).ravel(), np.stack(lengths, 1).ravel())]
    return Rows(tokens, batch._prompt_lengths + batch._lengths, batch._groups, batch._unit)


def as_groups(prompts: Prompts, completions: Sequence[Sequence[Tokens]] | None) -> PackedBatch:
    return _as_batch(pack_groups, prompts, completions)


def as_pairs(prompts: Prompts, chosen: Sequence[Tokens] | None, rejected: Sequence[Tokens] | None) -> PackedBatch:
    batch = _as_batch(pack_pairs, prompts, chosen, rejected)
    if (np.unique(batch._groups, return_counts=True)[1] != 2).any():
        raise ValueError("Every prompt of this batch must have two completions. Use pack_pairs, or group_logprobs.")
    return batch


def _as_batch(pack: Callable[..., PackedBatch], prompts: Prompts, *completions: object) -> PackedBatch:
    if any((each is None) != isinstance(prompts, PackedBatch) for each in completions):
        raise TypeError("Give either one PackedBatch, or the prompts and all of their completions.")
    return prompts if isinstance(prompts, PackedBatch) else pack(prompts, *completions)


def pack_groups(prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]]) -> PackedBatch:
    """Each prompt with one or more completions, such as its rollouts.

    Args:
        prompts: Lists of token ids, without padding. None may be empty.
        completions: For each prompt, one or more lists of token ids.

    Example:
        Whatever the sequences have in common at their beginning counts once.

        >>> pack_groups([[1, 2, 3], [1, 2, 9]], [[[4, 5], [4, 6]], [[7]]]).num_tokens
        8
    """
    return PackedBatch(prompts, completions, "group")


def pack_pairs(prompts: Sequence[Tokens], chosen: Sequence[Tokens], rejected: Sequence[Tokens]) -> PackedBatch:
    """Each prompt with its chosen and its rejected completion.

    Args:
        prompts: B lists of token ids, without padding. None may be empty.
        chosen: B lists of token ids, which follow their prompts.
        rejected: The same, for the rejected completions.

    Example:
        >>> pack_pairs([[1, 2, 3]], [[4, 5]], [[6]]).num_tokens
        6
    """
    if len(counts := {len(prompts), len(chosen), len(rejected)}) > 1:
        raise ValueError(
            f"Got {len(prompts)} prompts, {len(chosen)} chosen and {len(rejected)} rejected completions, so pair "
            f"{min(counts)} is incomplete. Give one of each for every pair."
        )
    return PackedBatch(prompts, list(zip(chosen, rejected, strict=True)), "pair")
