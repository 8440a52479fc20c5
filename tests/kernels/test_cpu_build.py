"""Building the C++ kernels on first use, and doing without them."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from fastpref._engine import backends
from tests.support.helpers import ROOT, python

CPU = torch.device("cpu")
USE = """
import torch, fastpref
inputs = torch.randn(64, 512), torch.randn({size}, 512) / 9, torch.arange(64)
for backend in {backends}:
    found = fastpref.token_logprobs(*inputs, backend=backend)
    torch.testing.assert_close(found, fastpref.reference.token_logprobs(*inputs))
    print("right")
"""
on_x86 = pytest.mark.skipif(not torch.backends.cpu.get_cpu_capability().startswith("AVX"), reason="needs AVX2")


@on_x86
def test_auto_takes_the_kernels_for_large_work():
    assert backends.choose("auto", CPU, torch.bfloat16, 64 * 49_152 * 576) == "cpu"
    assert backends.choose("auto", CPU, torch.bfloat16, 64 * 1000 * 64) == "torch"
    assert backends.choose("auto", CPU, torch.float64, 64 * 49_152 * 576) == "torch"


@pytest.mark.parametrize(
    ("device", "dtype", "reason"), [("cpu", torch.float64, "float64"), ("cuda", torch.float32, "needs CPU tensors")]
)
def test_the_kernels_refuse_what_they_cannot_do(device, dtype, reason):
    with pytest.raises(ValueError, match=reason):
        backends.choose("cpu", torch.device(device), dtype)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "cause"), [("no-such-compiler", "need a C++ compiler"), ("false", "not compile")])
def test_with_no_compiler_auto_says_so_once_and_cpu_raises(tmp_path, compiler, cause):
    script = USE.format(backends=["auto", "auto", "cpu"], size=32_768)
    done = python("-W", "always", "-c", script, check=False, CXX=compiler, TORCH_EXTENSIONS_DIR=str(tmp_path))
    assert done.stdout.count("right") == 2
    assert done.stderr.count("slower PyTorch backend") == 1
    assert cause in done.stderr.partition("ValueError: backend='cpu'")[2]


@pytest.mark.slow
def test_ranks_that_start_together_after_a_killed_build_build_once(tmp_path):
    site, cache = tmp_path / "a site with $paces", tmp_path / "cache"
    shutil.copytree(ROOT / "fastpref", site / "fastpref", ignore=shutil.ignore_patterns("__pycache__"))
    installed, compiler = sorted(site.rglob("*")), tmp_path / "compiler"
    compiler.write_text(f'#!/bin/sh\nexec {os.environ.get("CXX") or "c++"} "$@" -O0\n')  # to be quick
    compiler.chmod(0o755)

    def start():
        environment = os.environ | {"TORCH_EXTENSIONS_DIR": str(cache), "PYTHONPATH": str(site), "CXX": str(compiler)}
        command = [sys.executable, "-B", "-c", USE.format(backends=["cpu"], size=64)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, process_group=0, **pipes)

    with start() as killed:
        while not list(cache.glob("*/*/build.ninja")):
            assert killed.poll() is None, killed.stdout.read()
            time.sleep(0.05)
        os.killpg(killed.pid, signal.SIGKILL)
    printed = "".join(rank.communicate(timeout=300)[0] for rank in [start(), start()])
    assert (printed.count("right"), printed.count("building the CPU kernels")) == (2, 1), printed
    assert len(list(cache.glob("*/*.so"))) == 1
    assert list(cache.glob("*/*/")) == []
    assert sorted(site.rglob("*")) == installed  # so the install may be read-only
