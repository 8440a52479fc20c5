"""The device and versions that a result was obtained with."""

import importlib.metadata
import os
import platform
from contextlib import suppress

import torch

import fastpref

_PACKAGES = ("triton", "transformers", "trl", "peft", "liger-kernel", "cut-cross-entropy", "verl", "quack-kernels")
_MATMUL_FEATURES = ("avx512_bf16", "avx512_fp16", "amx_bf16", "amx_fp16", "bf16", "sve_bf16", "fp16_arith")
_INSTRUCTION_LIMITS = ("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS")


def describe(device: torch.device) -> dict[str, str]:
    facts = {"device": torch.cuda.get_device_name(device)} if device.type == "cuda" else _processor()
    facts |= {"python": platform.python_version(), "fastpref": fastpref.__version__, "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def _processor() -> dict[str, str]:
    """Its name; PyTorch's vector width, the 16-bit instructions on offer, and any variable that limits their use."""
    offered = torch.cpu.get_capabilities()
    instructions = [
        torch.backends.cpu.get_cpu_capability(),
        *(feature for feature in _MATMUL_FEATURES if offered.get(feature)),
        *(f"{name}={os.environ[name]}" for name in _INSTRUCTION_LIMITS if name in os.environ),
    ]
    name = f"{offered.get('cpu_name', '')} {platform.machine()} CPU, {torch.get_num_threads()} threads"
    return {"device": name.strip(), "instructions": " ".join(instructions)}
