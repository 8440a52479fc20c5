"""Tile settings for every chip. They depend on nothing that changes between calls, so nothing is tuned or recompiled.

Hopper's summing and storing tiles were the fastest for a prototype of the scan. The others are the largest that compile
within their chip's shared memory and spill few registers. `python bench/tune.py` times candidates and prints an entry.
"""

import functools
from typing import NamedTuple

import torch
import triton

INTERPRETED: bool = triton.knobs.runtime.interpret


class Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    group: int = 16  # row tiles that sweep the vocabulary together, so that their hidden states stay in L2
    parts: int = 1  # 2 finishes a tile in two halves, which needs fewer registers

    @property
    def part_n(self) -> int:
        return self.block_n // self.parts


class Tiles(NamedTuple):
    summing: Tile  # only the log-sum-exp
    storing: Tile  # staging the output leaves less shared memory for the pipeline; also used with statistics
    softcap: Tile  # keeps each raw logit beside its exponential, and so needs the most registers
    both: Tile  # for two heads, whose products are in registers together; at least 64 columns, as `small` is
    small: Tile  # for float32, and for operands that are not aligned


TABLE = {
    "hopper": Tiles(
        summing=Tile(128, 256, 64, warps=8, stages=4),
        storing=Tile(128, 256, 64, warps=8, stages=3),
        softcap=Tile(128, 256, 64, warps=8, stages=3, parts=2),
        both=Tile(128, 128, 64, warps=8, stages=4),
        small=Tile(128, 64, 32, warps=8, stages=3),
    ),
    "blackwell": Tiles(  # Triton 3.9 fails to compile parts=2 with a bias for this chip
        summing=Tile(128, 256, 64, warps=8, stages=3),
        storing=Tile(128, 128, 64, warps=8, stages=4),
        softcap=Tile(128, 128, 64, warps=8, stages=4),
        both=Tile(128, 64, 64, warps=8, stages=4),
        small=Tile(128, 64, 32, warps=8, stages=3),
    ),
    "ampere": Tiles(
        summing=Tile(128, 256, 64, warps=8, stages=3),
        storing=Tile(128, 128, 64, warps=8, stages=3),
        softcap=Tile(128, 128, 64, warps=8, stages=3),
        both=Tile(128, 128, 64, warps=8, stages=3),
        small=Tile(128, 64, 32, warps=8, stages=3),
    ),
    "99 KiB": Tiles(
        summing=Tile(128, 128, 64, warps=8, stages=3),
        storing=Tile(128, 128, 32, warps=8, stages=4),
        softcap=Tile(128, 128, 32, warps=8, stages=4),
        both=Tile(128, 128, 32, warps=8, stages=4),
        small=Tile(64, 64, 32, warps=4, stages=3),
    ),
    "amd": Tiles(
        summing=Tile(128, 128, 64, warps=8, stages=2),
        storing=Tile(128, 128, 32, warps=8, stages=2),
        softcap=Tile(128, 128, 32, warps=8, stages=2),
        both=Tile(128, 128, 32, warps=8, stages=2),
        small=Tile(64, 64, 32, warps=4, stages=2),
    ),
    "interpreter": Tiles(
        summing=Tile(32, 256, 32, warps=1, stages=1, group=2),
        storing=Tile(32, 128, 32, warps=1, stages=1, group=2),
        softcap=Tile(32, 256, 32, warps=1, stages=1, group=2, parts=2),
        both=Tile(32, 128, 32, warps=1, stages=1, group=2),
        small=Tile(32, 128, 32, warps=1, stages=1, group=2),
    ),
}

EXACT = Tile(32, 64, 16, warps=4, stages=2)  # for two heads' products in float64, on any chip


class Chip(NamedTuple):
    family: str
    multiprocessors: int
    has_tma: bool

    @property
    def is_nvidia(self) -> bool:
        return self.family not in ("amd", "interpreter")

    @property
    def precision(self) -> str:
        """Three TF32 products recover float32 accuracy on NVIDIA's tensor cores. 16-bit inputs ignore this."""
        return "tf32x3" if self.is_nvidia else "ieee"


def describe(backend: str, architecture: int | str, multiprocessors: int) -> Chip:
    """The chip that a Triton target names."""
    if backend != "cuda":
        return Chip("amd", multiprocessors, has_tma=False)
    family = {80: "ampere", 90: "hopper", 100: "blackwell", 103: "blackwell"}.get(int(architecture), "99 KiB")
    return Chip(family, multiprocessors, has_tma=int(architecture) >= 90)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    if INTERPRETED:
        return Chip("interpreter", multiprocessors=3, has_tma=True)
    with torch.cuda.device(device):
        target = triton.runtime.driver.active.get_current_target()
    return describe(target.backend, target.arch, torch.cuda.get_device_properties(device).multi_processor_count)
