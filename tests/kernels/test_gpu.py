"""What only a GPU can show: real head sizes, waits for the device, and compilations."""

import warnings
from functools import partial

import pytest
import torch

import fastpref
from fastpref import reference
from fastpref._tools.bench import jobs
from fastpref._tools.bench.work import HEADS, Work, make_batch
from fastpref._tools.verify import cases
from fastpref._tools.verify.accuracy import compare_divergences
from tests.support.helpers import assert_gradient, assert_passed, assert_values, problem

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda")


@pytest.fixture(autouse=True)
def _return_memory():
    yield
    torch.cuda.empty_cache()  # bench/gpu.sh runs these tests in several processes at once


def exact_logprobs(batch, **options):
    weight = batch.weight.detach().double()
    rows = zip(batch.hidden.detach().double(), batch.labels, strict=True)
    return torch.stack([reference.token_logprobs(hidden, weight, labels, **options) for hidden, labels in rows])


@pytest.mark.parametrize("head", ["0.5B", "1B", "8B"])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_tokens_and_sums_at_real_sizes(head, softcap):
    batch = make_batch(Work("score", *HEADS[head], 8192, softcap=softcap), CUDA)
    found, expected = fastpref.token_logprobs(*batch[:3], softcap=softcap), exact_logprobs(batch, softcap=softcap)
    assert_values(found, expected)
    assert (found.sum(1) - expected.sum(1)).abs().max() < 5e-3


@pytest.mark.parametrize(
    "work",
    [
        Work("dpo-frozen", *HEADS["1B"], 8192),
        Work("dpo", *HEADS["1B"], 8192),
        Work("dpo", *HEADS["1B"], 8192, workspace_mib=256),
        Work("dpo", *HEADS["1B"], 8192, statistics=True, softcap=30.0),
        Work("dpo", *HEADS["8B"], 4000, scored=0.28),
        Work("dpo", 768, 50_257, 8192),  # GPT-2's odd vocabulary
        Work("rlpr-frozen", *HEADS["1B"], 8192),
        Work("gspo", *HEADS["1B"], 8192),
        Work("gather", *HEADS["1B"], 8192, ids=32),
        Work("replay", *HEADS["1B"], 8192, ids=64),
        Work("kl", *HEADS["1B"], 8192),
        Work("jsd-frozen", *HEADS["0.5B"], 8192),
        Work("top", *HEADS["1B"], 8192, ids=128),
        Work("rlpr", *HEADS["0.5B"], 16_384),  # more than 2^31 logits
        Work("dpo", *HEADS["0.5B"], 16_384, workspace_mib=6000),  # and all of them kept
    ],
    ids=lambda work: work.title,
)
def test_gradients_at_real_sizes(work):
    batch = make_batch(work, CUDA)
    first, second, truth = jobs.run(jobs.fused(work), batch), jobs.run(jobs.fused(work), batch), jobs.truth(work, batch)
    assert_values(first.value, truth.value)
    for grad, again, true_grad in zip(first.gradients, second.gradients, truth.gradients, strict=True):
        assert_gradient(grad, true_grad)
        assert torch.equal(grad, again)


@pytest.mark.parametrize("schedule", cases.SCHEDULES)
@pytest.mark.parametrize("dtype", cases.DTYPES.values())
@pytest.mark.parametrize("name", cases.GPU_PROBLEMS)
def test_many_tiles(name, schedule, dtype):
    assert_passed(cases.check(cases.GPU_PROBLEMS[name], schedule, "triton", dtype, CUDA))


@pytest.mark.parametrize("kind", ["reverse_kl", "jsd"])
@pytest.mark.parametrize("dtype", cases.DTYPES.values())
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_two_heads_that_nearly_agree(backend, kind, dtype):
    """At a KL of 1e-4, where the way that the tensor cores round would show."""
    hidden, weight, labels = problem(256, depth=576, vocabulary=4096, dtype=dtype, device=CUDA)
    ref = fastpref.ReferenceHead((hidden + 0.005 * torch.randn_like(hidden)).detach(), weight.detach())
    wide = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    found = fastpref.token_divergence(hidden, weight, labels, ref, kind=kind, backend=backend).divergence
    true = reference.token_divergence(*wide, labels, ref, kind=kind).divergence
    assert_passed([compare_divergences(kind, found, true, dtype)])
    (256 * (found + true).sum()).backward()
    assert_gradient(hidden.grad, wide[0].grad), assert_gradient(weight.grad, wide[1].grad)


@pytest.mark.parametrize(
    ("flag", "dtype"),
    [
        ("allow_fp16_accumulation", torch.float16),
        ("allow_fp16_reduced_precision_reduction", torch.float16),
        ("allow_bf16_reduced_precision_reduction", torch.bfloat16),
    ],
)
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_flags_that_allow_16_bit_sums_change_nothing(request, backend, flag, dtype):
    flags, found = torch.backends.cuda.matmul, []
    request.addfinalizer(partial(setattr, flags, flag, getattr(flags, flag)))
    inputs = problem(8192, depth=64, vocabulary=256, dtype=dtype, device=CUDA)  # a shape that invites split-K
    for allowed in (False, True):
        setattr(flags, flag, allowed)
        logprobs = fastpref.token_logprobs(*inputs, backend=backend)
        found.append([logprobs, *torch.autograd.grad(logprobs.sum(), inputs[:2])])
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("family", ["ampere", "99 KiB"])
@pytest.mark.parametrize("schedule", ["frozen", "recomputed", "entropy", "top", "kl"])
def test_the_pointer_path_with_older_chips_tiles(monkeypatch, family, schedule):
    from fastpref.kernels import settings

    if torch.cuda.get_device_capability() not in ((8, 0), (9, 0), (10, 0)):
        pytest.skip("needs as much shared memory as an A100")
    monkeypatch.setattr(settings, "describe", lambda backend, architecture, count: settings.Chip(family, count, False))
    settings.chip_of.cache_clear()
    try:
        assert_passed(cases.check(cases.GPU_PROBLEMS["aligned"], schedule, "triton", torch.bfloat16, CUDA))
    finally:
        settings.chip_of.cache_clear()


def waits(call):
    call()
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            call()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return sum("synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("workspace_mib", [1, 640])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_at_most_one_wait_a_call(backend, workspace_mib, frozen):
    hidden, weight, labels = problem(8, 64, vocabulary=4096, dtype=torch.bfloat16, device=CUDA, ignored=0.3)
    inputs, options = (
        (hidden, weight.requires_grad_(not frozen), labels),
        {"workspace_mib": workspace_mib, "backend": backend},
    )
    old, advantages, offsets = -8.0 + 0 * labels, torch.randn(8, device=CUDA), torch.tensor([0, 9, 64], device=CUDA)
    for call in (
        lambda: fastpref.token_stats(*inputs, **options).entropy.sum(),
        lambda: fastpref.sequence_logprobs(hidden[0], weight, labels[0], cu_seqlens=offsets, **options).sum(),
        lambda: fastpref.linear_dpo_loss(*inputs, ref_hidden=hidden, **options).loss,
        lambda: fastpref.linear_rlpr_loss(*inputs, old, advantages, **options).loss,
        lambda: fastpref.linear_rlpr_loss(*inputs, old, advantages, entropy_coef=0, **options).loss,
    ):
        assert waits(call) == 1
        assert waits(lambda loss=call(): loss.backward(retain_graph=True)) <= 1  # noqa: B008


@pytest.mark.parametrize("workspace_mib", [1, 640])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_waits_of_ids_and_of_any_loss(workspace_mib, frozen):
    """Checking ids takes one more wait, and so does checking a user's loss for each of the single pass's 4 groups."""
    hidden, weight, labels = problem(8, 64, vocabulary=4096, dtype=torch.bfloat16, device=CUDA, ignored=0.3)
    inputs, options = (hidden, weight.requires_grad_(not frozen)), {"workspace_mib": workspace_mib, "backend": "triton"}
    ids, groups = (labels[..., None] + torch.arange(4, device=CUDA)) % 4096, 4 * (workspace_mib == 1 and not frozen)
    for most, call in (
        (2, lambda: fastpref.gather_logprobs(*inputs, ids, **options).sum()),
        (1, lambda: fastpref.token_logprobs(*inputs, labels, support=ids, **options).sum()),
        (1 + groups, lambda: fastpref.linear_loss(*inputs, labels, lambda x: x.mean(1).exp().sum(), **options).loss),
    ):
        assert waits(call) <= most
        assert waits(lambda loss=call(): loss.backward(retain_graph=True)) <= 1  # noqa: B008


@pytest.mark.parametrize("frozen", [False, True])
def test_distillation_waits_twice_however_many_groups_it_takes(frozen):
    hidden, weight, labels = problem(8, 64, vocabulary=4096, dtype=torch.bfloat16, device=CUDA, ignored=0.3)
    inputs = hidden, weight.requires_grad_(not frozen), labels, fastpref.ReferenceHead(hidden * 0.9, weight)

    def call():
        return fastpref.linear_divergence_loss(*inputs, lambda t: t.divergence.mean(), workspace_mib=2).loss

    assert waits(call) == 2
    assert waits(lambda loss=call(): loss.backward(retain_graph=True)) <= 1  # noqa: B008


def test_200_token_counts_compile_a_bounded_number_of_kernels(monkeypatch):
    import triton

    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    for tokens in range(1, 201):
        inputs = problem(4, tokens, depth=48, vocabulary=4100, dtype=torch.bfloat16, device=CUDA, ignored=0.25)
        fastpref.linear_dpo_loss(*inputs, ref_hidden=inputs[0], workspace_mib=2).loss.backward()
    assert len(compiled) <= 16, compiled


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_a_device_that_is_not_current():
    assert_passed(cases.check(cases.PROBLEMS["plain"], "dpo", "triton", torch.bfloat16, "cuda:1"))
