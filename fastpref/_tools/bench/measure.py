"""Time and memory of a call, on a GPU or a CPU."""

import os
import time
from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import Any, TypeVar

import torch

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
_SAMPLE_SECONDS = 0.04  # long enough for a GPU's clock to settle under the load
_MATMULS = ("aten::mm", "aten::addmm", "aten::addmm_", "aten::bmm")


def wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(call: Callable[[], object], device: torch.device, repeats: int = 1) -> float:
    """Wall-clock time of one call, so that launches and waits for the device count."""
    wait(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait(device)
    return (time.perf_counter() - start) / repeats


def timed(call: Callable[[], Value], device: torch.device) -> tuple[Value, float]:
    """The result of one call, and its time."""
    results: list[Value] = []
    elapsed = seconds(lambda: results.append(call()), device)
    return results.pop(), elapsed


def interleaved(
    calls: Mapping[Key, Callable[[], object]], device: torch.device, rounds: int, known: Mapping[Key, float] = {}
) -> dict[Key, list[float]]:
    """A sample a round for each call. They take turns, in changing order, because a GPU slows as it heats.

    A short call is repeated within its sample. One whose time is `known` to be long is not run to find that out.
    """
    repeats = {
        key: 1 if known.get(key, 0) > 5 * _SAMPLE_SECONDS else max(round(_SAMPLE_SECONDS / seconds(call, device, 2)), 1)
        for key, call in calls.items()
    }
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    generator, keys = torch.Generator().manual_seed(0), list(calls)
    for _ in range(rounds):
        for turn in torch.randperm(len(keys), generator=generator).tolist():
            samples[keys[turn]].append(seconds(calls[keys[turn]], device, repeats[keys[turn]]))
    return samples


def with_peak_bytes(call: Callable[[], Value], device: torch.device) -> tuple[Value, int]:
    """The call's result, and the most tensor memory that it held beyond what was allocated before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        # The bytes that were asked for: the allocator may hand out a block that is up to 1 MiB larger.
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        return call(), torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before
    with _profiler(memory=True) as profile:
        value = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return value, max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))


def matmul_seconds(call: Callable[[], object]) -> float:
    """The time that a call on a CPU spends in PyTorch's matmuls."""
    with _profiler(memory=False) as profile:
        call()
    return sum(event.duration_ns() for event in profile.kineto_results.events() if event.name() in _MATMULS) / 1e9


def _profiler(*, memory: bool) -> Any:
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    return torch.autograd.profiler.profile(profile_memory=memory)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil  # here, so that bench/gpu.sh runs from a checkout without it

    return psutil.virtual_memory().available
