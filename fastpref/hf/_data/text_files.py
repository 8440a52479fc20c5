"""JSON and CSV files, read as they are written.

The loaders of `datasets` infer a type for each column. They turn "007" into 7, "NA" into None and "2024-01-02" into a
timestamp, and shift the columns of a CSV file whose rows are longer than its header. So these formats are read here.
"""

import csv
import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple, TextIO

_LONGEST_FIELD = 2**31 - 1  # the csv module's default is 128 KiB


class Entry(NamedTuple):
    """A row, or what is wrong with it."""

    line: int | None
    row: Any
    problem: str | None = None


def json_entries(file: TextIO) -> Iterator[Entry]:
    """JSON Lines, or one array of rows."""
    lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
    if (first := next(lines, None)) is None:
        return
    if first[1].lstrip().startswith("["):
        rows = _parse("\n" * (first[0] - 1) + first[1] + file.read())
        yield from (_json_entry(None, row) for row in rows)
        return
    for number, line in chain([first], lines):
        try:
            yield _json_entry(number, _parse(line))
        except ValueError as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            yield Entry(number, None, f"is not one JSON object on one line: {cause}.")


def csv_entries(file: TextIO, delimiter: str) -> Iterator[Entry]:
    """The first record names the columns, and every value is text. Blank records are no rows."""
    csv.field_size_limit(_LONGEST_FIELD)
    reader, header, line = csv.reader(file, delimiter=delimiter, strict=True), list[str](), 1
    try:
        for fields in reader:
            if not "".join(fields).strip():
                pass
            elif not header:
                _check_header(header := fields, line, delimiter)
            elif len(fields) != len(header):
                yield Entry(line, None, f"has {len(fields)} fields, but the header {header!r:.100} has {len(header)}.")
            else:
                yield Entry(line, dict(zip(header, fields, strict=True)))
            line = reader.line_num + 1
    except csv.Error as error:
        yield Entry(line, None, f"is not valid CSV with the delimiter {delimiter!r}: {error}.")


def _check_header(names: list[str], line: int, delimiter: str) -> None:
    if len(names) == 1 and (others := sorted(set(names[0]) & set(",;|\t"))):
        raise ValueError(f"its header has {others[0]!r} between the names, not {delimiter!r}. Name that delimiter")
    _check_unique(names, f"its header, on line {line},")


def _json_entry(line: int | None, row: object) -> Entry:
    return Entry(line, row, None if isinstance(row, dict) else f"is {row!r:.60}, not an object with columns.")


def _parse(text: str) -> Any:
    def as_dict(items: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(items)) < len(items):
            _check_unique((name for name, _ in items), "an object")
        return found

    return json.loads(text, object_pairs_hook=as_dict)


def _check_unique(names: Iterable[str], owner: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{owner} repeats the name {repeated[0]!r}")
