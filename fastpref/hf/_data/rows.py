"""A data set's rows, from files, a folder or the Hugging Face Hub.

The loaders of `datasets` infer a type for each column. They turn "007" into 7, "NA" into None and "2024-01-02" into a
timestamp, and shift the columns of a CSV file whose rows are longer than its header. So JSON and CSV are read here.
"""

import csv
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

Row = dict[str, Any]
Source = str | os.PathLike[str]
Entry = tuple[int | None, Row | str]  # a line's number, and its row or what is wrong with that
LONGEST_ROW, DEEPEST_ROW = 2**26, 100  # in characters, and in levels of lists and objects
_TOO_DEEP = f"it is nested more than {DEEPEST_ROW} levels deep"
_FORMATS = {"json": "json", "jsonl": "json", "ndjson": "json", "csv": "csv", "tsv": "csv"}
_FORMATS |= {"parquet": "parquet", "arrow": "arrow"}
_OUR_NAMES = {"prompt", "chosen", "rejected", "margin"}
_TITLE_LINES = 50  # in which a CSV file's header is looked for
_MOST_SHOWN = 10  # bad rows


def load_rows(
    source: Source,
    *,
    data_files: Sequence[Source] | None = None,
    split: str = "train",
    subset: str | None = None,
    delimiter: str | None = None,
    encoding: str = "utf-8-sig",
) -> list[Row]:
    """All the rows of a data set, in order and in memory. A `ValueError` names the rows that cannot be read.

    Local JSON and CSV files are read as they are written: no text becomes a number, a date or None, and every value of
    a CSV file is text. Everything else is loaded by `datasets`, which also finds the files of a folder or a pattern.

    Args:
        source: a `.jsonl`, `.json`, `.csv`, `.tsv`, `.parquet` or `.arrow` file, a pattern of such, a folder, or a
            name on the Hub. Text files may be compressed, as in `.jsonl.gz`. With `data_files`, it is their format,
            such as `"json"`.
        data_files: paths or glob patterns, as for `datasets.load_dataset`.
        split: the split, or a part of it such as `"train[:100]"`. Files are one split, named `"train"`.
        subset: the configuration of a data set that has several.
        delimiter: of a CSV file. By default it is the one under which a row names `chosen` and `rejected`, and
            without such a row a comma, or a tab in a `.tsv` file.
        encoding: of a JSON or CSV file. The default is UTF-8, with or without a byte-order mark.

    Example:
        >>> import tempfile
        >>> from pathlib import Path
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = Path(folder, "pairs.csv").write_text("prompt,chosen,rejected\\nAgent,007,NA\\n")
        ...     load_rows(Path(folder, "pairs.csv"))
        [{'prompt': 'Agent', 'chosen': '007', 'rejected': 'NA'}]
    """
    return list(read_table(source, data_files, split, subset, delimiter, encoding)[0].values())


def read_table(
    source: Source,
    data_files: Sequence[Source] | None,
    split: str,
    subset: str | None,
    delimiter: str | None,
    encoding: str,
) -> tuple[dict[str, Row], list[str]]:
    """The rows under the names that errors give them, such as "Row 3 (line 5 of a.csv)", and every split's files."""
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"The delimiter must be one character, got {delimiter!r}.")
    if isinstance(data_files, str | os.PathLike):
        data_files = [data_files]
    kind, files = _resolve(os.fspath(source), [os.fspath(file) for file in data_files or ()])
    splits, rows = {"train": files}, dict[str, Row]()
    if not _are_local_text(kind, files):
        kind, splits, loaded = _from_datasets(kind, files, split, subset)
        rows = {f"Row {index}": row for index, row in enumerate(loaded)}
    if kind:
        if (name := split.partition("[")[0]) not in splits:
            raise ValueError(f"{source} has no split {name!r}, only {list(splits)}.")
        rows = _text_rows(splits[name], kind, delimiter, encoding)
        rows = rows if split == name else _part(rows, name, split)
    if not rows:
        raise ValueError(f"The data ({source}) has no rows.")
    return rows, list(chain(*splits.values()))


def refuse_rows(problems: Sequence[str], mend: str = "") -> None:
    """One error for all the bad rows of a data set, so that a user can mend them in one go."""
    if problems:
        more = [f"The same goes for {len(problems) - _MOST_SHOWN} more."] if len(problems) > _MOST_SHOWN else []
        raise ValueError(" ".join([*problems[:_MOST_SHOWN], *more, mend]).rstrip())


def _resolve(source: str, data_files: list[str]) -> tuple[str, list[str]]:
    """What `load_dataset` takes first, and the files."""
    if data_files:
        return source, data_files
    kind, exists = _FORMATS.get(_extension(source)), os.path.exists(source)
    if os.path.isdir(source):
        return source, []
    if exists and not os.path.isfile(source):
        raise ValueError(f"{source} is a pipe or a device. Save the rows in a file.")
    if exists and kind is None:
        raise ValueError(f"The name of {source} must end in its format: {', '.join(f'.{end}' for end in _FORMATS)}.")
    if kind and (exists or set(source) & set("*?[")):
        return kind, [source]
    if kind or source.startswith((".", os.sep)):
        raise FileNotFoundError(f"{source} does not exist.")
    if source in _FORMATS.values():
        raise ValueError(f"{source!r} is a format. Name the files too.")
    return source, []


def _extension(file: str) -> str:
    """Under that of the compression, if it has one."""
    return Path(Path(file).stem if infer_compression(file) else file).suffix[1:].lower()


def _are_local_text(kind: str, files: Iterable[str]) -> bool:
    return kind in ("json", "csv") and all(map(os.path.isfile, files))


def _from_datasets(
    source: str, files: list[str], split: str, subset: str | None
) -> tuple[str, dict[str, list[str]], list[Row]]:
    """For local JSON or CSV files, their format and each split's files. For other data, "", its files and its rows."""
    try:
        import datasets
    except ImportError as error:
        raise ImportError("Only single JSON and CSV files are read without `datasets`: pip install datasets") from error
    try:
        if any(Path(source, name).is_file() for name in ("state.json", "dataset_dict.json")):  # from save_to_disk
            data = datasets.load_from_disk(source)
            data = data[split] if isinstance(data, dict) else data
            return "", {split: [str(path) for path in Path(source).rglob("*")]}, list(data)
        splits = {}
        if os.path.isdir(source) or source in _FORMATS.values():
            builder = datasets.load_dataset_builder(source, subset, data_files=files or None)
            splits = {str(name): list(own) for name, own in builder.config.data_files.items()}
            if _are_local_text(builder.name, chain(*splits.values())):
                return builder.name, splits, []
        return "", splits, list(datasets.load_dataset(source, subset, data_files=files or None, split=split))
    except Exception as error:  # the loaders of each format raise their own
        raise ValueError(f"Cannot load {', '.join(files) or source}: {error.__cause__ or error!r}") from error


def _part(rows: dict[str, Row], name: str, split: str) -> dict[str, Row]:
    import datasets

    parts, items = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(rows)}), list(rows.items())
    return dict(item for part in parts for item in items[part.from_ : part.to])


def _text_rows(files: list[str], kind: str, delimiter: str | None, encoding: str) -> dict[str, Row]:
    found: dict[str, Any] = {}
    for file in files:
        usual = "\t" if _extension(file) == "tsv" else ","
        try:
            with LocalFileSystem().open(file, "r", compression="infer", encoding=encoding, newline="") as text:
                for line, row in json_entries(text) if kind == "json" else _csv_entries(text, delimiter, usual):
                    found[f"Row {len(found)} ({f'line {line} of' if line else 'in'} {Path(file).name})"] = row
        except UnicodeError as error:
            name = encoding.removesuffix("-sig")
            raise ValueError(f"{file} is not {name} text. Name its encoding. {error}") from error
        except (ValueError, LookupError, EOFError, OSError) as error:
            raise ValueError(f"Cannot read {file}: {error}.") from error
    refuse_rows([f"{place} {row}" for place, row in found.items() if isinstance(row, str)])
    return found


def _lines(file: TextIO, first: str = "") -> Iterator[str]:
    """Without ever holding much more than the limit. The `first` has been read already."""
    while line := first or file.readline(LONGEST_ROW + 1):
        if len(line) > LONGEST_ROW:
            raise ValueError(f"it has a line of more than {LONGEST_ROW:,} characters, the limit for a row")
        yield line
        first = ""


def json_entries(file: TextIO) -> Iterator[Entry]:
    """JSON Lines, or one array of rows."""
    blank = 0
    while (start := file.readline(LONGEST_ROW + 1)).isspace():
        blank += 1
    if start.lstrip().startswith("["):
        yield from ((None, _json_row(row)) for row in _parse("\n" * blank + start + file.read()))
        return
    for number, line in enumerate(_lines(file, start), blank + 1):
        try:
            yield from [(number, _json_row(_parse(line)))] if line.strip() else []
        except ValueError as error:
            cause = f"{error.msg} at character {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            yield number, f"is not one JSON object on one line: {cause}."


def _json_row(row: object) -> Row | str:
    if not isinstance(row, dict):
        return f"is {row!r:.60}, not an object with columns."
    level: list[Any] = [row]
    for _ in range(DEEPEST_ROW):
        values = chain.from_iterable(own.values() if isinstance(own, dict) else own for own in level)
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return row
    return f"cannot be read: {_TOO_DEEP}."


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


def _csv_entries(file: TextIO, delimiter: str | None, usual: str) -> Iterator[Entry]:
    """Every value is text. Blank records, repeats of the header and blank columns without a name are left out."""
    csv.field_size_limit(max(LONGEST_ROW, csv.field_size_limit()))
    top = list(islice(lines := _lines(file), _TITLE_LINES))
    if top and (declared := re.fullmatch(r'"?sep=(.)"?\W*', top[0], re.IGNORECASE)):  # Excel's own first line
        delimiter, top[0] = delimiter or declared[1], "\n"
    delimiter, skipped = _find_header(top, delimiter or ",;\t|") or (delimiter or usual, 0)
    reader = csv.reader(chain(top[skipped:], lines), delimiter=delimiter, strict=True)
    records, line, broken = dict[int, list[str]](), skipped + 1, list[Entry]()
    try:
        for fields in reader:
            if _filled(fields):
                records[line] = fields
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        broken = [(line, f"is not valid CSV with the delimiter {delimiter!r}: {error}.")]
    return chain(_csv_rows(records, delimiter) if records else (), broken)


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


def _csv_rows(records: dict[int, list[str]], delimiter: str) -> Iterator[Entry]:
    header = records.pop(line := min(records))
    if len(header) == 1 and (others := sorted(set(header[0]) & set(",;|\t"))):
        raise ValueError(f"its header has {others[0]!r} between the names, not {delimiter!r}. Name that delimiter")
    used = {i for fields in records.values() for i, field in enumerate(fields) if field.strip()}
    columns = [(i, name) for i, name in enumerate(map(_name, header)) if name or i in used]
    _check_unique((name for _, name in columns), f"its header, on line {line},")
    if _is_spaced(header, list(records.values())):
        raise ValueError(f"it has a space after every {delimiter!r}, which would become part of the text. Remove those")
    for line, fields in records.items():
        if len(fields) <= columns[-1][0] or _filled(fields[len(header) :]):
            yield line, f"has {len(fields)} fields, but the header {header!r:.100} has {len(header)}."
        elif (row := {name: fields[i] for i, name in columns}).get("chosen") == row.get("rejected") == "":
            yield line, "has no text in chosen or rejected. If it is a note or a total, remove it."
        elif fields != header or "chosen" not in row:
            yield line, row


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
