"""Run one head job: check each contender's answer, weigh it, and then time them all in turns."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from fastpref._engine.workspace import MIB
from fastpref._tools.bench import jobs, measure
from fastpref._tools.bench.peers import CONTENDERS, FULL_LOGITS, Unsupported
from fastpref._tools.bench.results import Row, failure
from fastpref._tools.bench.work import IGNORED, Batch, Work, make_batch

# Rounding logits to bfloat16 stays well inside these. Past them, a contender has done some other work.
_MOST_VALUE_ERROR, _MOST_GRADIENT_ERROR = 0.5, 0.5


def compare(
    work: Work, names: Sequence[str], device: torch.device, rounds: int, announce: Callable[[str], object]
) -> list[Row]:
    batch = make_batch(work, device)
    truth, rows, calls = jobs.truth(work, batch), [], {}
    for name in names:
        announce(name)
        row, job = enter(name, work, batch, truth)
        rows.append(row)
        if job is not None:
            calls[name] = partial(jobs.run, job, batch)
    del truth
    announce("timing")
    samples = measure.interleaved(calls | ({} if work.job == "reward" else {"G": matmul(batch)}), device, rounds)
    for row in rows:
        row.seconds = samples.get(row.contender, [])
        row.matmul_seconds = float(np.median(samples["G"])) if "G" in samples else None
    return rows


def matmul(batch: Batch) -> Callable[[], object]:
    """The yardstick G: `hidden @ weight.T` over the scored tokens, in blocks whose logits fit anywhere."""
    hidden, weight = batch.hidden.detach()[batch.labels != IGNORED], batch.weight.detach()
    blocks = hidden.split(8192 if hidden.is_cuda else max(2**27 // len(weight), 1))
    logits = hidden.new_empty((len(blocks[0]), len(weight)))
    return lambda: [torch.mm(block, weight.T, out=logits[: len(block)]) for block in blocks]


def enter(name: str, work: Work, batch: Batch, truth: jobs.Answer) -> tuple[Row, jobs.Job | None]:
    """A contender's row without its times, and its fastest settings that give the right answer."""
    row, device = Row(work.title, asdict(work), name, items=work.tokens), batch.hidden.device
    # The system would kill a process that overfills a CPU's memory, where a GPU raises an error.
    if (
        device.type == "cpu"
        and name in FULL_LOGITS
        and 16 * work.tokens * len(batch.weight) > measure.free_bytes(device)
    ):
        return replace(row, status="out of memory"), None
    try:
        ways = CONTENDERS[name](work, device)
    except Unsupported as reason:
        return replace(row, status="unsupported", note=str(reason)), None
    except Exception as error:
        return _failed(row, error), None
    tried = [(*_attempt(replace(row, note=settings), job, batch, truth), job) for settings, job in ways.items()]
    row, _, job = min(tried, key=lambda attempt: attempt[1])
    return row, job if row.status == "ok" else None


def _attempt(row: Row, job: jobs.Job, batch: Batch, truth: jobs.Answer) -> tuple[Row, float]:
    call, device = partial(jobs.run, job, batch), batch.hidden.device
    try:
        call()  # compiles
        answer, peak = measure.with_peak_bytes(call, device)
        row.memory_mib = max(peak - sum(tensor.nbytes for tensor in (answer.value, *answer.gradients)), 0) / MIB
        value_error = float((answer.value - truth.value).abs().max())
        pairs = zip(answer.gradients, truth.gradients, strict=True)
        errors = [float((found - true).norm() / true.norm()) for found, true in pairs]
        del answer, pairs
        if not (value_error < _MOST_VALUE_ERROR and all(error < _MOST_GRADIENT_ERROR for error in errors)):
            return replace(
                row, status="wrong", note=f"errors {[float(f'{e:.2g}') for e in (value_error, *errors)]}"
            ), np.inf
        row.value_error, row.gradient_error = value_error, max(errors, default=None)
        return row, min(measure.seconds(call, device) for _ in range(3))
    except Exception as error:
        return _failed(row, error), np.inf


def _failed(row: Row, error: Exception) -> Row:
    status, note = failure(error)
    return replace(row, status=status, note=note, memory_mib=None)
