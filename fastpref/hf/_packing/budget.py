"""Batches of sequences that keep each forward pass within a number of positions."""

from collections.abc import Sequence

import numpy as np

from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.rows import rope_kinds
from fastpref.hf._packing.sharing import findings_for
from fastpref.hf._packing.tree import Tokens, common_length, token_ids


def batches_within(handle: ModelHandle, sequences: Sequence[Tokens], max_tokens: int) -> list[list[int]]:
    """Indices of `sequences`, with like prefixes together. A sequence of more than `max_tokens` stands alone.

    This may run the sharing trial, so on a sharded model every rank calls it, even with no sequences.
    """
    shares = findings_for(handle).obstacle is None
    rows = [token_ids(tokens, f"row {row}") for row, tokens in enumerate(sequences)]
    _, kinds = rope_kinds(handle, np.array([len(row) for row in rows], np.int64))
    batches: list[list[int]] = []
    used = 0
    for row in sorted(
        range(len(rows)), key=lambda row: (kinds[row], rows[row].tobytes() if shares else -len(rows[row]))
    ):
        if batches and kinds[row] == kinds[batches[-1][0]]:
            first, last = rows[batches[-1][0]], rows[batches[-1][-1]]
            used += len(rows[row]) - common_length(last, rows[row]) if shares else len(first)
            if used <= max_tokens:
                batches[-1].append(row)
                continue
        batches.append([row])
        used = len(rows[row])
    return batches
