"""Compile the kernels for a chip that is not here, and print a line of JSON for each variant.

The real launchers run against a stand-in driver, so Triton specialises each kernel just as it would on that chip. By
default every kernel meets each dtype, tile and load path, and each option both on and off.
"""

import argparse
import contextlib
import itertools
import json
import re
import subprocess
import tempfile
from types import SimpleNamespace
from typing import NamedTuple

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastpref._engine.backends import triton_backend as steps
from fastpref._engine.head import Head, padded
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import Results


class Case(NamedTuple):
    dtype: str
    aligned: bool
    options: tuple[str, ...]


TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 89, 90, 100)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
OPTIONS = ("bias", "softcap", "stats", "ragged")
SUBSETS = [subset for size in range(len(OPTIONS) + 1) for subset in itertools.combinations(OPTIONS, size)]
EVERY_CASE = [Case(*case) for case in itertools.product(("bfloat16", "float16", "float32"), (True, False), SUBSETS)]
SAMPLE = [
    Case("bfloat16", True, ()),
    Case("bfloat16", False, ("bias", "ragged")),
    Case("bfloat16", True, ("stats", "ragged")),  # RLPR on Qwen's head, which spills the most on sm_90
    Case("float16", True, OPTIONS),
    Case("float32", True, ("stats",)),
]


def launch_everything(case):
    dtype, stats = getattr(torch, case.dtype), "stats" in case.options
    n, hidden_size, vocab_size = 100, 2048 if case.aligned else 2047, 1000 if "ragged" in case.options else 1024
    bias = torch.empty(vocab_size) if "bias" in case.options else None
    softcap = 30.0 if "softcap" in case.options else None
    weight = torch.empty(vocab_size, hidden_size, dtype=dtype)
    head = Head(weight, bias, logit_scale=1.0, softcap=softcap, temperature=1.0)
    labels = torch.zeros(n, dtype=torch.long)
    rows = Rows(torch.empty(n, hidden_size, dtype=dtype), labels, slots=labels if stats else None)
    exp_logits, summed = torch.empty(n, padded(vocab_size), dtype=dtype), torch.empty(n, hidden_size)
    state = steps.start_state(head, rows)
    results = Results(torch.empty(n), torch.empty(n), torch.empty(n, 3))
    last = {"logprobs": results.logprobs}
    for outputs in (last, last | {"stored": exp_logits}, {"stored": exp_logits, "summed": summed}):
        steps.scan(head, rows, state, stats=stats, scratch_bytes=2**20, **outputs)
    steps.logit_grads(head, rows, state, torch.empty(n, 3), exp_logits, entropy=stats, scratch_bytes=0)
    steps.exp_to_grads(head, state, torch.empty(n, 3), exp_logits, exp_logits)
    steps.write_stats(head, state, vocab_size, results, rows.slots)
    steps.gradient_terms(head, state, torch.empty(n), torch.empty(n) if stats else None)
    values = steps.gather_logits(head, rows.hidden, rows.labels[:, None])[:, 0]
    for out, add in ((summed, True), (rows.hidden, False)):
        steps.sparse_multiply_into(out, torch.arange(n + 1), rows.labels, values, weight, add=add)
    steps.scale_rows(summed, torch.empty(n), rows.hidden, rows.labels)
    steps.scale_rows(rows.hidden, torch.empty(n), rows.hidden)


def facts(kernel):
    """What the compiled code says about a kernel's speed."""
    found = {"kernel": kernel.name, "shared": kernel.metadata.shared, "spilled": _spilled_bytes(kernel)}
    found["tma"] = "cp.async.bulk.tensor" in kernel.asm.get("ptx", "")
    # A loop that loads, waits and multiplies has two loads of operands. A pipelined one has more, ahead of the matmul.
    matrix_load = r"(?:tt\.load|buffer_load).*tensor<\d\d+x\d\d+x"
    found["loads"] = len(re.findall(matrix_load if "amdgcn" in kernel.asm else "_global_to_local", kernel.asm["ttgir"]))
    if "wgmma" in kernel.asm.get("ptx", ""):
        found["serialised"] = kernel.asm["sass"].count("WARPGROUP.DEPBAR") >= kernel.asm["sass"].count("HGMMA")
    return found


def _spilled_bytes(kernel):
    """Of each thread's registers."""
    if "amdgcn" in kernel.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def compile_for(chip, cases):
    """Yields the facts of each variant that the cases launch."""
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[chip], get_current_device=lambda: 0, get_current_stream=lambda device: 0
    )
    triton.runtime.driver.set_active(driver)
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=100)
    run, launches, seen = triton.JITFunction.run, [], set()

    def compile_only(self, *arguments, grid, warmup, **options):
        launches.append((run(self, *arguments, grid=grid, warmup=True, **options), options.get("out") is not None))

    triton.JITFunction.run = compile_only
    for case in cases:
        launch_everything(case)
        for kernel, stores in launches:
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                yield facts(kernel) | {"stores": stores} | case._asdict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="take every combination, which needs some minutes")
    args = parser.parse_args()
    for variant in compile_for(args.chip, EVERY_CASE if args.all else SAMPLE):
        print(json.dumps(variant), flush=True)
