import importlib.util

import pytest

from tests.support.forks import two_ranks

pytestmark = pytest.mark.slow


def run(*scenarios, **environment):
    assert two_ranks("tests/ranks/models.py", *scenarios, **environment).count("passed") == 2 * len(scenarios)


def test_ddp_and_fsdp2():
    run("data_parallel", "a_model_that_changes", "fsdp_casts_do_not_round_the_logprobs", "sharded_scorer")


def test_what_fsdp2_cannot_gather():
    run("a_head_s_adapter_as_a_unit_is_refused")


def test_vocabulary_parallel_and_global_statistics():
    run("std_filter", "global_token_count", "vocabulary_parallel", TRITON_INTERPRET="1")


@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs DeepSpeed")
def test_zero_3():
    run("zero_3")
