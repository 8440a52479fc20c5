"""The head jobs of `fastpref bench` under pytest-benchmark: `pytest bench`. Answers are checked before timing."""

import functools

import pytest
import torch

from fastpref._tools.bench import heads, jobs, measure, yardstick
from fastpref._tools.bench.peers import PEERS, ours
from fastpref._tools.bench.work import HEADS, JOBS, Work, make_batch
from fastpref._tools.environment import describe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SIZE = (*HEADS["1B"], 8192, "bfloat16") if DEVICE.type == "cuda" else (*HEADS["135M"], 1024, "float32")
CONTENDERS = {"fastpref": functools.partial(ours, "auto"), **PEERS}
WORKS = {job: Work(job, *SIZE, ids=kind.ids) for job, kind in JOBS.items()} | {
    "dpo-256MiB": Work("dpo", *SIZE, workspace_mib=256)
}


@functools.lru_cache(maxsize=1)
def prepared(work):
    batch = make_batch(work, DEVICE)
    return batch, jobs.truth(work, batch)


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("name", WORKS)
def test_head_job(benchmark, name, contender):
    work = WORKS[name]
    batch, truth = prepared(work)
    row, job, _ = heads.enter(contender, CONTENDERS[contender], work, batch, truth)
    if contender != "fastpref" and job is None:
        pytest.skip(row.verdict)
    assert row.status == "ok", row.note

    benchmark.group = work.title
    benchmark.pedantic(measure.seconds, (functools.partial(jobs.run, job, batch), DEVICE), rounds=10, warmup_rounds=1)
    benchmark.extra_info.update(describe(DEVICE), **row.case, settings=row.note, extra_mib=row.memory_mib)
    benchmark.extra_info.update(value_error=row.value_error, gradient_error=row.gradient_error)
    if work.job != "reward" and benchmark.stats:
        benchmark.extra_info["G"] = benchmark.stats["median"] / measure.seconds(yardstick.matmul(batch), DEVICE, 10)
