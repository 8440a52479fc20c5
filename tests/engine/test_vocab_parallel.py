import pytest

from tests.support.forks import two_ranks


@pytest.mark.slow
def test_a_head_split_over_two_ranks():
    assert two_ranks("tests/ranks/vocab_parallel.py", TRITON_INTERPRET="1").count("passed") == 2
