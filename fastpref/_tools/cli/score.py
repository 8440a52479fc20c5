"""`fastpref score`: add a model's log-probs or rewards to each pair of a data set."""

import argparse
import hashlib
import math
import sys
from typing import Any

import torch
from tqdm import tqdm

from fastpref._tools.cli.arguments import add_device, count, output_file
from fastpref._tools.score import output
from fastpref._tools.score.journal import Journal
from fastpref._tools.score.ranks import Ranks, joined
from fastpref._tools.score.scorer import Pair, Scorer
from fastpref.hf._data.problems import refuse_rows
from fastpref.hf._data.rows import Row, named_rows
from fastpref.hf._packing.collate import within_budget


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="the name or folder of a language model, or of a reward model")
    add("data", metavar="DATA", help="a .jsonl, .json, .csv, .tsv or .parquet file, a folder, or a name on the Hub")
    add("--out", metavar="FILE", type=output_file, required=True, help="JSON Lines; an unfinished run resumes")
    add("--overwrite", action="store_true", help="replace FILE, and an unfinished run with other settings")
    add("--split", default="train", help="default: %(default)s")
    add("--subset", help="the configuration of a data set that has several")
    add("--delimiter", help="of a CSV file (default: a comma, or a tab in a .tsv file)")
    add("--encoding", default="utf-8-sig", help="of a JSON or CSV file (default: UTF-8)")
    add("--tokenizer", help="a name or folder (default: MODEL)")
    add("--config", help="the model that a reward model was trained from, if its checkpoint does not say")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="use the trainer's (default: as stored)")
    add(
        "--max-length", type=count, help="the most tokens in a prompt and one completion (default: the model's context)"
    )
    add("--skip-overlong", action="store_true", help="list longer pairs and leave them out, instead of stopping")
    add("--batch-tokens", type=count, default=8192, help="in a batch; a longer pair runs alone (default: %(default)s)")
    add_device(parser)


def run(args: argparse.Namespace) -> int:
    with joined() as ranks:
        rows = named_rows(args.data, None, args.split, args.subset, args.delimiter, args.encoding)
        scorer = Scorer(args.model, args.tokenizer, args.config, args.dtype and getattr(torch, args.dtype))
        columns = output.REWARDS if scorer.gives_rewards else output.LOGPROBS
        pairs = _tokenized(args, scorer, rows, columns, ranks)
        record, kept = _record(args, scorer, pairs), [rows[name] for name in pairs]
        if args.out.exists() and not args.overwrite:
            output.check_finished(args.out, kept, columns, record)
            _say(ranks, f"{args.out} already holds these scores.")
            return 0

        journal = Journal(args.out, record)
        if ranks.rank == 0:
            journal.start(overwrite=args.overwrite)
        ranks.wait()
        scorer.model.to(ranks.device(args.device))
        _score_the_rest(scorer, pairs, journal, args.batch_tokens, ranks)
        if ranks.rank == 0:
            if len(scores := journal.read()) < len(kept):
                raise ValueError(f"{journal.folder} lacks some scores. Every process must see that same folder.")
            lines = (row | dict(zip(columns, [*scores[i], record], strict=True)) for i, row in enumerate(kept))
            output.write_lines(args.out, lines, journal.folder)
            journal.remove()
        _say(
            ranks, f"Wrote {len(kept)} of {len(rows)} rows to {args.out}, with {columns.chosen} and {columns.rejected}."
        )
    return 0


def _tokenized(
    args: argparse.Namespace, scorer: Scorer, rows: dict[str, Row], columns: output.Columns, ranks: Ranks
) -> dict[str, Pair]:
    """Every row is checked before any is scored."""
    limit = min(args.max_length or math.inf, scorer.context or math.inf)
    pairs, problems, overlong = {}, [], []
    for name, row in tqdm(rows.items(), "tokenizing", unit="pair", delay=1, disable=ranks.rank > 0):
        try:
            output.check_row(row, columns)
            prompt, chosen, rejected = scorer.tokenize(row)
        except ValueError as error:
            problems.append(f"{name} {error}")
            continue
        if (length := len(prompt) + max(len(chosen), len(rejected))) > limit:
            overlong.append(f"{name} has {length} tokens, more than the limit of {limit}.")
        else:
            pairs[name] = prompt, chosen, rejected
    if problems or not pairs or not args.skip_overlong:
        mend = "Nothing is truncated: shorten such pairs, or leave them out with --skip-overlong."
        refuse_rows(problems + overlong, mend if overlong and not args.skip_overlong else "")
    for problem in overlong if ranks.rank == 0 else ():
        print(f"Left out: {problem}", file=sys.stderr)
    return pairs


def _record(args: argparse.Namespace, scorer: Scorer, pairs: dict[str, Pair]) -> dict[str, Any]:
    """What the scores depend on."""
    tokens = hashlib.sha256()
    for ids in (ids for pair in pairs.values() for ids in pair):
        tokens.update(len(ids).to_bytes(8) + ids.tobytes())
    return {
        "format_version": output.FORMAT_VERSION,
        "model": args.model,
        "tokenizer": args.tokenizer or args.model,
        "dtype": str(scorer.dtype).removeprefix("torch."),
        "weights_sha256": scorer.weights_digest(),
        "tokens_sha256": tokens.hexdigest()[:16],
    }


def _score_the_rest(scorer: Scorer, pairs: dict[str, Pair], journal: Journal, budget: int, ranks: Ranks) -> None:
    names, done = list(pairs), journal.read()
    ranks.wait()  # until all have read the same journal
    if done:
        _say(ranks, f"Resuming: {len(done)} of {len(names)} pairs are scored already.")
    sizes = [sum(map(len, pair)) for pair in pairs.values()]
    batches = list(within_budget((i for i in range(len(names)) if i not in done), sizes, budget))
    with tqdm(desc="scoring", total=len(names), initial=len(done), unit="pair", disable=ranks.rank > 0) as progress:
        for first in range(0, len(batches), ranks.size):
            turn = batches[first : first + ranks.size]
            for batch in turn[ranks.rank : ranks.rank + 1]:
                values = scorer([pairs[names[index]] for index in batch])
                bad = [names[index] for index, own in zip(batch, values, strict=True) if not own.isfinite().all()]
                refuse_rows([f"{name} has a score that is not finite." for name in bad], "Try --dtype float32.")
                journal.add(dict(zip(batch, values.tolist(), strict=True)))
            progress.update(sum(map(len, turn)))
    ranks.wait()


def _say(ranks: Ranks, text: str) -> None:
    if ranks.rank == 0:
        print(text)
