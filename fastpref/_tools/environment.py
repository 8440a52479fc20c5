"""The device and versions that a result was obtained with."""

import importlib.metadata
import platform
from contextlib import suppress

import torch

import fastpref

_PACKAGES = ("triton", "transformers", "trl", "peft", "liger-kernel", "cut-cross-entropy", "verl")


def describe(device: torch.device) -> dict[str, str]:
    cpu = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    facts = {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "python": platform.python_version(),
        "fastpref": fastpref.__version__,
        "torch": str(torch.__version__),
    }
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts
