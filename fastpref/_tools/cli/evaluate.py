"""`fastpref evaluate`: how often, and by how much, a model prefers the chosen completion of each pair."""

import argparse
import importlib
import json
import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from fastpref._tools.score import job, output, report
from fastpref._tools.score.ranks import Ranks, joined
from fastpref._tools.score.scorer import Scorer
from fastpref.hf._data.scored import LOGPROBS, checked_logprobs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--reference", metavar="REF", help="the policy's reference model (default: the scores stored in DATA)")
    add("--beta", type=_positive, default=0.1, help="DPO's, which scales a policy's margins (default: %(default)s)")
    add("--by", metavar="COLUMN", help="also report the pairs of each value in this column")
    add("--json", metavar="FILE", type=output.regular_file(".json"), help="write the results, and each pair's margin")
    add("--plot", metavar="FILE", type=output.regular_file(".png", ".svg", ".pdf"), help="draw them")
    job.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.plot:
        importlib.import_module("matplotlib")  # before the work, in case it is missing
    with joined() as ranks:
        work = job.Job(args, ranks, [path for path in (args.json, args.plot) if path])
        if args.by:
            work.require(args.by)
        measure, gaps, kl = _gaps(args, work, ranks)
    if ranks.rank > 0:
        return 0
    groups = [work.rows[name][args.by] for name in work.pairs] if args.by else []
    found = report.Report(measure, list(work.pairs), gaps, kl, args.by, groups, len(work.rows) - len(work.pairs))
    print(found.table())
    if args.json:
        inputs = {name: getattr(args, name) for name in ("model", "reference", "data", "split")}
        args.json.write_text(json.dumps(found.as_json(inputs), indent=1) + "\n", encoding="ascii")
    if args.plot:
        found.draw(args.plot)
    return 0


def _gaps(args: argparse.Namespace, work: job.Job, ranks: Ranks) -> tuple[str, Tensor, Tensor | None]:
    """What a reward is, each pair's margin, and with a reference `[pairs, 2]`: the summed KL and its tokens."""
    model, reference, stored = work.open(args.model), None, None
    if args.reference:
        reference = _reference(args, work, model)
    elif not model.gives_rewards and not any(LOGPROBS.chosen in row for row in work.rows.values()):
        raise ValueError(
            f"{args.model} is a language model, and its reward is measured against a reference. Name one with "
            "--reference, or give rows from `fastpref score`."
        )
    scorers = [model, reference] if reference else [model]
    work.tokenize(scorers)
    if not (model.gives_rewards or reference):
        stored, record = checked_logprobs({name: work.rows[name] for name in work.pairs}, list(work.pairs.values()))
        if record.identity and record.has_model_of(model.record()):
            ranks.say(f"{args.model} is the model that scored these rows, so its margins are only rounding.")
    for scorer in scorers:
        scorer.model.to(ranks.device(args.device))
    batches = work.batches(partial(model.against, reference) if reference else model)
    found = ranks.merged({index: values for batch in batches for index, values in batch.items()})
    values = torch.tensor([found[index] for index in range(len(work.pairs))], dtype=torch.float64)

    if model.gives_rewards:
        measure, rewards = f"the rewards of {args.model}", values
    else:
        against = args.reference if stored is None else f"the stored scores of {record.model or 'the data'}"
        measure = f"DPO's implicit reward of {args.model} against {against}, with beta {args.beta}"
        rewards = args.beta * (values[:, :2] - (values[:, 2:4] if stored is None else stored))
    same = torch.tensor([chosen.tobytes() == rejected.tobytes() for _, chosen, rejected in work.pairs.values()])
    gaps = (rewards[:, 0] - rewards[:, 1]).masked_fill(same, 0)  # rounding must not break a tie of one text with itself
    return measure, gaps, values[:, 4:] if reference else None


def _reference(args: argparse.Namespace, work: job.Job, model: Scorer) -> Scorer:
    if model.gives_rewards:
        raise ValueError(f"{args.model} is a reward model, which needs no --reference.")
    reference = work.open(args.reference, fallback_tokenizer=model.tokenizer_name, dtype=model.dtype)
    if reference.gives_rewards:
        raise ValueError(f"--reference must be a language model, and {args.reference} is a reward model.")
    ours, theirs = (scorer.tokenizer.get_vocab().items() for scorer in (model, reference))
    if reference.vocab_size != model.vocab_size or not (ours <= theirs or theirs <= ours):
        raise ValueError(
            f"{args.model} and {args.reference} have different vocabularies, of {model.vocab_size} and "
            f"{reference.vocab_size} tokens, so their log-probs cannot be compared."
        )
    return reference


def _positive(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
