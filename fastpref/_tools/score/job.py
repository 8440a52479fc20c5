"""What `score` and `evaluate` share: their flags, the checks of every row, and the loop over batches."""

import argparse
import math
import os
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from fastpref._tools.cli.arguments import add_device, count
from fastpref._tools.score.ranks import Ranks
from fastpref._tools.score.scorer import Pair, Scorer, Source
from fastpref.hf._data.rows import Row, read_table, refuse_rows
from fastpref.hf._scoring.batching import within_budget

_MOST_TOKENS = 2**20  # for a model that states no context
_PIECE = 2**16  # characters. A tokenizer takes some 270 bytes for each, so a huge text is first counted in pieces.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the name or folder of a language model, an adapter or a reward model")
    add("data", metavar="DATA", help="a .jsonl, .json, .csv, .tsv or .parquet file, a folder, or a name on the Hub")
    add("--split", default="train", help="default: %(default)s")
    add("--subset", help="the configuration of a data set that has several")
    add("--prompt-column", metavar="NAME", help="the column that holds the prompt, or '' for none (default: prompt)")
    add("--delimiter", help="of a CSV file (default: the one between the names in its header)")
    add("--encoding", default="utf-8-sig", help="of a JSON or CSV file (default: UTF-8)")
    add("--tokenizer", help="a name or folder (default: that of MODEL, or of the model under it)")
    add("--config", help="the model that a reward model was trained from, if its checkpoint does not say")
    add("--trust-remote-code", action="store_true", help="run the code in the model's repository")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="default: as stored")
    add(
        "--max-length", type=count, help="the most tokens in a prompt and one completion (default: the model's context)"
    )
    add("--skip-overlong", action="store_true", help="list longer pairs and leave them out, instead of stopping")
    add("--batch-tokens", type=count, default=8192, help="in a batch; a longer pair runs alone (default: %(default)s)")
    add_device(parser)


class Job:
    """A data set and the models that score it. None of their files may be among `outputs`."""

    def __init__(self, args: argparse.Namespace, ranks: Ranks, outputs: list[Path]) -> None:
        self._args, self._ranks, self._outputs = args, ranks, [path for path in outputs if path.exists()]
        if args.model.lower().endswith((".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".gz")):
            raise ValueError(f"{args.model} is not a model. Name the model first, and then the data.")
        if inside := [
            path for path in outputs if os.path.isdir(args.data) and Path(args.data).resolve() in path.resolve().parents
        ]:
            raise ValueError(
                f"{inside[0]} is inside {args.data}, which is an input of this run. Name a file elsewhere."
            )
        self.rows, files = read_table(args.data, None, args.split, args.subset, args.delimiter, args.encoding)
        self._spare(map(Path, files))
        self.pairs: dict[str, Pair] = {}
        if column := args.prompt_column:
            self.require(column)
            others = (name for name, row in self.rows.items() if row.get("prompt", row[column]) != row[column])
            refuse_rows([f"{name} has a column 'prompt' too, which a trainer would read." for name in others])
            self.rows = {name: row | {"prompt": row[column]} for name, row in self.rows.items()}

    def require(self, column: str) -> None:
        lacking = ((name, row) for name, row in self.rows.items() if column not in row)
        refuse_rows([f"{name} has no column {column!r}, only {list(row)!r:.200}." for name, row in lacking])

    def open(self, name: str, **changes: Any) -> Scorer:
        args = self._args
        if not os.path.exists(name) and (name.startswith((".", "/", "~")) or name.count("/") > 1):  # no name on the Hub
            raise ValueError(f"{name} does not exist.")
        dtype = args.dtype and getattr(torch, args.dtype)
        scorer = Scorer(Source(name, args.tokenizer, args.config, dtype, args.trust_remote_code)._replace(**changes))
        folders = filter(None, [*scorer.names, scorer.tokenizer_name, args.config])
        self._spare(file for folder in folders for file in Path(folder).glob("*.json"))
        return scorer

    def tokenize(self, scorers: list[Scorer], check: Callable[[Row], None] = lambda row: None) -> None:
        """Fill `pairs`, by the first scorer's tokenizer. Every row is checked before any is scored."""
        args, problems, overlong = self._args, [], []
        limit = min(args.max_length or math.inf, *(scorer.context or _MOST_TOKENS for scorer in scorers))
        for name, row in tqdm(self.rows.items(), "tokenizing", unit="pair", delay=1, disable=self._ranks.rank > 0):
            try:
                check(row)
                if _is_far_too_long(scorers[0].tokenizer, row, limit):
                    overlong.append(f"{name} has far more tokens than the limit of {limit}.")
                    continue
                prompt, chosen, rejected = scorers[0].tokenize(row, find_prompt=args.prompt_column != "")
            except ValueError as error:
                problems.append(f"{name} {error}")
                continue
            if (length := len(prompt) + max(len(chosen), len(rejected))) > limit:
                overlong.append(f"{name} has {length} tokens, more than the limit of {limit}.")
            else:
                self.pairs[name] = prompt, chosen, rejected
        if problems or not self.pairs or not args.skip_overlong:
            mend = "Nothing is truncated: shorten such pairs, or leave them out with --skip-overlong."
            refuse_rows(problems + overlong, mend if overlong and not args.skip_overlong else "")
        for problem in overlong if self._ranks.rank == 0 else ():
            print(f"Left out: {problem}", file=sys.stderr)

    def batches(
        self, function: Callable[[list[Pair]], Tensor], done: Container[int] = ()
    ) -> Iterator[dict[int, list[float]]]:
        """For each of this process's batches, what `function` gives its pairs, by their places in `pairs`."""
        names, pairs, (rank, size) = list(self.pairs), list(self.pairs.values()), self._ranks
        left = [index for index in range(len(names)) if index not in done]
        batches = list(within_budget(left, [sum(map(len, pair)) for pair in pairs], self._args.batch_tokens))
        with tqdm(None, "scoring", len(names), initial=len(names) - len(left), unit="pair", disable=rank > 0) as bar:
            for first in range(0, len(batches), size):
                turn = batches[first : first + size]
                for batch in turn[rank : rank + 1]:
                    values = function([pairs[index] for index in batch])
                    bad = [names[index] for index, own in zip(batch, values, strict=True) if not own.isfinite().all()]
                    refuse_rows([f"{name} has a score that is not finite." for name in bad], "Try --dtype float32.")
                    yield dict(zip(batch, values.tolist(), strict=True))
                bar.update(sum(map(len, turn)))

    def _spare(self, inputs: Iterable[Path]) -> None:
        for file in inputs:
            if same := [path for path in self._outputs if file.exists() and path.samefile(file)]:
                raise ValueError(f"{same[0]} is an input of this run, and is never replaced. Name another file.")


def _is_far_too_long(tokenizer: Any, row: Row, limit: float) -> bool:
    """By a count in pieces, which stops early. It is rough, so a row must have twice the limit to be judged by it."""
    for side in ("chosen", "rejected"):
        texts = list(_texts([row.get("prompt"), row.get(side)]))
        if sum(map(len, texts)) > max(_PIECE, limit):
            pieces, total = (text[i : i + _PIECE] for text in texts for i in range(0, len(text), _PIECE)), 0
            for piece in pieces:
                total += len(tokenizer(piece.encode(errors="replace").decode(), verbose=False)["input_ids"])
                if total > 2 * limit + _PIECE:
                    return True
    return False


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _texts(part)
