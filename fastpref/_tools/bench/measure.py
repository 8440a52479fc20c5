"""Time and memory of a call, on a GPU or a CPU."""

import os
import time
from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import TypeVar

import psutil
import torch

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
_SAMPLE_SECONDS = 0.04  # long enough for a GPU's clock to settle under the load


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


def interleaved(calls: Mapping[Key, Callable[[], object]], device: torch.device, rounds: int) -> dict[Key, list[float]]:
    """A sample a round for each call. They take turns, in changing order, because a GPU slows as it heats."""
    repeats = {key: max(round(_SAMPLE_SECONDS / seconds(call, device, 2)), 1) for key, call in calls.items()}
    samples: dict[Key, list[float]] = {key: [] for key in calls}
    generator, keys = torch.Generator().manual_seed(0), list(calls)
    for _ in range(rounds):
        for turn in torch.randperm(len(keys), generator=generator).tolist():
            samples[keys[turn]].append(seconds(calls[keys[turn]], device, repeats[keys[turn]]))
    return samples


def with_peak_bytes(call: Callable[[], Value], device: torch.device) -> tuple[Value, int]:
    """The call's result, and the most tensor memory that it held beyond what was allocated before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        return call(), torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler prints each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        value = call()
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return value, max(accumulate((e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())), initial=0))


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
