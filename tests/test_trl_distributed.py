"""Whole patched, packed trainings in two processes, with a save and a resume, against the stock trainer."""

import importlib.util

import pytest

from tests.helpers import ROOT, torchrun


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "zero3"])
def test_a_whole_training(tmp_path, strategy):
    if strategy == "zero3" and importlib.util.find_spec("deepspeed") is None:
        pytest.skip("needs DeepSpeed")
    torchrun(ROOT / "tests" / "trl_two_ranks.py", strategy, tmp_path, DS_ACCELERATOR="cpu")
