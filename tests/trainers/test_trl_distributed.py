"""Whole patched, packed trainings in two processes, with a save and a resume, against the stock trainer."""

import importlib.util

import pytest

from tests.support.helpers import ROOT, torchrun


@pytest.mark.slow
def test_whole_trainings(tmp_path):
    strategies = ["ddp", "fsdp2", *(["zero3"] if importlib.util.find_spec("deepspeed") else [])]
    done = torchrun(ROOT / "tests" / "ranks" / "trainings.py", tmp_path, *strategies, DS_ACCELERATOR="cpu")
    assert done.stdout.count("passed") == 2 * len(strategies)
