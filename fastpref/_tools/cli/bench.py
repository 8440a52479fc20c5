"""`fastpref bench`: time, memory and error beside other libraries, on the user's own hardware."""

import argparse
import importlib
import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

from tqdm import tqdm

from fastpref._common.checks import check_number
from fastpref._engine import backends
from fastpref._tools.bench import heads, measure
from fastpref._tools.bench.peers import PEERS, Contender, ours
from fastpref._tools.bench.results import Report, Row, table
from fastpref._tools.bench.step_work import SAVINGS
from fastpref._tools.bench.work import HEADS, JOBS, Work
from fastpref._tools.cli import bench_step
from fastpref._tools.cli.arguments import add_device, count, output_file
from fastpref._tools.environment import describe
from fastpref._tools.verify.cases import DTYPES

Case = Callable[[Callable[[str], object]], list[Row]]
_WORK_FLAGS = ("scored", "statistics", "softcap", "workspace_mib")
_HEAD_FLAGS = ("head", "hidden", "vocab", "tokens", "ids", "workspace_share", *_WORK_FLAGS, "backend", "peers")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs = "; ".join(f"{name}: {kind.summary}" for name, kind in JOBS.items())
    parser.add_argument(
        "jobs",
        nargs="*",
        metavar="JOB",
        help=f"{jobs}; step: a whole training step, stock and patched (default: the first three)",
    )
    add_device(parser)
    parser.add_argument(
        "--dtype",
        action="append",
        choices=DTYPES,
        help="may be repeated (default: bfloat16 on a GPU; on a CPU, bfloat16 and float32, or float32 for step)",
    )
    parser.add_argument(
        "--rounds",
        type=count,
        help="timed samples of each contender, slow ones too (default: 2 to 9, as fit in 12 s; 3 for step)",
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write the results, after each case")
    parser.add_argument("--plot", type=output_file, metavar="FILE", help="draw them, as .png, .svg or .pdf")
    parser.add_argument("--show", type=Path, metavar="FILE", help="print and plot saved results instead of measuring")

    head = parser.add_argument_group("head jobs", "Several values make a sweep.")
    head.add_argument("--head", nargs="+", choices=HEADS, help="H and V (default: 1B on a GPU, 135M on a CPU)")
    head.add_argument("--hidden", type=count, metavar="H", help="in place of the head's")
    head.add_argument("--vocab", nargs="+", type=count, metavar="V", help="in place of the head's")
    head.add_argument("--tokens", nargs="+", type=count, help="scored (default: 8192 on a GPU, 1024 on a CPU)")
    head.add_argument("--scored", type=float, metavar="SHARE", help="pad, so that this share of positions is scored")
    head.add_argument("--statistics", action="store_true", default=None, help="also compute the entropy, for logging")
    head.add_argument("--softcap", type=float, help="cap the logits, as Gemma 2 does with 30")
    head.add_argument("--ids", nargs="+", type=count, metavar="K", help="a token, for gather, replay and top")
    workspace = head.add_mutually_exclusive_group()
    workspace.add_argument("--workspace-mib", type=float, metavar="MIB", help="fastpref's (default: 640)")
    workspace.add_argument("--workspace-share", type=float, metavar="SHARE", help="the same, as a share of the logits")
    head.add_argument("--backend", nargs="+", choices=backends.NAMES, help="fastpref's, side by side (default: auto)")
    head.add_argument("--peers", nargs="*", choices=PEERS, help="default: all")

    bench_step.add_arguments(parser.add_argument_group("the step job"))


def run(args: argparse.Namespace) -> int:
    if args.plot:
        if args.plot.suffix not in (".png", ".svg", ".pdf"):
            raise ValueError(f"--plot must end in .png, .svg or .pdf, got {args.plot}")
        plots = importlib.import_module("fastpref._tools.bench.plots")  # before the work, in case Matplotlib is missing
    report = _show(args) if args.show else _measure(args)
    if args.plot:
        plots.draw(report, args.plot)
    return int(any(row.contender.startswith("fastpref") and row.status != "ok" for row in report.rows))


def _show(args: argparse.Namespace) -> Report:
    if args.jobs or args.json:
        raise ValueError("--show measures nothing, so it takes no JOB and no --json")
    report = Report.load(args.show)
    print(report)
    return report


def _measure(args: argparse.Namespace) -> Report:
    jobs = args.jobs or list(JOBS)[:3]
    if unknown := [job for job in jobs if job not in (*JOBS, "step")]:
        raise ValueError(f"unknown job {unknown[0]!r}: choose from {', '.join(JOBS)}, step")
    if args.device.type == "cuda" and os.environ.get("TRITON_INTERPRET", "0") != "0":
        raise ValueError("TRITON_INTERPRET is set, which would time the interpreter: unset it")
    for flags, used in ((_HEAD_FLAGS, set(jobs) != {"step"}), (bench_step.FLAGS, "step" in jobs)):
        if given := [flag for flag in flags if getattr(args, flag) is not None and not used]:
            raise ValueError(f"--{given[0].replace('_', '-')} does not apply to {', '.join(jobs)}")
    cases = _head_cases(args, [job for job in jobs if job != "step"]) + (_step_cases(args) if "step" in jobs else [])

    report = Report(shlex.join(["fastpref", *sys.argv[1:]]), describe(args.device))
    print(report.heading)
    with tqdm(cases, unit="case", leave=False, disable=None) as progress:
        for case in progress:
            report.rows += (rows := case(progress.set_postfix_str))
            progress.write(table(rows))
            if args.json:
                report.save(args.json)
    return report


def _contenders(args: argparse.Namespace) -> dict[str, Contender]:
    """fastpref on each backend that was asked for, and then the peers."""
    first, *others = dict.fromkeys(args.backend or ["auto"])
    if "triton" in (first, *others) and args.device.type != "cuda":
        raise ValueError("--backend triton needs a GPU: on a CPU it would time Triton's interpreter")
    own: dict[str, Contender] = {"fastpref": partial(ours, first)}
    own |= {f"fastpref {name}": partial(ours, name) for name in others}
    return own | {name: PEERS[name] for name in (PEERS if args.peers is None else args.peers)}


def _head_cases(args: argparse.Namespace, jobs: list[str]) -> list[Case]:
    on_gpu = args.device.type == "cuda"
    options = {name: getattr(args, name) for name in _WORK_FLAGS if getattr(args, name) is not None}
    check_number("--scored", options.get("scored", 1), least=0.001, most=1)
    check_number("--softcap", options.get("softcap", 1), above=0)
    check_number("--workspace-mib", options.get("workspace_mib", 1), above=0)
    check_number("--workspace-share", 1 if args.workspace_share is None else args.workspace_share, above=0)
    if args.ids and not any(JOBS[job].ids for job in jobs):
        raise ValueError(f"--ids does not apply to {', '.join(jobs)}")
    if args.statistics and (others := [job for job in jobs if job in ("gather", "top") or JOBS[job].divergence]):
        raise ValueError(f"--statistics does not apply to {others[0]}")
    contenders, dtypes = _contenders(args), args.dtype or (["bfloat16"] if on_gpu else ["bfloat16", "float32"])
    cases: list[Case] = []
    for head, dtype, job in product(args.head or ["1B" if on_gpu else "135M"], dtypes, jobs):
        sizes = args.vocab or HEADS[head][1:], args.tokens or [8192 if on_gpu else 1024]
        for vocab_size, tokens, ids in product(*sizes, args.ids if args.ids and JOBS[job].ids else [JOBS[job].ids]):
            if args.workspace_share:
                options["workspace_mib"] = args.workspace_share * tokens * vocab_size * DTYPES[dtype].itemsize / 2**20
            work = Work(job, args.hidden or HEADS[head][0], vocab_size, tokens, dtype, ids=ids, **options)
            if tokens < work.rows or vocab_size < max(ids, 2):
                raise ValueError(
                    f"{job} needs at least {work.rows} tokens and {max(ids, 2)} classes, got {tokens} and {vocab_size}"
                )
            _check_room(work.title, work.least_bytes, args)
            cases.append(partial(heads.compare, work, contenders, args.device, args.rounds))
    return cases


def _step_cases(args: argparse.Namespace) -> list[Case]:
    from fastpref._tools.bench import step

    cases: list[Case] = []
    dtypes = args.dtype or ["bfloat16" if args.device.type == "cuda" else "float32"]
    for work in bench_step.works(args, dtypes):
        _check_room(work.title, work.least_bytes, args)
        cases.append(partial(step.compare, work, args.savings or SAVINGS, args.device, args.rounds or 3))
    return cases


def _check_room(title: str, needed: int, args: argparse.Namespace) -> None:
    if needed > (free := measure.free_bytes(args.device)):
        raise ValueError(
            f"{title} needs at least {needed / 2**30:,.1f} GiB, and {args.device} has {free / 2**30:.1f} free"
        )
