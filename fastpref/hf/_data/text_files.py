"""JSON and CSV files, read as they are written.

The loaders of `datasets` infer a type for each column. They turn "007" into 7, "NA" into None and "2024-01-02" into a
timestamp, and shift the columns of a CSV file whose rows are longer than its header. So these formats are read here.
"""

import csv
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple, TextIO

LONGEST_ROW, DEEPEST_ROW = 2**26, 100  # in characters, and in levels of lists and objects
_TOO_DEEP = f"it is nested more than {DEEPEST_ROW} levels deep"
_OUR_NAMES = {"prompt", "chosen", "rejected", "margin"}
_TITLE_LINES = 50  # in which the header is looked for


class Entry(NamedTuple):
    """A row, or what is wrong with it."""

    line: int | None
    row: Any
    problem: str | None = None


def json_entries(file: TextIO) -> Iterator[Entry]:
    """JSON Lines, or one array of rows."""
    blank = 0
    while (start := file.readline(LONGEST_ROW + 1)).isspace():
        blank += 1
    if start.lstrip().startswith("["):
        yield from (_json_entry(None, row) for row in _parse("\n" * blank + start + file.read()))
        return
    for number, line in enumerate(_lines(file, start), blank + 1):
        try:
            yield from [_json_entry(number, _parse(line))] if line.strip() else []
        except ValueError as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            yield Entry(number, None, f"is not one JSON object on one line: {cause}.")


def csv_entries(file: TextIO, delimiter: str | None, usual: str) -> Iterator[Entry]:
    """Every value is text. Blank records, repeats of the header and blank columns without a name are left out."""
    csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))
    lines = _lines(file, file.readline(LONGEST_ROW + 1))
    top = list(islice(lines, _TITLE_LINES))
    if top and (declared := re.fullmatch(r'"?sep=(.)"?\W*', top[0], re.IGNORECASE)):  # Excel's own first line
        delimiter, top[0] = delimiter or declared[1], "\n"
    delimiter, skipped = _find_header(top, delimiter or ",;\t|") or (delimiter or usual, 0)
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, strict=True)
    records, line = list[tuple[int, list[str]]](), skipped + 1
    try:
        for fields in reader:
            records += [(line, fields)] if _filled(fields) else []
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        yield from _csv_rows(records, delimiter)
        yield Entry(line, None, f"is not valid CSV with the delimiter {delimiter!r}: {error}.")
    else:
        yield from _csv_rows(records, delimiter)


def _lines(file: TextIO, line: str) -> Iterator[str]:
    """From `line` on, without ever holding much more than the limit."""
    while line:
        if len(line) > LONGEST_ROW:
            raise ValueError(f"it has a line of more than {LONGEST_ROW:,} characters, the limit for a row")
        yield line
        line = file.readline(LONGEST_ROW + 1)


def _find_header(lines: list[str], delimiters: str) -> tuple[str, int] | None:
    """The delimiter under which a record names our columns, and the lines above it. A title fills fewer cells."""
    for delimiter in delimiters:
        reader, above, widest = csv.reader(lines, delimiter=delimiter), 0, 0
        with suppress(csv.Error):
            for fields in reader:
                if {"chosen", "rejected"} <= set(map(_name, fields)) and _filled(fields) > widest:
                    return delimiter, above
                above, widest = reader.line_num, max(widest, _filled(fields))
    return None


def _csv_rows(records: list[tuple[int, list[str]]], delimiter: str) -> Iterator[Entry]:
    if not records:
        return
    (line, header), *records = records
    if len(header) == 1 and (others := sorted(set(header[0]) & set(",;|\t"))):
        raise ValueError(f"its header has {others[0]!r} between the names, not {delimiter!r}. Name that delimiter")
    used = {i for _, fields in records for i, field in enumerate(fields) if field.strip()}
    columns = [(i, name) for i, name in enumerate(map(_name, header)) if name or i in used]
    _check_unique((name for _, name in columns), f"its header, on line {line},")
    if _is_spaced(header, [fields for _, fields in records]):
        raise ValueError(f"it has a space after every {delimiter!r}, which would become part of the text. Remove those")
    for line, fields in records:
        if len(fields) <= columns[-1][0] or _filled(fields[len(header) :]):
            yield Entry(line, None, f"has {len(fields)} fields, but the header {header!r:.100} has {len(header)}.")
        elif (row := {name: fields[i] for i, name in columns}).get("chosen") == row.get("rejected") == "":
            yield Entry(line, None, "has no text in chosen or rejected. If it is a note or a total, remove it.")
        elif fields != header or "chosen" not in row:
            yield Entry(line, row)


def _is_spaced(header: list[str], rows: list[list[str]]) -> bool:
    """Completions often start with a space of their own, so it takes another column, or a quote, to tell."""
    cells = [cell for fields in (header, *rows) for cell in fields[1:]]
    has_others = bool(set(map(_name, header[1:])) - {"chosen", "rejected"})
    tells = has_others or any(cell.startswith(' "') for cell in cells)
    return bool(rows) and tells and all(cell.startswith(" ") for cell in cells)


def _name(cell: str) -> str:
    name = cell.strip()
    return name.lower() if name.lower() in _OUR_NAMES else name


def _filled(fields: list[str]) -> int:
    return sum(bool(field.strip()) for field in fields)


def _json_entry(line: int | None, row: object) -> Entry:
    if not isinstance(row, dict):
        return Entry(line, None, f"is {row!r:.60}, not an object with columns.")
    level: list[Any] = [row]
    for _ in range(DEEPEST_ROW):
        values = chain.from_iterable(own.values() if isinstance(own, dict) else own for own in level)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return Entry(line, row)
    return Entry(line, None, f"cannot be read: {_TOO_DEEP}.")


def _parse(text: str) -> Any:
    def as_dict(items: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(found := dict(items)) < len(items):
            _check_unique((name for name, _ in items), "an object")
        return found

    try:
        return json.loads(text, object_pairs_hook=as_dict)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def _check_unique(names: Iterable[str], owner: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"{owner} repeats the name {repeated[0]!r}")
