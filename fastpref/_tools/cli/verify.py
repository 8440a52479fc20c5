"""`fastpref verify`: every backend and schedule on this machine, or a user's model, against a reference."""

import argparse
import json
import os
import shlex
import sys
import warnings
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from tqdm import tqdm

from fastpref._autograd.inputs import SCHEDULES
from fastpref._engine import backends
from fastpref._tools.cli.arguments import add_device, output_file
from fastpref._tools.environment import describe
from fastpref._tools.verify import cases
from fastpref._tools.verify.accuracy import Finding

_FORMAT_VERSION = 1
_BACKENDS = ("triton", "cpu", "torch")
_PROBLEMS = cases.PROBLEMS | cases.GPU_PROBLEMS


class Case(NamedTuple):
    backend: str
    schedule: str
    dtype: str
    problem: str


class Result(NamedTuple):
    group: str  # the row of the table that it counts towards
    flags: dict[str, str]  # that run it alone
    findings: list[Finding]
    note: str = ""

    @property
    def worst(self) -> Finding:
        return max(self.findings, key=lambda finding: finding.severity)

    @property
    def passed(self) -> bool:
        return self.worst.severity <= 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--backend", choices=_BACKENDS, help="default: each that can run here")
    parser.add_argument(
        "--schedule",
        choices=list(dict.fromkeys([*SCHEDULES, *cases.SCHEDULES])),
        help="a schedule, or one route through one (default: all)",
    )
    parser.add_argument("--dtype", choices=cases.DTYPES, help="default: all, or float32 with --model")
    parser.add_argument("--problem", choices=_PROBLEMS, help="a shape with its options (default: all)")
    parser.add_argument(
        "--full", action="store_true", help="run every combination; by default Triton's kernels get a sample of them"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the random inputs (default: 0)")
    parser.add_argument(
        "--model",
        metavar="NAME_OR_FOLDER",
        help="instead, compare a Transformers model's own logits with the fused head, and with packed pairs",
    )
    parser.add_argument("--json", type=output_file, metavar="FILE", help="write every finding, for a bug report")


def run(args: argparse.Namespace) -> int:
    if args.model and (args.schedule or args.problem or args.full):
        raise ValueError("--schedule, --problem and --full do not apply with --model")
    results = list(_check_model(args) if args.model else _check_cases(args))
    _print_table(results)
    if args.json:
        rows = [_as_json(result) for result in results]
        report = {"format_version": _FORMAT_VERSION, "environment": describe(args.device), "results": rows}
        Path(args.json).write_text(json.dumps(report, indent=1) + "\n", encoding="utf-8")
    failures = [result for result in results if not result.passed]
    for result in failures:
        flags = result.flags | {"device": str(args.device), "seed": str(args.seed)}
        command = shlex.join(["fastpref", "verify", *(f"--{name}={value}" for name, value in flags.items())])
        print(f"FAILED {result.worst.quantity}: {command}")
    print(f"{len(results) - len(failures)} of {len(results)} checks passed.")
    return int(bool(failures))


def _check_model(args: argparse.Namespace) -> Iterator[Result]:
    from fastpref._tools.verify import models

    dtype, backend = args.dtype or "float32", args.backend or "auto"
    flags = {"model": args.model, "dtype": dtype} | ({"backend": backend} if args.backend else {})
    model = models.load(args.model, cases.DTYPES[dtype], args.device)
    for name, check in models.CHECKS.items():
        yield Result(name, flags, *check(model, backend, args.seed))


def _check_cases(args: argparse.Namespace) -> Iterator[Result]:
    for case in tqdm(_choose_cases(args), unit="case", leave=False, disable=None):
        problem, dtype, note = _PROBLEMS[case.problem], cases.DTYPES[case.dtype], ""
        try:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # NumPy's, on masked lanes
                findings = cases.check(
                    problem, case.schedule, case.backend, dtype, args.device, args.seed, check_schedule=True
                )
        except Exception as error:  # a kernel that does not compile or launch is what this command is for
            if args.traceback:
                raise
            findings, note = [Finding.failure("raised")], f"{type(error).__name__}: {error}"
        yield Result(f"{case.backend:7}{case.schedule}", case._asdict(), findings, note)


def _choose_cases(args: argparse.Namespace) -> list[Case]:
    on_gpu = args.device.type == "cuda"
    problems = [args.problem] if args.problem else list(_PROBLEMS if on_gpu else cases.PROBLEMS)
    schedules = [
        name
        for name, route in cases.SCHEDULES.items()
        if args.schedule in (None, name) or (args.schedule not in cases.SCHEDULES and args.schedule == route.schedule)
    ]
    dtypes = [args.dtype] if args.dtype else list(cases.DTYPES)
    chosen = []
    for backend, (i, schedule), (j, problem) in product(_backends(args), enumerate(schedules), enumerate(problems)):
        # Each kernel variant takes seconds to compile or interpret. Rotating the dtype still meets every two values.
        sampled = backend == "triton" and not (args.full or args.problem)
        for dtype in [dtypes[(i + j) % len(dtypes)]] if sampled else dtypes:
            chosen.append(Case(backend, schedule, dtype, problem))
    return chosen


def _backends(args: argparse.Namespace) -> list[str]:
    on_cpu, usable = args.device.type == "cpu", []
    for name in [args.backend] if args.backend else [name for name in _BACKENDS if on_cpu or name != "cpu"]:
        if name == "triton" and on_cpu and "fastpref.kernels.settings" not in sys.modules:
            os.environ["TRITON_INTERPRET"] = "1"
        try:
            usable.append(backends.choose(name, args.device, torch.float32))
        except ValueError as obstacle:
            if args.backend:
                raise
            print(f"Not checked: {obstacle}")
    if on_cpu and "triton" in usable:
        print("No GPU in use: Triton's kernels run in its interpreter, which checks their logic but not a GPU's code.")
    return usable


def _print_table(results: list[Result]) -> None:
    print(f"{'check':20}{'cases':>5}  {'worst':18}{'error':>9}{'tolerance':>11}")
    for group in dict.fromkeys(result.group for result in results):
        own = [result for result in results if result.group == group]
        worst = max(own, key=lambda result: result.worst.severity)
        quantity, error, tolerance = worst.worst
        verdict = "ok" if worst.passed else "FAILED"
        print(f"{group:20}{len(own):5}  {quantity:18}{error:9.1e}{tolerance:11.1e}  {verdict}  {worst.note}".rstrip())


def _as_json(result: Result) -> dict[str, Any]:
    """Errors are text, because JSON has no NaN."""
    findings = [finding._asdict() | {"error": f"{finding.error:.3e}"} for finding in result.findings]
    return {"check": result.group, **result.flags, "passed": result.passed, "note": result.note, "findings": findings}
