import pytest

from tests.support.helpers import torchrun


@pytest.mark.slow
def test_a_head_split_over_two_ranks():
    assert torchrun("tests/ranks/vocab_parallel.py", TRITON_INTERPRET="1").stdout.count("passed") == 2
