"""Compile the kernels for a chip that is not here: python tests/compile_ahead.py sm_90 [--all].

The real launchers run against a stand-in driver, so Triton specialises each kernel just as it would on that chip. By
default every kernel meets each dtype, tile and load path, and each option both on and off. --all takes their product.
"""

import contextlib
import itertools
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastpref._engine.backends import triton_backend as steps
from fastpref._engine.head import Head, padded
from fastpref._engine.rows import Rows

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 89, 90, 100)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
OPTIONS = ("bias", "softcap", "stats", "ragged")
SAMPLE = [
    (torch.bfloat16, True, ()),
    (torch.bfloat16, False, ("bias", "ragged")),
    (torch.float16, True, OPTIONS),
    (torch.float32, True, ("stats",)),
]


def launch_everything(dtype, aligned, options):
    n, hidden_size, width = 100, 2048 if aligned else 2047, 1000 if "ragged" in options else 1024
    bias, softcap = torch.empty(width) if "bias" in options else None, 30.0 if "softcap" in options else None
    head, stats = Head(torch.empty(width, hidden_size, dtype=dtype), bias, 1.0, softcap, 1.0), "stats" in options
    rows = Rows(torch.empty(n, hidden_size, dtype=dtype), torch.zeros(n, dtype=torch.long))
    e, summed = torch.empty(n, padded(width), dtype=dtype), torch.empty(n, hidden_size)
    state = steps.start_state(head, rows)
    for outputs in ({}, {"stored": e}, {"stored": e, "summed": summed}):
        steps.scan(head, rows, state, stats=stats, scratch_bytes=2**20, **outputs)
    steps.logit_grads(head, rows, state, torch.empty(n, 3), e, entropy=stats, scratch_bytes=0)
    steps.scale_rows(summed, torch.empty(n), rows.hidden, rows.labels)
    steps.scale_rows(rows.hidden, torch.empty(n), rows.hidden)


def main(name, everything=None):
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[name], get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=100)
    run = triton.JITFunction.run

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        tma = "cp.async.bulk.tensor" in kernel.asm.get("ptx", "")
        facts = {"kernel": kernel.name, "shared": kernel.metadata.shared, "tma": tma, "case": str(case)}
        if name == "sm_90" and tma and case[0] != torch.float32:
            facts["serialised"] = kernel.asm["sass"].count("WARPGROUP.DEPBAR") >= kernel.asm["sass"].count("HGMMA")
        print(json.dumps(facts))

    triton.JITFunction.run = compile_only
    subsets = [subset for size in range(len(OPTIONS) + 1) for subset in itertools.combinations(OPTIONS, size)]
    product = itertools.product((torch.bfloat16, torch.float16, torch.float32), (True, False), subsets)
    for case in product if everything == "--all" else SAMPLE:
        launch_everything(*case)


if __name__ == "__main__":
    main(*sys.argv[1:])
