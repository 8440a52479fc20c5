"""What an adapter tells the user: a line at the start, and the tokens that it saved."""

import os
import sys
from contextlib import suppress

import torch.distributed


def say(text: str) -> None:
    """One line, on the first rank."""
    started = torch.distributed.is_available() and torch.distributed.is_initialized()
    if (torch.distributed.get_rank() if started else int(os.environ.get("RANK", "0"))) == 0:
        print("fastpref:", *text.split(), file=sys.stderr, flush=True)


def say_stock(name: str, reason: object) -> None:
    say(f"{name} runs as stock: {str(reason).removesuffix('.')}.")


def served() -> None:
    """Tell `fastpref run`, if it started this process, that something was patched."""
    with suppress(OSError):
        os.remove(os.environ.get("FASTPREF_RUN", "").partition(":")[2])
