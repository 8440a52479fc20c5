"""A data set's rows, from files, a folder or the Hugging Face Hub."""

import os
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from fastpref.hf._data.problems import refuse_rows
from fastpref.hf._data.text_files import Entry, csv_entries, json_entries

Row = dict[str, Any]
Source = str | PathLike[str]
_FORMATS = {"json": "json", "jsonl": "json", "ndjson": "json", "csv": "csv", "tsv": "csv"}
_FORMATS |= {"parquet": "parquet", "arrow": "arrow"}


class Table(NamedTuple):
    rows: dict[str, Row]  # each under the name that an error gives it, such as "Row 3 (line 5 of pairs.csv)"
    files: list[str]  # those of every split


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
    return list(read_table(source, data_files, split, subset, delimiter, encoding).rows.values())


def read_table(
    source: Source,
    data_files: Sequence[Source] | None,
    split: str,
    subset: str | None,
    delimiter: str | None,
    encoding: str,
) -> Table:
    if delimiter is not None and len(delimiter) != 1:
        raise ValueError(f"The delimiter must be one character, got {delimiter!r}.")
    if isinstance(data_files, str | PathLike):
        data_files = [data_files]
    kind, files = _resolve(os.fspath(source), [os.fspath(file) for file in data_files or ()])
    if kind in ("json", "csv") and all(map(os.path.isfile, files)):
        splits = {"train": files}
    else:
        kind, splits, loaded = _from_datasets(kind, files, split, subset)
    files = [file for own in splits.values() for file in own]
    if kind not in ("json", "csv"):
        return Table(_unless_empty({f"Row {index}": row for index, row in enumerate(loaded)}, source), files)
    if (name := split.partition("[")[0]) not in splits:
        raise ValueError(f"{source} has no split {name!r}, only {list(splits)}.")
    rows, problems = {}, []
    entries = ((file, entry) for file in splits[name] for entry in _entries(file, kind, delimiter, encoding))
    for index, (file, (line, row, problem)) in enumerate(entries):
        place = f"Row {index} ({f'line {line} of' if line else 'in'} {Path(file).name})"
        rows[place] = row
        problems += [f"{place} {problem}"] if problem else []
    refuse_rows(problems)
    return Table(_unless_empty(rows if split == name else _part(rows, name, split), source), files)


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


def _entries(file: str, kind: str, delimiter: str | None, encoding: str) -> Iterator[Entry]:
    try:
        with LocalFileSystem().open(file, "r", compression="infer", encoding=encoding, newline="") as text:
            if kind == "json":
                yield from json_entries(text)
            else:
                yield from csv_entries(text, delimiter, "\t" if _extension(file) == "tsv" else ",")
    except UnicodeError as error:
        raise ValueError(f"{file} is not {encoding.removesuffix('-sig')} text. Name its encoding. {error}") from error
    except (ValueError, LookupError, EOFError, OSError) as error:
        raise ValueError(f"Cannot read {file}: {error}.") from error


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
            if builder.name in ("json", "csv") and all(os.path.isfile(file) for own in splits.values() for file in own):
                return builder.name, splits, []
        return "", splits, list(datasets.load_dataset(source, subset, data_files=files or None, split=split))
    except Exception as error:  # the loaders of each format raise their own
        raise ValueError(f"Cannot load {', '.join(files) or source}: {error.__cause__ or error!r}") from error


def _part(rows: dict[str, Row], name: str, split: str) -> dict[str, Row]:
    import datasets

    parts, items = datasets.ReadInstruction.from_spec(split).to_absolute({name: len(rows)}), list(rows.items())
    return dict(item for part in parts for item in items[part.from_ : part.to])


def _unless_empty(rows: dict[str, Row], source: Source) -> dict[str, Row]:
    if not rows:
        raise ValueError(f"The data ({source}) has no rows.")
    return rows
