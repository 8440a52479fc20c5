"""`fastpref score`: add a model's log-probs or rewards to each pair of a data set."""

import argparse
from contextlib import nullcontext

from fastpref._tools.score import job, output
from fastpref._tools.score.journal import Journal
from fastpref._tools.score.ranks import Ranks, joined
from fastpref.hf._data.scored import LOGPROBS, REWARDS, row_digest, tokens_digest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, kind = parser.add_argument, output.regular_file(".jsonl", ".jsonl.gz", ".ndjson", ".json", ".json.gz")
    add("--out", metavar="FILE", type=kind, required=True, help=".jsonl, .jsonl.gz or .json; an unfinished run resumes")
    add("--overwrite", action="store_true", help="replace FILE, and an unfinished run with other settings")
    job.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    journal = Journal(args.out)
    with joined() as ranks, journal.locked() if ranks.rank == 0 else nullcontext():
        _score(args, ranks, journal)
    return 0


def _score(args: argparse.Namespace, ranks: Ranks, journal: Journal) -> None:
    work = job.Job(args, ranks, [args.out])
    scorer = work.open(args.model)
    columns = REWARDS if scorer.gives_rewards else LOGPROBS
    work.tokenize([scorer], lambda row: output.check_row(row, columns))
    scorer.model.to(ranks.device(args.device))
    record = scorer.record()._asdict()
    rows = [
        work.rows[name] | dict(zip(columns, [None, None, record | {"tokens_sha256": row_digest(*pair)}], strict=True))
        for name, pair in work.pairs.items()
    ]
    if args.out.exists() and not args.overwrite:
        output.check_finished(args.out, rows, columns)
        ranks.say(f"{args.out} already holds these scores.")
        return

    if ranks.rank == 0:
        tokens = tokens_digest(ids for pair in work.pairs.values() for ids in pair)
        journal.start(record | {"tokens_sha256": tokens}, overwrite=args.overwrite)
    ranks.wait()
    done = journal.read()
    ranks.wait()  # until all have read the same journal
    if done:
        ranks.say(f"Resuming: {len(done)} of {len(rows)} pairs are scored already.")
    for scores in work.batches(scorer, done):
        journal.add(scores)
    ranks.wait()
    if ranks.rank > 0:
        return

    if len(scores := journal.read()) < len(rows):
        raise ValueError(f"{journal.folder} lacks some scores. Every process must see that same folder.")
    if args.out.exists() and not args.overwrite:
        raise ValueError(f"{args.out} appeared during the run. Move it or add --overwrite: the scores are kept.")
    scored = (row | dict(zip(columns[:2], scores[index], strict=True)) for index, row in enumerate(rows))
    output.write_rows(args.out, scored, journal.folder, array=args.out.name.lower().endswith((".json", ".json.gz")))
    journal.clear()
    print(f"Wrote {len(rows)} of {len(work.rows)} rows to {args.out}, with {columns.chosen} and {columns.rejected}.")
