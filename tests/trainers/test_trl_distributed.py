"""Whole patched, packed trainings in two processes, with a save and a resume, against the stock trainer."""

import importlib.util

import pytest

from tests.support.forks import two_ranks


@pytest.mark.slow
def test_whole_trainings(tmp_path):
    strategies = ["ddp", "fsdp2", *(["zero3"] if importlib.util.find_spec("deepspeed") else [])]
    assert two_ranks("tests/ranks/trainings.py", tmp_path, *strategies).count("passed") == 2 * len(strategies)
