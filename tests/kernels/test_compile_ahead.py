"""What the compiled code says about each chip. docs/gpu.md states the same limits."""

import json
from typing import NamedTuple

import pytest

from tests.support.helpers import python


class Limits(NamedTuple):
    shared_kib: int
    spilled_bytes: int  # for each thread, in any variant


LIMITS = {
    "sm_80": Limits(163, 64),
    "sm_89": Limits(99, 64),
    "sm_90": Limits(227, 192),
    "sm_100": Limits(227, 192),
    "gfx942": Limits(64, 64),
}
MATMULS = {"_label_logits", "_scan", "_logit_grads", "_scan_both"}
OTHERS = {
    "_divergence_grads",
    "_exp_to_grads",
    "_gather_logits",
    "_gradient_terms",
    "_keep_best",
    "_merge",
    "_merge_both",
    "_mixture_sums",
    "_scale_rows",
    "_sparse_multiply",
    "_write_stats",
}


@pytest.mark.slow
@pytest.mark.parametrize("chip", LIMITS)
def test_the_compiled_kernels(chip):
    triton = pytest.importorskip("triton")
    done = python("tests/support/compile_ahead.py", chip)
    variants, limits = [json.loads(line) for line in done.stdout.splitlines()], LIMITS[chip]
    assert {variant["kernel"] for variant in variants} == MATMULS | OTHERS
    assert "FP_FUSION" not in done.stderr  # Triton's warning about a launch that leaves it unset
    assert [variant for variant in variants if variant["shared"] > limits.shared_kib * 1024] == []
    own = {"_scan_both": 152} if triton.__version__.startswith("3.6") and chip in ("sm_80", "sm_89") else {}
    assert [each for each in variants if each["spilled"] > own.get(each["kernel"], limits.spilled_bytes)] == []

    aligned = [variant for variant in variants if variant["kernel"] in MATMULS and variant["aligned"]]
    assert {"bias" in variant["options"] for variant in aligned} == {False, True}
    assert [variant for variant in aligned if variant["loads"] <= 2] == []
    assert any(variant["tma"] for variant in aligned) == (chip in ("sm_90", "sm_100"))
    if chip == "sm_90":
        narrow = [variant for variant in aligned if variant["tma"] and variant["dtype"] != "float32"]
        assert {variant["serialised"] for variant in narrow} == {False}  # ptxas may make each matmul wait for the last
        plain = [each for each in narrow if not each["options"] and each["outputs"] in ([], ["out"])]
        assert {variant["spilled"] for variant in plain} == {0}
