"""Prompts and their completions in one row, with no padding and each prompt once.

    tokens      p p p a a b b b     q c c d
    positions   0 1 2 3 4 3 4 5     0 1 2 1

Attention runs over segments. A prompt and its first completion are one. Each further completion is another, whose keys
are the prompt's and then its own. The prompt's last state predicts the first token of every completion.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastpref._engine.rows import upload

Tokens = Sequence[int] | np.ndarray | Tensor


class Layout(NamedTuple):
    """A batch's indices, on a device."""

    tokens: Tensor  # [N]
    positions: Tensor  # [N]
    keys: Tensor  # the tokens that each segment attends to, one segment after another
    query_offsets: Tensor
    key_offsets: Tensor
    sources: Tensor  # for each completion token, the token before it
    labels: Tensor  # and that token itself
    slots: Tensor  # and its place in `mask`, flattened
    ends: Tensor  # for each completion, the last token of its sequence


class PackedBatch:
    """Made by `pack_pairs` or `pack_groups`. It lives on the host, and can be given to any number of models.

    Completions are counted in the order given, so in a batch of pairs the chosen and the rejected alternate.
    """

    def __init__(
        self, prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]], unit: str = "prompt"
    ) -> None:
        if len(prompts) != len(completions) or len(prompts) == 0:
            raise ValueError(
                f"Expected a list of completions for each of one or more prompts, got {len(prompts)} prompts and "
                f"{len(completions)} lists."
            )
        self._unit, self._layouts = unit, dict[torch.device, Layout]()
        pieces: list[np.ndarray] = []
        spans: list[tuple[int, int, int, int, int]] = []
        size = 0
        for group, (prompt, own) in enumerate(zip(prompts, completions, strict=True)):
            first, *others = (_token_ids(tokens, f"{unit} {group}") for tokens in (prompt, *own))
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
        self._tokens = np.concatenate(pieces)
        self._groups, self._prompt_starts, self._prompt_lengths, self._starts, self._lengths = np.array(spans).T
        self._labels = self._tokens[_ranges(self._starts, self._lengths)]
        opens = np.diff(self._groups, prepend=-1) > 0
        queries, keys = self._lengths + opens * self._prompt_lengths, self._lengths + self._prompt_lengths
        self._live = queries > 0
        self._segments: list[tuple[int, int]] = np.stack([queries, keys], 1)[self._live].tolist()

    @property
    def num_tokens(self) -> int:
        """How many the backbone sees."""
        return len(self._tokens)

    @property
    def lengths(self) -> Tensor:
        """`[completions]` token counts, on the host."""
        return torch.from_numpy(self._lengths.copy())

    @property
    def mask(self) -> Tensor:
        """`[completions, longest]`, on the host: which of the values of `group_logprobs` belong to tokens."""
        return torch.arange(int(self._lengths.max())) < self.lengths[:, None]

    def _on(self, device: torch.device) -> Layout:
        if device not in self._layouts:
            arrays = self._indices()
            with torch.inference_mode(False):  # a reference pass may come first, and the policy's saves these
                parts = upload(np.concatenate(arrays), device).split([len(array) for array in arrays])
                layout = Layout(*parts)
                offsets = {"query_offsets": layout.query_offsets.int(), "key_offsets": layout.key_offsets.int()}
            self._layouts[device] = layout._replace(**offsets)
        return self._layouts[device]

    def _indices(self) -> list[np.ndarray]:
        lengths, own = self._lengths, _ranges(self._starts, self._lengths)
        sequences, totals = self._sequences(), self._prompt_lengths + lengths
        positions = np.empty_like(self._tokens)
        positions[sequences] = _ranges(0 * totals, totals)
        firsts = np.cumsum(totals) - totals
        offsets = np.cumsum([(0, 0), *self._segments], 0)
        return [
            self._tokens,
            positions,
            sequences[np.repeat(self._live, totals)],
            *offsets.T,
            sequences[_ranges(firsts + self._prompt_lengths - 1, lengths)],
            self._tokens[own],
            _ranges(np.arange(len(lengths)) * lengths.max(), lengths),
            sequences[firsts + totals - 1],
        ]

    def _sequences(self) -> np.ndarray:
        """Where the tokens of each prompt-and-completion lie, one sequence after another."""
        starts, lengths = (self._prompt_starts, self._starts), (self._prompt_lengths, self._lengths)
        return _ranges(np.stack(starts, 1).ravel(), np.stack(lengths, 1).ravel())

    def _unshared(self, device: torch.device) -> tuple[Layout, Tensor]:
        """A right-padded row for each completion, and its mask. `sources` and `ends` index the flattened rows."""
        totals = self._prompt_lengths + self._lengths
        mask, rows = np.arange(totals.max()) < totals[:, None], np.arange(len(totals)) * totals.max()
        tokens = np.zeros(mask.shape, np.int64)
        tokens[mask] = self._tokens[self._sequences()]
        arrays = (
            tokens,
            _ranges(rows + self._prompt_lengths - 1, self._lengths),
            rows + totals - 1,
            mask.astype(np.int64),
        )
        padded, sources, ends, attention_mask = (upload(array, device) for array in arrays)
        return self._on(device)._replace(tokens=padded, sources=sources, ends=ends), attention_mask

    def _check_fits(self, inputs: int, outputs: int, context: int | None) -> None:
        """Name the first group with a token that the model cannot read or predict, or with too long a sequence."""
        totals = self._prompt_lengths + self._lengths
        for tokens, counts, vocabulary in (
            (self._tokens[self._sequences()], totals, inputs),
            (self._labels, self._lengths, outputs),
        ):
            if (bad := (tokens < 0) | (tokens >= vocabulary)).any():
                where = f"{self._unit} {np.repeat(self._groups, counts)[bad.argmax()]}"
                raise ValueError(
                    f"Token {tokens[bad.argmax()]} in {where} is outside the vocabulary of V={vocabulary}. Check the "
                    "tokenizer, and pass no padding."
                )
        if context is not None and totals.max() > context:
            raise ValueError(
                f"A prompt and completion of {self._unit} {self._groups[totals.argmax()]} have {totals.max()} tokens, "
                f"and the model's context is {context}. Nothing is truncated here: shorten it or leave it out."
            )


def pack_groups(prompts: Sequence[Tokens], completions: Sequence[Sequence[Tokens]]) -> PackedBatch:
    """Each prompt with one or more completions, such as its rollouts. All are lists of token ids, without padding."""
    return PackedBatch(prompts, completions, "group")


def pack_pairs(prompts: Sequence[Tokens], chosen: Sequence[Tokens], rejected: Sequence[Tokens]) -> PackedBatch:
    """Each prompt with its chosen and its rejected completion. All are lists of token ids, without padding.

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


def _token_ids(tokens: Tokens, where: str) -> np.ndarray:
    array = np.asarray(tokens.cpu() if isinstance(tokens, Tensor) else tokens)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"Each part of {where} must be a flat list of integer token ids, got {tokens!r:.60}.")
    return array.astype(np.int64)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + length)` for each."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
