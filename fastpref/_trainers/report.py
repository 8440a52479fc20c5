"""What an adapter tells the user: a line at the start, and the tokens that it saved."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch.distributed
from tqdm import tqdm

from fastpref._trainers.seams import around
from fastpref.hf._adapter import TALLY, Pack


def say(text: str) -> None:
    """One line, on the first rank."""
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (torch.distributed.get_rank() if started else int(os.environ.get("RANK", "0"))) == 0:
        tqdm.write(" ".join(["fastpref:", *text.split()]), file=sys.stderr)  # above the trainer's progress bar


def say_stock(name: str, reason: object) -> None:
    say(f"{name} runs as stock: {str(reason).removesuffix('.')}.")


def served() -> None:
    """Tell `fastpref run`, if it started this process, that something was patched."""
    with suppress(OSError):
        os.remove(os.environ.get("FASTPREF_RUN", "").partition(":")[2])


class Saving:
    """One trainer's counts, in this process. They come from shapes and plans on the host, and so wait for no device."""

    def __init__(self, name: str, pack: Pack, unpacked_for: str | None = None) -> None:
        self.name, self.pack, self.unpacked_for = name, pack, unpacked_for or "packing is off"
        self.has_spoken = False
        self._fed = self._padded = 0

    def decline(self, reason: object) -> None:
        say_stock(self.name, reason)
        self.has_spoken = True

    @contextmanager
    def counting(self) -> Iterator[None]:
        """The line follows the first passes, since a sharded model cannot be tried before them, nor on one rank."""
        fed, padded, TALLY.backend = TALLY.fed, TALLY.padded, None
        yield
        self._fed += TALLY.fed - fed
        self._padded += TALLY.padded - padded
        if self.has_spoken or TALLY.padded == padded:
            return
        head = "has no head to fuse" if TALLY.backend is None else f"runs its head on the {TALLY.backend} backend"
        obstacle = TALLY.unshared if self.pack else self.unpacked_for
        sharing = "shares prefixes" if obstacle is None else f"shares no prefixes, because {obstacle.removesuffix('.')}"
        say(f"{self.name} {head}, and {sharing}.")
        served()
        self.has_spoken = True

    def take(self) -> dict[str, int]:
        """The counts since they were last taken, as entries for a log."""
        counts = {"fastpref/tokens_fed": self._fed, "fastpref/tokens_padded": self._padded} if self._padded else {}
        self._fed = self._padded = 0
        return counts


def show_saving(trainer: Any, pack: Pack, unpacked_for: str | None = None) -> Saving:
    """Count the training steps of a Transformers `Trainer` into its logs."""
    saving = trainer._fastpref_saving = Saving(type(trainer).__name__, pack, unpacked_for)
    for name in ("get_batch_samples", "training_step"):
        around(trainer, name, _counted)
    around(trainer, "log", _log)
    return saving


def _counted(trainer: Any, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    with trainer._fastpref_saving.counting():
        return method(*arguments, **keywords)


def _log(trainer: Any, log: Callable[..., Any], logs: dict[str, float], *arguments: Any, **keywords: Any) -> Any:
    if "loss" in logs:
        logs.update(trainer._fastpref_saving.take())
    return log(logs, *arguments, **keywords)
