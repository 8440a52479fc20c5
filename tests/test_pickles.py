"""Public objects that the first release pickled."""

import pytest
import torch

import fastpref
from tests.helpers import ROOT, assert_values, python

STORED = ROOT / "tests" / "stored" / "objects_1.pt"


def test_they_open_and_still_work():
    stored = torch.load(STORED, weights_only=False)
    rewards = stored.pop("rewards")
    for name, value in stored.items():
        module = next(module for module in (fastpref, fastpref.hf, fastpref.trl) if name in module.__all__)
        assert type(value) is getattr(module, name)
    assert_values(stored["RewardModel"](stored["PackedBatch"]), rewards)
    assert_values(stored["RLPRScorer"](["Q"], [["<answer>1</answer>"]], ["1"]).rewards, stored["RLPRScores"].rewards)
    ids = stored["RLPRScorer"].tokenizer(["<answer>1</answer>"])["input_ids"]
    assert stored["RLPRReward"](["Q"], ids, reference=["1"]) == pytest.approx(stored["RLPRScores"].rewards[0].tolist())
    assert list(stored["TokenBudgetSampler"]) == [[0, 1], [2]]


@pytest.mark.slow
def test_they_open_before_fastpref_is_imported():
    python("-c", f"import torch; torch.load({str(STORED)!r}, weights_only=False)")
