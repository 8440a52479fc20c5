"""The fused log-probs against the float64 reference, over shapes, strides, masks, options and schedules."""

import math
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastpref
from fastpref import reference
from fastpref._tools.verify import cases
from tests.support.helpers import assert_matches, assert_passed, assert_values, problem

problems = st.builds(
    cases.Problem,
    rows=st.sampled_from([2, 4, 6]),
    tokens=st.integers(2, 14),
    hidden_size=st.sampled_from([8, 20, 32, 40]),
    vocab_size=st.sampled_from([37, 128, 255, 256, 257, 600]),
    ignored=st.sampled_from([0, 0.3, 0.7, 1]),
    bias=st.booleans(),
    strided=st.booleans(),
    options=st.fixed_dictionaries(
        {}, optional={"softcap": st.just(8.0), "logit_scale": st.just(0.5), "temperature": st.sampled_from([0.6, 2])}
    ),
)


@given(problems, st.sampled_from(list(cases.SCHEDULES)), st.sampled_from(list(cases.DTYPES.values())))
def test_any_problem_matches_the_reference(backend, device, problem, schedule, dtype):
    assert_passed(cases.check(problem, schedule, backend, dtype, device))


@pytest.mark.parametrize("schedule", ["frozen", "recomputed", "entropy"])
def test_float64_stays_float64(schedule):
    assert_passed(cases.check(cases.PROBLEMS["ragged"], schedule, "torch", torch.float64, "cpu"))
    assert fastpref.token_logprobs(*problem(3, dtype=torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("shape", [(), (5,), (2, 3, 4)])
def test_any_leading_shape(backend, device, shape):
    hidden, weight, labels = problem(*shape, device=device, dtype=torch.bfloat16)
    found = fastpref.token_logprobs(hidden, weight, labels.int(), backend=backend)
    assert found.dtype == torch.float32
    assert_values(found, reference.token_logprobs(hidden.double(), weight.double(), labels))


@pytest.mark.parametrize("reduction", ["sum", "mean"])
@pytest.mark.parametrize("offsets", [None, [0, 3, 3, 10, 12]])
def test_sequences(backend, device, reduction, offsets):
    hidden, weight, labels = problem(1 if offsets else 3, 12, device=device, ignored=0.3)
    labels[-1, 10 if offsets else 0 :] = -100
    options = {"labels": labels, "reduction": reduction, "cu_seqlens": offsets and torch.tensor(offsets)}
    fused = partial(fastpref.sequence_logprobs, backend=backend, **options)
    assert_matches(fused, partial(reference.sequence_logprobs, **options), hidden, weight)
    assert fused(hidden, weight)[-1] == 0


def test_ignore_index_may_be_a_real_token(backend, device):
    hidden, weight, _ = problem(3, device=device)
    labels = torch.tensor([0, 1, 0], device=device)
    found = fastpref.token_logprobs(hidden, weight, labels, ignore_index=0, backend=backend)
    assert (found == 0).tolist() == [True, False, True]


def test_only_a_bias_trains(backend, device):
    hidden, weight, labels = problem(9, device=device)

    def of(library, **options):
        return lambda h, w, bias: library.token_logprobs(h, w, labels, bias=bias, **options)

    bias = torch.randn(300, device=device, requires_grad=True)
    assert_matches(of(fastpref, backend=backend), of(reference), hidden.detach(), weight.detach(), bias)


def test_a_bias_may_ban_tokens(backend, device):
    hidden, weight, labels = problem(9, device=device)
    bias = torch.zeros(300, device=device)
    bias[100:] = -math.inf

    def of(library, **options):
        return lambda h, w: torch.stack(library.token_stats(h, w, labels % 100, bias=bias, **options)[:2])

    assert_matches(of(fastpref, backend=backend), of(reference), hidden, weight)


def test_only_logprobs_and_entropy_are_differentiable(backend, device):
    stats = fastpref.token_stats(*problem(4, device=device), backend=backend)
    assert [value.requires_grad for value in stats] == [True, True, False, False, False]
    assert stats.is_top1.dtype == torch.bool


@pytest.mark.parametrize("frozen", [False, True])
def test_same_bits_each_run_and_inputs_untouched(backend, device, frozen):
    hidden, weight, labels = problem(40, vocabulary=700, dtype=torch.bfloat16, device=device, ignored=0.2)
    leaves = [hidden] if frozen else [hidden, weight]
    inputs = hidden, weight.requires_grad_(not frozen), labels
    before = [tensor.detach().clone() for tensor in inputs]

    def run():
        found = fastpref.token_logprobs(*inputs, workspace_mib=0.04, backend=backend)
        return found, *torch.autograd.grad(found.sum(), leaves)

    assert all(map(torch.equal, run(), run()))
    assert all(map(torch.equal, before, inputs))
