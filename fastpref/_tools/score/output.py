"""The scored file, format 1: JSON Lines, with each row's own columns, its two scores and a record of the settings.

The record is a column and not a header line, so that the file loads as a data set and any part of it describes itself.
"""

import datetime
import decimal
import json
import os
import uuid
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

FORMAT_VERSION = 1


class Columns(NamedTuple):
    chosen: str
    rejected: str
    record: str


LOGPROBS = Columns("ref_chosen_logps", "ref_rejected_logps", "fastpref_logps")
REWARDS = Columns("chosen_reward", "rejected_reward", "fastpref_rewards")


def check_row(row: Mapping[str, Any], columns: Columns) -> None:
    """That the row can be written with nothing lost. The message goes on from the row's name."""
    for name, value in row.items():
        if name in columns:
            raise ValueError(f"already has the column {name!r}, which would be replaced. Remove or rename it.")
        try:
            _as_json(value)
        except TypeError as error:
            raise ValueError(f"has {error} in {name!r}, which JSON cannot hold. Remove that column.") from error


def write_lines(path: Path, rows: Iterable[Mapping[str, Any]], scratch: Path | None = None) -> None:
    """`path` is never seen half written: a draft, in the folder `scratch` or beside it, is renamed into place."""
    draft = (scratch or path.parent) / f"{path.name}.draft"
    with draft.open("w", encoding="ascii", newline="\n") as file:
        file.writelines(_as_json(row) + "\n" for row in rows)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def check_finished(path: Path, rows: Iterable[Mapping[str, Any]], columns: Columns, record: dict[str, Any]) -> None:
    """That an existing file is the one which this run would write."""
    try:
        stored = [json.loads(line) for line in path.read_bytes().splitlines()]
        changed = differences(stored[0][columns.record], record)
    except (ValueError, LookupError, TypeError):
        changed = "these scores are not in it"
    if not changed:
        own = [_as_json({name: value for name, value in row.items() if name not in columns}) for row in stored]
        changed = "" if own == list(map(_as_json, rows)) else "it has other rows"
    if changed:
        raise ValueError(f"{path} exists, and is not this run's result ({changed}). Add --overwrite to replace it.")


def differences(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str:
    changed = [name for name in present if stored.get(name) != present[name]]
    return "; ".join(f"{name} was {stored.get(name)!r} and is {present[name]!r}" for name in changed)


def _as_json(value: object) -> str:
    return json.dumps(value, default=_as_text)


def _as_text(value: object) -> str:
    """Parquet's types that JSON lacks."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__}")
