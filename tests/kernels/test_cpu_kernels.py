"""The C++ kernels on each route that this processor can be held to, and on any number of threads."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastpref
from fastpref._engine import backends, matmuls
from fastpref._engine.backends import torch_backend
from fastpref._engine.head import Head
from fastpref._tools.verify import cases
from tests.support.helpers import assert_gradient, assert_passed, assert_values, problem, python

CPU, DTYPES = torch.device("cpu"), list(cases.DTYPES.values())
# Several blocks in each of the three dimensions, all ragged, and logits steep enough to move a shift within a part.
LARGE = cases.Problem(2, 75, 1100, 1301, deviation=12, bias=True)


@pytest.fixture
def kernels():
    return backends.load("cpu", CPU, torch.float32)


@pytest.fixture(params=[1, 2, 7])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("schedule", "dtype"), list(zip(cases.SCHEDULES, DTYPES * 9, strict=False)))
def test_many_tiles(threads, schedule, dtype):
    assert_passed(cases.check(LARGE, schedule, "cpu", dtype, CPU))


@pytest.mark.parametrize("schedule", ["recomputed", "top", "jsd"])
def test_more_tokens_than_one_block(threads, schedule):
    assert_passed(cases.check(cases.Problem(2, 1100, 8, 300, ignored=0), schedule, "cpu", torch.bfloat16, CPU))


def test_the_bits_repeat(threads):
    hidden, weight, labels = problem(200, vocabulary=2000, dtype=torch.bfloat16)

    def run():
        stats = fastpref.token_stats(hidden, weight, labels, backend="cpu", temperature=0.2)
        return *stats, *torch.autograd.grad(stats.logprobs.sum(), (hidden, weight))

    assert all(map(torch.equal, run(), run()))


def test_a_label_ties_with_its_duplicate(threads):
    hidden, weight, _ = problem(70, vocabulary=1)
    assert fastpref.token_stats(hidden, weight.expand(333, -1), torch.arange(70), backend="cpu").is_top1.all()


LAYOUTS = [lambda x: x, lambda x: x.T.contiguous().T, lambda x: x.repeat_interleave(2, 1)[:, ::2]]
sizes = st.sampled_from([1, 31, 40, 64, 97, 200])


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@given(sizes, sizes, sizes | st.just(2100), st.sampled_from(DTYPES), st.booleans(), st.booleans(), st.data())
def test_the_gradient_matmul_rounds_once(backend, m, n, k, dtype, narrow, add, data):
    a, b = (data.draw(st.sampled_from(LAYOUTS))(torch.randn(shape).to(dtype)) for shape in ((m, k), (k, n)))
    out = torch.randn(m, n).to(dtype if narrow else torch.float32) if add else torch.full((m, n), torch.nan)
    expected = a.double() @ b.double() + (out if add else 0)
    backends.load(backend, CPU, dtype).multiply_into(
        out, a, b, add=add, scratch_bytes=data.draw(st.sampled_from([0, 2**25]))
    )
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2 + 2e-5, atol=2e-5 * k**0.5)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_sparse_steps_match_pytorch_s(kernels, threads, dtype, layout):
    hidden, weight = torch.randn(9, 37).to(dtype), layout(torch.randn(50, 37).to(dtype))
    head, ids = Head(weight, torch.randn(50), 1.0, 7.0, 1.0, start=5), torch.randint(-1, 60, (9, 4))
    assert_values(*(steps.gather_logits(head, hidden, ids) for steps in (kernels, torch_backend)), 1e-6)
    sparse = torch.tensor([2, 2, 9, 10, 10, 36]), torch.randint(-1, 50, (36,)), torch.randn(36)
    for add in (False, True):
        found, expected = torch.ones(2, 5, 37)
        kernels.sparse_multiply_into(found, *sparse, weight, add=add)
        torch_backend.sparse_multiply_into(expected, *sparse, weight, add=add)
        assert_gradient(found, expected, 1e-6)


@pytest.mark.parametrize("schedule", ["frozen", "bonus", "kl"])
def test_the_route_that_amx_takes(kernels, monkeypatch, schedule):
    if kernels._route(torch.empty(0, dtype=torch.bfloat16)) != kernels._Route.DOTS:
        pytest.skip("is this processor's own route, or above it")
    monkeypatch.setattr(kernels, "_bfloat16_route", lambda: kernels._Route.TILES)
    assert_passed(cases.check(LARGE, schedule, "cpu", torch.bfloat16, CPU))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_of_an_operand_are_copied(kernels, threads, dtype):
    source, out = kernels.new_operand(torch.empty(0, dtype=dtype), 5, 70).normal_(), torch.zeros(2, 70, dtype=dtype)
    before = source.clone()
    kernels.copy_rows(source, torch.tensor([3, 1]), out)
    kernels.copy_rows(source, torch.tensor([3, 4]), source, torch.tensor([0, 2]))
    assert torch.equal(out, before[[3, 1]])
    assert torch.equal(source, before[[3, 1, 4, 3, 4]])


@pytest.mark.parametrize("dtype", DTYPES)
def test_without_onednn(monkeypatch, dtype):
    """ATen then calls BLAS for each tile, as it does on Arm."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not matmuls.has_bfloat16_instructions()
    assert_passed(cases.check(LARGE, "frozen", "cpu", dtype, CPU))


@pytest.mark.slow
@pytest.mark.parametrize(("vectors", "onednn"), [("avx512", "AVX512_CORE"), ("avx2", "AVX2"), ("default", "SSE41")])
def test_fewer_instructions(vectors, onednn):
    available = {"AVX512": ("avx512", "avx2", "default"), "AVX2": ("default",)}
    if vectors not in available.get(torch.backends.cpu.get_cpu_capability(), ()):
        pytest.skip("is not below this processor's own route")
    held = {"ATEN_CPU_CAPABILITY": vectors, "ONEDNN_MAX_CPU_ISA": onednn}
    assert "FAILED" not in python("-m", "fastpref", "verify", "--device=cpu", "--backend=cpu", **held).stdout
