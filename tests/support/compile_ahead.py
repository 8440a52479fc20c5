"""Compile the kernels for a chip that is not here, and print a line of JSON for each variant.

The real launchers run against a stand-in driver, so Triton specialises each kernel just as it would on that chip. By
default the sample has every kernel, and the scan meets each dtype, tile and load path, and each option on and off.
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
from fastpref._engine.divergence_state import KINDS, STATE_FIELDS, SUMS, TwoHeads
from fastpref._engine.head import Head, padded
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import FIELDS, Results
from fastpref._engine.two_head_store import as_store


class Case(NamedTuple):
    dtype: str
    aligned: bool
    options: tuple[str, ...]
    steps: tuple[str, ...]


TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 89, 90, 100)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)
OPTIONS = ("bias", "softcap", "stats", "ragged")
STEPS = ("score", "store", "recompute", "small", "top", "kl", *KINDS)
SUBSETS = [subset for size in range(len(OPTIONS) + 1) for subset in itertools.combinations(OPTIONS, size)]
EVERY_CASE = [
    Case(*case, STEPS) for case in itertools.product(("bfloat16", "float16", "float32"), (True, False), SUBSETS)
]
SAMPLE = [
    Case("bfloat16", True, (), ("score", "store", "recompute", "top", "reverse_kl")),
    Case("bfloat16", False, ("bias", "ragged"), ("store",)),
    Case("bfloat16", True, ("stats", "ragged"), ("store", "small")),  # RLPR on Qwen's head spills the most on sm_90
    Case("float16", True, OPTIONS, ("store", "recompute")),
    Case("float32", True, (), ("score", "jsd")),
]
BRIEF = [  # still every kernel and tile
    Case("bfloat16", True, (), ("score", "top", "reverse_kl")),
    Case("bfloat16", False, ("bias", "ragged"), ("store",)),
    Case("float16", True, OPTIONS, ("store", "recompute", "small")),
    Case("float32", True, (), ("jsd",)),
]


def launch(case):
    dtype, stats = getattr(torch, case.dtype), "stats" in case.options
    n, hidden_size, vocab_size = 100, 2048 if case.aligned else 2047, 1000 if "ragged" in case.options else 1024
    bias = torch.empty(vocab_size) if "bias" in case.options else None
    softcap = 30.0 if "softcap" in case.options else None
    weight, hidden = torch.empty(vocab_size, hidden_size, dtype=dtype), torch.empty(n, hidden_size, dtype=dtype)
    head = Head(weight, bias, logit_scale=1.0, softcap=softcap, temperature=1.0)
    labels = torch.zeros(n, dtype=torch.long)
    rows = Rows(hidden, labels, slots=labels if stats else None, ref_hidden=hidden)
    exp_logits, summed = torch.empty(n, padded(vocab_size), dtype=dtype), torch.empty(n, hidden_size)
    state, room = torch.empty(n, FIELDS), {"scratch_bytes": 2**22}
    results = Results(torch.empty(n), torch.empty(n), torch.empty(n, 3))
    if "score" in case.steps:
        steps.start_state(head, rows)
        steps.scan(head, rows, state, stats=stats, logprobs=results.logprobs, **room)
    if "store" in case.steps:
        outputs = {"logprobs": results.logprobs} if stats else {"summed": summed}
        steps.scan(head, rows, state, stats=stats, stored=exp_logits, **outputs, **room)
    if "recompute" in case.steps:
        steps.logit_grads(head, rows, state, torch.empty(n, 3), exp_logits, entropy=stats, **room)
    if "top" in case.steps:
        steps.scan_top(head, rows, state, 32, **room)
    if "kl" in case.steps:
        steps.scan_both(TwoHeads(head, head, "reverse_kl", 0.5), rows, torch.empty(n, SUMS), None, **room)
    for heads in (TwoHeads(head, head, kind, 0.5) for kind in KINDS if kind in case.steps):
        stored = as_store(torch.empty(2**20, dtype=torch.uint8), n, vocab_size, dtype)
        steps.scan_both(heads, rows, torch.empty(n, SUMS), stored, **room)
        steps.divergence_grads(heads, rows, torch.empty(n, STATE_FIELDS), torch.empty(n, 4), stored, exp_logits, **room)
        if heads.kind == "jsd":
            steps.mixture_sums(heads, rows, torch.empty(n, STATE_FIELDS), stored, torch.empty(n, 3), **room)
    if "small" in case.steps:
        steps.exp_to_grads(head, state, torch.empty(n, 3), exp_logits, exp_logits)
        steps.write_stats(head, state, vocab_size, results, rows.slots)
        steps.gradient_terms(head, state, torch.empty(n), torch.empty(n) if stats else None)
        values = steps.gather_logits(head, hidden, labels[:, None])[:, 0]
        steps.sparse_multiply_into(summed, torch.arange(n + 1), labels, values, weight, add=True)
        steps.scale_rows(summed, torch.empty(n), hidden, labels)


def facts(kernel):
    """What the compiled code says about a kernel's speed."""
    found = {"kernel": kernel.name, "shared": kernel.metadata.shared, "spilled": _spilled_bytes(kernel)}
    found["tma"] = "cp.async.bulk.tensor" in kernel.asm.get("ptx", "")
    # A loop that loads, waits and multiplies has two loads of operands. A pipelined one has more, ahead of the matmul.
    matrix_load = r"(?:tt\.load|buffer_load).*tensor<\d\d+x\d\d+x"
    found["loads"] = len(re.findall(matrix_load if "amdgcn" in kernel.asm else "_global_to_local", kernel.asm["ttgir"]))
    if found["tma"] and re.search(r"wgmma\S+f16", kernel.asm["ptx"]):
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
        outputs = [name for name in ("out", "levels", "offers") if options.get(name) is not None]
        launches.append((run(self, *arguments, grid=grid, warmup=True, **options), outputs))

    triton.JITFunction.run = compile_only
    for case in cases:
        launch(case)
        for kernel, outputs in launches:
            if kernel.hash not in seen:
                seen.add(kernel.hash)
                yield facts(kernel) | {"outputs": outputs} | case._asdict()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chip", choices=TARGETS)
    parser.add_argument("--all", action="store_true", help="take every combination, which needs some minutes")
    args = parser.parse_args()
    for variant in compile_for(args.chip, EVERY_CASE if args.all else SAMPLE if args.chip == "sm_90" else BRIEF):
        print(json.dumps(variant), flush=True)
