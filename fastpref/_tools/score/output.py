"""The files that a run writes: each is whole or absent, and in the format that its name says."""

import argparse
import datetime
import decimal
import gzip
import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from fastpref._tools.cli.arguments import output_file
from fastpref.hf._data.rows import json_entries
from fastpref.hf._data.scored import Columns


def regular_file(*endings: str) -> Callable[[str], Path]:
    """An argument type. A link stands for its target."""

    def parse(text: str) -> Path:
        path = output_file(os.path.realpath(text) if os.path.islink(text) else text)
        if path.exists() and not path.is_file():
            raise argparse.ArgumentTypeError(f"{text!r} is a pipe or a device. Name a file")
        if not (path.name.lower().endswith(endings) or (not path.suffix and ".jsonl" in endings)):
            raise argparse.ArgumentTypeError(f"{text!r} must end in {', '.join(endings)}: no other format is written")
        return path

    return parse


def check_row(row: Mapping[str, Any], columns: Columns) -> None:
    """That the row can be written with nothing lost but our earlier scores. The message goes on from the row's name."""
    for name, value in row.items():
        if name in columns and not isinstance(row.get(columns.record), Mapping):
            raise ValueError(f"already has the column {name!r}, which would be replaced. Remove or rename it.")
        try:
            as_json(value)
        except TypeError as error:
            raise ValueError(f"has {error} in {name!r}, which JSON cannot hold. Remove that column.") from error


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]], scratch: Path, *, array: bool) -> None:
    """One row a line. `path` is never seen half written: a draft in the folder `scratch` is renamed into place."""
    draft = scratch / f"fastpref-{uuid.uuid4()}.draft"
    with draft.open("xb") as raw:
        with gzip.GzipFile("", "wb", fileobj=raw) if _is_compressed(path) else nullcontext(raw) as file:
            for index, row in enumerate(rows):
                file.write((("," if index else "[") * array + as_json(row) + "\n").encode("ascii"))
            file.write(b"]\n" * array)
        raw.flush()
        os.fsync(raw.fileno())
    draft.replace(path)


def check_finished(path: Path, rows: list[dict[str, Any]], columns: Columns) -> None:
    """That an existing file is the one which this run would write: `rows`, with two scores each."""

    def own(row: Mapping[str, Any]) -> str:
        return as_json({name: value for name, value in row.items() if name not in columns})

    try:
        with (gzip.open if _is_compressed(path) else open)(path, "rt", encoding="utf-8") as file:
            stored: list[Any] = [row for _, row in json_entries(file)]
        records = [row[columns.record] for row in stored if row[columns.chosen] + row[columns.rejected] < float("inf")]
        if records[0]["format_version"] != (version := rows[0][columns.record]["format_version"]):
            changed = f"it has format {records[0]['format_version']}, not {version}"
        elif list(map(own, stored)) != list(map(own, rows)):
            changed = "it has other rows"
        else:
            found = (differences(old, new[columns.record]) for old, new in zip(records, rows, strict=True))
            changed = next(filter(None, found), "")
    except (ValueError, LookupError, TypeError, AttributeError, OSError, EOFError):
        changed = "these scores are not in it"
    if changed:
        raise ValueError(f"{path} exists, and is not this run's result ({changed}). Add --overwrite to replace it.")


def differences(stored: Mapping[str, Any], present: Mapping[str, Any]) -> str:
    def part(name: str, own: Mapping[str, Any], other: Mapping[str, Any]) -> str:
        """Of a list of settings, only those that differ."""
        words, others = (str(each.get(name)).split() for each in (own, other))
        return repr(" ".join(word for word in words if word not in others))

    changed = [name for name in present if stored.get(name) != present[name]]
    return "; ".join(
        f"{name} was {part(name, stored, present)} and is {part(name, present, stored)}" for name in changed
    )


def as_json(value: object) -> str:
    return json.dumps(value, default=_as_text)


def _is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def _as_text(value: object) -> str:
    """Parquet's types that JSON lacks."""
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID):
        return str(value)
    raise TypeError(f"a value of type {type(value).__name__}")
