"""Tile settings for every chip. They depend on nothing that changes between calls, so nothing is tuned or recompiled.

The Hopper rows for 16-bit inputs were the fastest for a prototype of the scan on an H100. The others are the largest
tiles that compile within their chip's shared memory. `python bench/tune.py` times candidates and prints a row.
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


class Tiles(NamedTuple):
    summing: Tile
    storing: Tile  # staging the output tile leaves less shared memory for the pipeline
    float32: Tile


TABLE = {
    "hopper": Tiles(Tile(128, 256, 64, 8, 4), Tile(128, 256, 64, 8, 3), Tile(128, 64, 32, 8, 3)),
    "blackwell": Tiles(Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 64, 32, 8, 3)),
    "ampere": Tiles(Tile(128, 256, 64, 8, 3), Tile(128, 128, 64, 8, 3), Tile(128, 64, 32, 8, 3)),
    "99 KiB": Tiles(Tile(128, 128, 64, 8, 3), Tile(128, 128, 32, 8, 4), Tile(64, 64, 32, 4, 3)),
    "amd": Tiles(Tile(128, 128, 64, 8, 2), Tile(128, 128, 32, 8, 2), Tile(64, 64, 32, 4, 2)),
    "interpreter": Tiles(Tile(32, 256, 32, 1, 1, 2), Tile(32, 128, 32, 1, 1, 2), Tile(32, 128, 32, 1, 1, 2)),
}


class Chip(NamedTuple):
    family: str
    multiprocessors: int
    has_tma: bool

    @property
    def precision(self) -> str:
        """Three TF32 products recover float32 accuracy on NVIDIA's tensor cores. 16-bit inputs ignore this."""
        return "ieee" if self.family in ("amd", "interpreter") else "tf32x3"

    def tile(self, dtype: torch.dtype, *, storing: bool) -> Tile:
        tiles = TABLE[self.family]
        return tiles.float32 if dtype == torch.float32 else tiles.storing if storing else tiles.summing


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
