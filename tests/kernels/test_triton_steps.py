"""The Triton backend's small steps against their PyTorch twins, and the cuBLAS calls. Schedules test the others."""

import math
import warnings
from functools import partial

import pytest
import torch

import fastpref
from fastpref._engine import cublas
from fastpref._engine.backends import torch_backend
from fastpref._engine.head import Head, padded
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import Results, write_logprobs
from tests.support.helpers import assert_matches, assert_values, problem

triton_backend = pytest.importorskip("fastpref._engine.backends.triton_backend")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
N, H, V = 19, 24, 300


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(found, expected, **tolerances):
    torch.testing.assert_close(found, expected, equal_nan=True, **tolerances)


def scanned(backend, dtype, slots=None, logprobs=None):
    """Row 0 has a banned label, row 1 is all but certain, row 2 moves its shift and row 3 is NaN."""
    torch.manual_seed(0)
    hidden, weight, bias = normal(N, H), normal(V, H) * 0.6, normal(V)
    labels = torch.randint(1, V, (N,)).to(DEVICE)
    labels[0], bias[0], hidden[1], hidden[2], hidden[3] = 0, -math.inf, 8 * weight[labels[1]], 9 * hidden[2], math.nan
    head = Head(weight.to(dtype), bias, logit_scale=1.0, softcap=None, temperature=0.8)
    rows, stored = Rows(hidden.to(dtype), labels, slots), torch.zeros(N, padded(V), dtype=dtype, device=DEVICE)
    state = backend.start_state(head, rows)
    backend.scan(head, rows, state, stats=True, scratch_bytes=2**20, stored=stored, logprobs=logprobs)
    return head, state, stored


@pytest.mark.parametrize("scattered", [False, True])
def test_results(scattered):
    size, index = (2 * N, torch.arange(N, device=DEVICE) * 2) if scattered else (N, None)
    found, expected = (Results.allocate(normal(size), stats=True, filled=False) for _ in range(2))
    head, state, _ = scanned(triton_backend, torch.float32, index, found.logprobs)
    triton_backend.write_stats(head, state, V, found, index)
    write_logprobs(state, expected.logprobs, index)
    torch_backend.write_stats(head, state, V, expected, index)
    assert_close(found.logprobs, expected.logprobs, rtol=1e-5, atol=0)
    assert_close(found, expected)
    assert -1e-12 < found.logprobs[1 + scattered] < 0


@pytest.mark.parametrize("entropy", [False, True])
def test_gradient_terms(entropy):
    head, state, _ = scanned(torch_backend, torch.float32)
    grads = normal(2 * N)[::2], normal(1).expand(N) if entropy else None
    found, expected = (backend.gradient_terms(head, state, *grads) for backend in (triton_backend, torch_backend))
    assert_close(found, expected, rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("width", [256, 7, V])
def test_gradients_from_stored_exponentials(dtype, width):
    head, state, stored = scanned(torch_backend, dtype)
    terms = torch_backend.gradient_terms(head, state, normal(N), normal(N))
    expected, apart = stored.clone(), stored.new_zeros(N, width)
    torch_backend.exp_to_grads(head, state, terms, stored[:, :width], expected[:, :width])
    triton_backend.exp_to_grads(head, state, terms, stored[:, :width], apart)
    triton_backend.exp_to_grads(head, state, terms, stored[:, :width], stored[:, :width])
    assert_close(stored, expected)
    assert_close(apart, expected[:, :width])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("softcap", [None, 4.0])
def test_gathered_logits(dtype, softcap):
    weight = normal(V, 50, dtype=dtype).T  # column-major, and longer than a block
    weight[0] = weight[-1] = math.nan  # the rows that a clamped id would read
    head = Head(weight, normal(50) if softcap else None, logit_scale=0.1, softcap=softcap, temperature=1.0, start=10)
    hidden, ids = normal(3, V, dtype=dtype), torch.randint(11, 59, (3, 21)).to(DEVICE)
    ids[:, :3] = torch.tensor([-1, 9, 60])
    assert_values(triton_backend.gather_logits(head, hidden, ids), torch_backend.gather_logits(head, hidden, ids))


@pytest.mark.parametrize(("dtype", "out_dtype"), [*zip(DTYPES, DTYPES, strict=True), (torch.bfloat16, torch.float32)])
@pytest.mark.parametrize("width", [1, 1030])
@pytest.mark.parametrize("add", [False, True])
def test_sparse_products(dtype, out_dtype, width, add):
    offsets, dense = torch.tensor([2, 2, 3, 22, 22, 30], device=DEVICE), normal(width, 9, dtype=dtype).T
    index, values, out = torch.randint(9, (30,)).to(DEVICE), normal(30), normal(5, width, dtype=out_dtype)
    index[5::4], values[5::4] = -1, math.nan
    expected = out.clone()
    triton_backend.sparse_multiply_into(out, offsets, index, values, dense, add=add)
    torch_backend.sparse_multiply_into(expected, offsets, index, values, dense, add=add)
    assert_close(out, expected)


@pytest.mark.parametrize("vocab_size", [300, 500])  # the last half is empty, or ragged
@pytest.mark.parametrize("names", [["logprobs"], ["logprobs", "entropy"]])  # stored, or recomputed
def test_a_softcap_tile_in_two_halves(vocab_size, names):
    hidden, weight, labels = problem(9, vocabulary=vocab_size, dtype=torch.bfloat16, device=DEVICE)
    bias, labels[0] = normal(vocab_size, dtype=torch.bfloat16), vocab_size - 1
    with torch.no_grad():
        hidden[1] *= 30  # moves its shift

    def scores(library, hidden, weight, **options):
        found = library.token_stats(hidden, weight, labels, bias=bias.to(hidden.dtype), softcap=30.0, **options)
        return torch.stack([getattr(found, name) for name in names])

    assert_matches(partial(scores, fastpref, backend="triton"), partial(scores, fastpref.reference), hidden, weight)


def test_a_banned_label_leaves_the_state_finite():
    _, found, _ = scanned(triton_backend, torch.bfloat16)
    _, expected, _ = scanned(torch_backend, torch.bfloat16)
    assert_close(found[:3], expected[:3], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layout", ["offset", "column-major"])
def test_a_weight_that_cannot_be_loaded_ahead_warns(monkeypatch, layout):
    monkeypatch.setattr(triton_backend, "_LARGE_WEIGHT", V * H)
    weight = normal(V * H + 2)[2:].view(V, H) if layout == "offset" else normal(H, V).T
    hidden, labels = normal(2, H), torch.arange(2, device=DEVICE)
    with pytest.warns(UserWarning, match="aligned to 16 bytes"):
        found = fastpref.token_logprobs(hidden, weight, labels, backend="triton")
    with warnings.catch_warnings(action="error", category=UserWarning):
        advised = weight.clone(memory_format=torch.contiguous_format)
        assert_values(found, fastpref.token_logprobs(hidden, advised, labels, backend="triton"))


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_odd_vocabulary_is_multiplied_in_aligned_extents(monkeypatch, add, transposed):
    extents, addmm = [], cublas._addmm
    monkeypatch.setattr(cublas, "_addmm", lambda out, a, b, add: extents.append(max(a.shape)) or addmm(out, a, b, add))
    exp_logits = normal(4, 512)[:, :301]
    a = exp_logits.T if transposed else exp_logits
    b, out = normal(a.shape[1], H), normal(a.shape[0], H)
    expected = a.double() @ b.double() + add * out
    cublas.multiply_into(out, a, b, add=add)
    assert_values(out, expected)
    assert extents == [296, 5]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_flags_for_narrow_sums_are_off_during_a_product_and_then_restored(monkeypatch, request, dtype):
    flags, names = torch.backends.cuda.matmul, cublas._NARROW_SUMS[dtype]
    for name in names:
        request.addfinalizer(partial(setattr, flags, name, getattr(flags, name)))
        setattr(flags, name, True)

    def failing(*arguments):
        raise RuntimeError(f"flags on: {[name for name in names if getattr(flags, name)]}")

    monkeypatch.setattr(cublas, "_addmm", failing)
    with pytest.raises(RuntimeError, match=r"flags on: \[\]"):
        cublas.multiply_into(*normal(3, 8, 8, dtype=dtype), add=False)
    assert all(getattr(flags, name) for name in names)
