"""Run one head job: check each contender's answer, weigh it, and then time them all in turns.

A call on a CPU takes seconds, so none is repeated without need, and a slow peer is cut short in one of two ways. If a
trial on a slice of the vocabulary shows that its matmuls alone are far slower than G, it is not run in full. If its
checked call is far slower than fastpref's, that call is its only sample.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from fastpref._engine.workspace import MIB
from fastpref._tools.bench import jobs, measure, yardstick
from fastpref._tools.bench.peers import FULL_LOGITS, Contender
from fastpref._tools.bench.results import Row, failure
from fastpref._tools.bench.work import JOBS, Batch, Work, make_batch

# Rounding logits to bfloat16 stays well inside these. Past them, a contender has done some other work.
_MOST_VALUE_ERROR, _MOST_GRADIENT_ERROR = 0.5, 0.5
_SLOW_SECONDS = 2.0  # a shorter call is never cut short
_SLOW_MATMULS = 5  # times the job's least matmul time
_SLOW_CALL = 2.5  # times fastpref's call
_TRIAL_SHARE = 64
_TIMING_SECONDS, _FEWEST_ROUNDS, _MOST_ROUNDS = 12, 2, 9


class Entry(NamedTuple):
    """A contender's row without its samples. If its answer was right, also its job and the time of one call."""

    row: Row
    job: jobs.Job | None = None
    seconds: float = math.inf


def compare(
    work: Work,
    contenders: Mapping[str, Contender],
    device: torch.device,
    rounds: int | None,
    announce: Callable[[str], object],
) -> list[Row]:
    """A row for each contender. fastpref comes first. Given `rounds`, a peer that has run once gets them all."""
    batch = make_batch(work, device)
    calls = {} if work.job == "reward" else {"G": yardstick.matmul(batch)}
    seconds = {name: measure.seconds(call, device) for name, call in calls.items()}
    matmul_limit = max(_SLOW_MATMULS * JOBS[work.job].matmuls * seconds.get("G", math.inf), _SLOW_SECONDS)
    truth, entries = jobs.truth(work, batch), []
    for name, contender in contenders.items():
        announce(name)
        entries.append(enter(name, contender, work, batch, truth, matmul_limit))
    del truth

    announce("timing")
    call_limit = math.inf if rounds else max(_SLOW_CALL * entries[0].seconds, _SLOW_SECONDS)
    for row, job, once in entries:
        if job is not None and once > call_limit:
            row.seconds, row.note = [once], _joined(row.note, "cut short after one call")
        elif job is not None:
            calls[row.contender], seconds[row.contender] = partial(jobs.run, job, batch), once
    affordable = int(_TIMING_SECONDS / max(sum(seconds.values()), 1e-3))
    samples = measure.interleaved(calls, device, rounds or min(max(affordable, _FEWEST_ROUNDS), _MOST_ROUNDS), seconds)
    for row, *_ in entries:
        row.seconds = samples.get(row.contender, row.seconds)
        row.matmul_seconds = float(np.median(samples["G"])) if "G" in samples else None
    return [entry.row for entry in entries]


def enter(
    name: str, contender: Contender, work: Work, batch: Batch, truth: jobs.Answer, matmul_limit: float = math.inf
) -> Entry:
    """The contender's fastest way that gives the right answer. Its note also names each way that did not."""
    row, device = Row(work.title, work.case, name, items=work.tokens), batch.hidden.device
    on_cpu = device.type == "cpu"
    # The system would kill a process that overfills a CPU's memory, where a GPU raises an error.
    if on_cpu and name in FULL_LOGITS and 16 * work.tokens * len(batch.weight) > measure.free_bytes(device):
        return Entry(replace(row, status="out of memory"))
    try:
        ways = contender(work, device)
    except jobs.Unsupported as reason:
        return Entry(replace(row, status="unsupported", note=str(reason)))
    except Exception as error:
        return _failed(row, error)

    tried: dict[str, Entry] = {}
    for way, job in ways.items():
        try:
            needs_trial = on_cpu and matmul_limit < math.inf and not name.startswith("fastpref")
            if needs_trial and (estimate := _matmul_estimate(job, work, batch)) > matmul_limit:
                note = f"its matmuls alone would take about {estimate:,.0f} s"
                tried[way] = Entry(replace(row, status="cut short", note=note))
            else:
                tried[way] = _attempt(replace(row), job, batch, truth, warm_up=not on_cpu or name == "compile")
        except Exception as error:
            tried[way] = _failed(row, error)
    best = min(tried, key=lambda way: tried[way].seconds)
    lost = [f"{way} {entry.row.verdict}" for way, entry in tried.items() if way != best and entry.job is None]
    tried[best].row.note = _joined(best, tried[best].row.note, *lost)
    return tried[best]


def _matmul_estimate(job: jobs.Job, work: Work, batch: Batch) -> float:
    """Seconds that the job would spend in PyTorch's matmuls, from an uncompiled run on the first rows of the head."""
    columns = max(-(-work.vocab_size // _TRIAL_SHARE), work.ids)
    with torch.compiler.set_stance("force_eager"):
        call = partial(jobs.run, job, batch.narrowed(columns))
        if (seconds := measure.matmul_seconds(call)) < 0.3:  # a first call's set-up could be most of so short a time
            seconds = min(seconds, measure.matmul_seconds(call))
    return seconds * work.vocab_size / columns


def _attempt(row: Row, job: jobs.Job, batch: Batch, truth: jobs.Answer, *, warm_up: bool) -> Entry:
    call, device = partial(jobs.run, job, batch), batch.hidden.device
    if warm_up:
        call()
    (answer, seconds), peak = measure.with_peak_bytes(partial(measure.timed, call, device), device)
    memory_mib = max(peak - sum(tensor.nbytes for tensor in (answer.value, *answer.gradients)), 0) / MIB
    value_error = float((answer.value - truth.value).abs().max())
    pairs = zip(answer.gradients, truth.gradients, strict=True)
    errors = [float((found - true).norm() / true.norm()) for found, true in pairs]
    del answer, pairs
    if not (value_error < _MOST_VALUE_ERROR and all(error < _MOST_GRADIENT_ERROR for error in errors)):
        return Entry(replace(row, status="wrong", note=f"errors {[float(f'{e:.2g}') for e in (value_error, *errors)]}"))
    row.memory_mib, row.value_error, row.gradient_error = memory_mib, value_error, max(errors, default=None)
    if seconds < 0.2:  # too short to rank a contender's ways by one call
        seconds = min(measure.seconds(call, device) for _ in range(3))
    return Entry(row, job, seconds)


def _failed(row: Row, error: Exception) -> Entry:
    status, note = failure(error)
    return Entry(replace(row, status=status, note=note))


def _joined(*notes: str) -> str:
    return "; ".join(filter(None, notes))
