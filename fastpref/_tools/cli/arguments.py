"""Argument types that the subcommands share, so that a bad flag fails before any work is done."""

import argparse
from pathlib import Path

import torch


def add_device(parser: argparse.ArgumentParser) -> None:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.add_argument("--device", type=_device, default=default, help=f"cpu, cuda or cuda:N (default: {default})")


def _device(text: str) -> torch.device:
    names = ["cpu", *(["cuda"] if torch.cuda.is_available() else [])]
    names += [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if text not in names:
        raise argparse.ArgumentTypeError(f"{text!r} is not among this machine's devices: {', '.join(names)}")
    return torch.device(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, got {text!r}")
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path
