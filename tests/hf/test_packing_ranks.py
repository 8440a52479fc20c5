"""Packing in two processes, with hybrids and with models that run in buckets."""

import importlib.util

import pytest

from tests.support.forks import two_ranks

pytestmark = pytest.mark.slow


def test_ddp_and_fsdp2():
    assert two_ranks("tests/ranks/packing.py", "ddp_and_fsdp2").count("passed") == 2


@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
def test_zero_3():
    assert two_ranks("tests/ranks/packing.py", "under_zero_3").count("passed") == 2
