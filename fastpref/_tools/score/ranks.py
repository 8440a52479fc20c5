"""The processes of a `torchrun` launch. Each scores its share of the batches."""

import datetime
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist

_PATIENCE = datetime.timedelta(days=1)  # for the slowest process, at the end


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1

    def wait(self) -> None:
        if self.size > 1:
            dist.barrier()

    def say(self, text: str) -> None:
        if self.rank == 0:
            print(text)

    def merged(self, own: dict[int, list[float]]) -> dict[int, list[float]]:
        parts = [own] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, own)
        return {index: values for part in parts for index, values in part.items()}

    def device(self, asked: torch.device) -> torch.device:
        if self.size > 1 and asked.type == "cuda" and asked.index is None:
            return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        return asked


@contextmanager
def joined() -> Iterator[Ranks]:
    if not dist.is_available() or not dist.is_torchelastic_launched():
        yield Ranks()
        return
    dist.init_process_group("gloo", timeout=_PATIENCE)
    try:
        yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
