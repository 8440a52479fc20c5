"""Scored rows: the columns that `fastpref score` adds, and how a row proves that its scores are still its own.

docs/scoring.md describes the record in each row, in both of its formats.
"""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fastpref.hf._data.rows import refuse_rows
from fastpref.hf._identity import Identity, active_adapter, identity_of

FORMAT_VERSION = 2
Ids = Sequence[int] | np.ndarray


class Columns(NamedTuple):
    chosen: str
    rejected: str
    record: str


LOGPROBS = Columns("ref_chosen_logps", "ref_rejected_logps", "fastpref_logps")
REWARDS = Columns("chosen_reward", "rejected_reward", "fastpref_rewards")
NO_LOGPROBS = f"has no log-probs in {LOGPROBS.chosen} and {LOGPROBS.rejected}"
OTHER_TOKENS = "has other tokens now than when it was scored"


class Record(NamedTuple):
    """A row without one has format 0. A field that a format lacks is empty."""

    format_version: int = 0
    model: str = ""
    tokenizer: str = ""
    dtype: str = ""
    weights: str = ""
    config: str = ""
    adapter: str = ""
    tokens_sha256: str = ""

    @classmethod
    def of(cls, row: Mapping[str, Any], place: str = "A row") -> "Record":
        stored = row.get(LOGPROBS.record) or {}
        if not isinstance(stored, Mapping):
            raise ValueError(f"{place} has {stored!r:.60} in {LOGPROBS.record!r}, not a record of `fastpref score`.")
        fields = {name: value for name, value in stored.items() if value is not None}  # Arrow fills in None
        if (version := fields.get("format_version", 0)) not in range(FORMAT_VERSION + 1):
            raise ValueError(f"{place} has format_version {version}, which this release cannot read. Upgrade fastpref.")
        fields.setdefault("weights", fields.get("weights_sha256", ""))
        return cls(**{name: fields[name] for name in cls._fields if name in fields})

    @property
    def identity(self) -> Identity | None:
        return Identity(self.weights, self.config, self.adapter) if self.format_version > 1 and self.weights else None

    @property
    def maker(self) -> "Record":
        """What all rows of one run have in common."""
        return self._replace(tokens_sha256="")

    def has_model_of(self, other: "Record") -> bool:
        if self.identity and other.identity:
            return not self.identity.differences(other.identity)
        return self.weights == other.weights


def tokens_digest(parts: Iterable[Ids]) -> str:
    digest = hashlib.sha256()
    for ids in parts:
        digest.update(len(ids).to_bytes(8) + np.asarray(ids, "<i4").tobytes())
    return digest.hexdigest()[:16]


def row_digest(prompt: Ids, chosen: Ids, rejected: Ids) -> str:
    """The prompt counts twice, since a trainer that cuts sequences at their start leaves each side its own."""
    return tokens_digest([prompt, chosen, prompt, rejected])


def has_logprobs(row: Mapping[str, Any]) -> bool:
    values = (row.get(column) for column in LOGPROBS[:2])
    return all(isinstance(value, int | float) and -math.inf < value <= 0 for value in values)


def stored_logprobs(
    rows: Iterable[Mapping[str, Any]], pairs: Iterable[Mapping[str, Any]], reference: nn.Module | None = None
) -> tuple[Tensor, Tensor]:
    """The chosen and the rejected log-probs that `fastpref score` stored, `[rows]` each, once they are seen to fit.

    A `ValueError` names the rows whose tokens have changed since, as they do under a chat template with a date in it.

    Args:
        rows: from `load_rows`. Those of format 1 can prove their tokens only as a whole file, and not their model.
        pairs: the same rows, from `tokenize_pairs`.
        reference: the model that must have made the scores, such as the policy before its first step.

    Example:
        >>> pair = {"prompt_ids": [5], "chosen_ids": [6], "rejected_ids": [7]}
        >>> stored_logprobs([{"ref_chosen_logps": -1.5, "ref_rejected_logps": -2.5}], [pair])
        (tensor([-1.5000]), tensor([-2.5000]))
    """
    named = {f"Row {index}": row for index, row in enumerate(rows)}
    ids = [[pair[f"{part}_ids"] for part in ("prompt", "chosen", "rejected")] for pair in pairs]
    values, maker = checked_logprobs(named, ids)
    present = identity_of(reference, active_adapter(reference)) if reference is not None else None
    if found := maker.identity and present and maker.identity.differences(present):
        raise ValueError(f"The rows were scored by another model, {maker.model!r}: it had {', '.join(found)}.")
    return values[:, 0], values[:, 1]


def checked_logprobs(rows: Mapping[str, Mapping[str, Any]], pairs: Sequence[Sequence[Ids]]) -> tuple[Tensor, Record]:
    """`[rows, 2]`, and the first row's record. One model must have made them all, from the tokens in `pairs`."""
    if len(rows) != len(pairs):
        raise ValueError(f"Expected one tokenized pair for each of the {len(rows)} rows, got {len(pairs)}.")
    problems, whole = [], tokens_digest(ids for pair in pairs for ids in pair)
    records = [Record.of(row, place) for place, row in rows.items()]
    for (place, row), record, pair in zip(rows.items(), records, pairs, strict=True):
        if not has_logprobs(row):
            problems.append(f"{place} {NO_LOGPROBS}.")
        elif record.identity and record.tokens_sha256 != row_digest(*pair):
            problems.append(f"{place} {OTHER_TOKENS}.")
        elif record.format_version == 1 and record.tokens_sha256 != whole:
            problems.append(f"{place} has format 1, and the rows are no longer those of its whole file.")
        elif not records[0].has_model_of(record):
            problems.append(f"{place} was scored by another model than the first row.")
    refuse_rows(problems, "Run `fastpref score` on the rows again.")
    values = [[float(row[name]) for name in LOGPROBS[:2]] for row in rows.values()]
    return torch.tensor(values).view(-1, 2), records[0] if records else Record()
