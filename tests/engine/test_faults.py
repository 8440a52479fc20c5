"""Kinds of input that have broken other fused losses, each with its right answer."""

import math
from functools import partial

import pytest
import torch

import fastpref
from fastpref import reference
from fastpref._engine import cublas, matmuls
from fastpref._engine.backends import torch_backend
from fastpref._tools.verify import cases
from fastpref._tools.verify.accuracy import GRADIENT_TOLERANCE
from tests.support.helpers import assert_gradient, assert_matches, assert_passed, assert_values, problem


@pytest.fixture
def logprobs(backend):
    return partial(fastpref.token_logprobs, backend=backend)


@pytest.fixture
def matches(logprobs):
    """Compare with the reference, with the head trainable and then frozen."""

    def check(hidden, weight, labels, **options):
        both = partial(logprobs, labels=labels, **options), partial(reference.token_logprobs, labels=labels, **options)
        assert_matches(*both, hidden, weight)
        assert_matches(*both, hidden, weight.detach())

    return check


@pytest.fixture
def with_logits(device):
    """Inputs for one token whose logits are `values`."""

    def make(values, label, dtype=torch.float32):
        weight = torch.tensor(values, dtype=dtype, device=device)[:, None].requires_grad_()
        return weight.new_ones(1, 1).requires_grad_(), weight, torch.tensor([label], device=device)

    return make


@pytest.mark.parametrize("huge", ["hidden", "weight"])
@pytest.mark.slow
def test_offsets_past_32_bits(logprobs, device, huge):
    hidden, weight, labels = problem(3, vocabulary=3, dtype=torch.float16, device=device)
    inputs = {"hidden": hidden.detach(), "weight": weight.detach(), "labels": labels}
    spread = torch.empty(2**31 + 32, dtype=torch.float16, device=device).as_strided((3, 32), (2**30, 1))
    assert torch.equal(logprobs(**inputs | {huge: spread.copy_(inputs[huge])}), logprobs(**inputs))


def test_vocabulary_tail(logprobs, with_logits):
    hidden, weight, labels = with_logits([-200.0] * 37, 36)
    found = logprobs(hidden, weight, labels)
    assert_values(found, [-3.6109])
    found.backward()
    assert hidden.grad.isfinite().all()
    assert_values(weight.grad[:, 0], [-1 / 37] * 36 + [36 / 37])


@pytest.mark.parametrize(
    ("dtype", "temperature"), [(torch.float32, 1), (torch.float32, 0.01), (torch.bfloat16, 0.01), (torch.float16, 1)]
)
def test_improbable_label(matches, with_logits, dtype, temperature):
    matches(*with_logits([0.0] * 300 + [5000.0, -5000.0, 4992.0], 301, dtype), temperature=temperature)


@pytest.mark.parametrize("frozen", [False, True])
def test_certain_label(logprobs, with_logits, frozen):
    hidden, weight, labels = with_logits([30.0] + [0.0] * 36, 0)
    found = logprobs(hidden, weight.requires_grad_(not frozen), labels)
    found.backward()
    rest = 36 * math.exp(-30)
    assert found.item() == pytest.approx(-rest, rel=1e-4, abs=0)
    assert hidden.grad.item() == pytest.approx(30 * rest, rel=1e-4, abs=0)
    assert frozen or weight.grad[0].item() == pytest.approx(rest, rel=1e-4, abs=0)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("dtype", "workspace_mib"), [(torch.float32, 640), (torch.bfloat16, 0.01), (torch.float16, 1)])
def test_a_label_that_the_bias_bans(backend, device, frozen, dtype, workspace_mib):
    """The first 300 columns are banned too, which is more than a whole tile."""
    hidden, weight, _ = problem(4, vocabulary=600, dtype=dtype, device=device)
    labels, bias = torch.tensor([5, 599, 400, 299], device=device), torch.zeros(600, device=device)
    bias[:300] = bias[599] = -math.inf
    fused = partial(fastpref.token_stats, labels=labels, bias=bias, backend=backend, workspace_mib=workspace_mib)
    plain = partial(reference.token_stats, labels=labels, bias=bias)
    found, expected = fused(hidden, weight), plain(hidden.double(), weight.double())
    assert (found.logprobs == -math.inf).tolist() == [True, True, False, True]
    assert_values(found.log_sum_sq_probs, expected.log_sum_sq_probs)
    weight.requires_grad_(not frozen)
    assert_matches(lambda h, w: fused(h, w).entropy, lambda h, w: plain(h, w).entropy, hidden, weight)
    grads = [torch.autograd.grad(each.logprobs.sum(), hidden)[0] for each in (fused(hidden, weight), expected)]
    assert_gradient(grads[0], grads[1].double())


@pytest.mark.parametrize("deviation", [1, 3, 14])
def test_the_entropy_alone_from_bfloat16_exponentials(backend, device, deviation):
    """In a peaked row, the gradient of the largest logit is a small difference."""
    hidden, weight, labels = problem(32, vocabulary=512, dtype=torch.bfloat16, device=device)
    fused, plain = partial(fastpref.token_stats, backend=backend), reference.token_stats
    weight = (weight.detach() * deviation / 3).requires_grad_()
    assert_matches(*(lambda h, w, f=f: f(h, w, labels).entropy for f in (fused, plain)), hidden, weight)


@pytest.mark.parametrize("label", [37, -1, 2**32 + 3])
def test_bad_label(logprobs, with_logits, label):
    with pytest.raises(ValueError, match=f"Label {label} .*V=37"):
        logprobs(*with_logits([0.0] * 37, label))


@pytest.mark.parametrize("tokens", [0, 5])
@pytest.mark.parametrize("frozen", [False, True])
def test_nothing_to_score(backend, device, tokens, frozen):
    hidden, weight, labels = problem(2, tokens, device=device, ignored=1)
    out = fastpref.linear_dpo_loss(
        hidden, weight.requires_grad_(not frozen), labels, ref_hidden=hidden, backend=backend
    )
    out.loss.backward()
    assert out.chosen_logps.tolist() == [0]
    assert out.loss.item() == pytest.approx(math.log(2))
    assert not hidden.grad.any()
    assert frozen or not weight.grad.any()


@pytest.mark.parametrize("loss_type", ["sigmoid_norm", "ipo_norm", "simpo"])
def test_one_empty_completion(backend, device, loss_type):
    hidden, weight, labels = problem(4, 5, device=device)
    options = {"loss_type": loss_type, "reduction": "none", "reference_free": True, "backend": backend}
    whole = fastpref.linear_dpo_loss(hidden, weight, labels, **options).loss
    labels[0] = -100
    losses = fastpref.linear_dpo_loss(hidden, weight, labels, **options).loss
    assert all(x.isfinite().all() for x in (losses, *torch.autograd.grad(losses.sum(), (hidden, weight))))
    assert_values(losses[1], whole[1])


def test_nan_in_a_masked_row(matches, device):
    hidden, weight, labels = problem(5, device=device)
    hidden.data[2], labels[2] = math.nan, -100
    matches(hidden, weight, labels)


@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
def test_nan_in_a_scored_row(backend, device, softcap, poison):
    hidden, weight, labels = problem(5, device=device)
    hidden.data[2] = poison
    stats = fastpref.token_stats(hidden, weight, labels, softcap=softcap, backend=backend)
    for values in (stats.logprobs, stats.entropy):
        assert values.isnan().tolist() == [False, False, True, False, False]
    assert not stats.is_top1[2]


def test_nan_in_the_weight_reaches_every_token(logprobs, device):
    hidden, weight, labels = problem(5, device=device)
    weight.data[299] = math.nan
    assert logprobs(hidden, weight, labels % 299).isnan().all()


def test_strides(logprobs, device):
    hidden, weight, _ = problem(2, 7, device=device)
    labels = torch.randint(300, (2, 6, 3), device=device)[..., 0]
    column_major = weight.detach().T.contiguous().requires_grad_()

    def of(function):
        return lambda h, w: function(h[:, :-1], w.T, labels)

    assert_matches(of(logprobs), of(reference.token_logprobs), hidden, column_major)


@pytest.mark.parametrize("depth", [20, 32])
def test_alignment(matches, device, depth):
    *tensors, labels = problem(7, depth=depth, dtype=torch.bfloat16, device=device)
    buffers = [torch.nn.functional.pad(x.detach().flatten(), (1, 1), value=math.nan) for x in tensors]
    matches(*(b[1:-1].view(x.shape).requires_grad_() for b, x in zip(buffers, tensors, strict=True)), labels)
    assert all(buffer[[0, -1]].isnan().all() for buffer in buffers)


@pytest.fixture
def unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("schedule", cases.SCHEDULES)
def test_no_unwritten_memory_lies_beside_an_operand(unwritten_memory_is_nan, monkeypatch, schedule):
    """On AMX, PyTorch 2.13's matmul reads past a slice's last column."""

    def multiply_into(out, a, b, **options):
        assert not any(x.new_empty(0).set_(x.untyped_storage()).isnan().any() for x in (a, b))
        matmuls.multiply_into(out, a, b, **options)

    monkeypatch.setattr(torch_backend, "multiply_into", multiply_into)
    assert_passed(cases.check(cases.PROBLEMS["ragged"], schedule, "torch", torch.bfloat16, "cpu"))


@pytest.mark.parametrize(("capability", "widened"), [((7, 5), True), ((8, 0), False)])
def test_bfloat16_is_widened_on_a_gpu_that_lacks_it(monkeypatch, capability, widened):
    class OnGpu(torch.Tensor):
        is_cuda, is_cpu = True, False

    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(cublas, "_has_bfloat16", cublas._has_bfloat16.__wrapped__)
    monkeypatch.setattr(cublas, "multiply_into", lambda out, *operands, add: out.fill_(-1))
    ones = torch.ones(3, 257, dtype=torch.bfloat16).as_subclass(OnGpu)
    matmuls.multiply_into(out := torch.empty(3, 3), ones, ones.T, add=False, scratch_bytes=0)
    assert out.unique().tolist() == matmuls.product(ones, ones.T).unique().tolist() == [257 if widened else -1]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("weights", [None, [0, 1, -2, 0.5]])
def test_upstream_gradient(logprobs, device, frozen, weights):
    hidden, weight, labels = problem(4, device=device)
    leaves = [hidden] if frozen else [hidden, weight]

    def loss_of(found):
        loss = found.sum() if weights is None else (found * found.new_tensor(weights)).sum()
        loss *= 2
        return loss

    expected = torch.autograd.grad(loss_of(reference.token_logprobs(hidden.double(), weight.double(), labels)), leaves)
    loss = loss_of(logprobs(hidden, weight.requires_grad_(not frozen), labels))
    for _ in range(2):
        for grad, true_grad in zip(torch.autograd.grad(loss, leaves, retain_graph=True), expected, strict=True):
            assert_gradient(grad, true_grad)


def test_float16_loss_scaling(backend, device):
    hidden, weight, labels = problem(2, 4, vocabulary=32_000, dtype=torch.float16, device=device)
    copies = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    options = {"reference_free": True, "beta": 1e-4, "workspace_mib": 0.4}
    (fastpref.linear_dpo_loss(hidden, weight, labels, backend=backend, **options).loss * 1024).backward()
    (fastpref.dpo_loss(*reference.sequence_logprobs(*copies, labels).chunk(2), beta=1e-4).loss * 1024).backward()
    assert_gradient(hidden.grad, copies[0].grad, 5e-4)
    assert_gradient(weight.grad, copies[1].grad, 5e-4)


def test_low_precision_sums(logprobs, device):
    hidden = torch.ones(1024, 1, dtype=torch.bfloat16, device=device)
    weight = hidden.new_zeros(2, 1).requires_grad_()
    logprobs(hidden, weight, torch.zeros(1024, dtype=torch.long, device=device), workspace_mib=1e-6).sum().backward()
    assert weight.grad[:, 0].tolist() == [512, -512]


def test_long_sequence(backend, device):
    hidden = torch.ones(1, 4096, 8, dtype=torch.bfloat16, device=device)
    labels = torch.zeros(1, 4096, dtype=torch.long, device=device)
    found = fastpref.sequence_logprobs(hidden, hidden.new_zeros(37, 8), labels, backend=backend)
    assert found.item() == pytest.approx(-14790.32, abs=0.01)


def test_softcap_order(logprobs, with_logits):
    inputs = with_logits([100.0, 0.0], 1)
    assert_values(logprobs(*inputs, softcap=30), [-29.9237])
    assert_values(logprobs(*inputs, softcap=30, logit_scale=0.5, temperature=2), [-13.9666])


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("workspace_mib", [640, 1e-6])
def test_a_saturated_softcap_has_no_gradient(logprobs, with_logits, frozen, workspace_mib):
    hidden, weight, labels = with_logits([5000.0, 290.0, -290.0, -1e9, 3000.0], 2)
    logprobs(hidden, weight.requires_grad_(not frozen), labels, softcap=30, workspace_mib=workspace_mib).backward()
    assert not hidden.grad.any()
    assert frozen or not weight.grad.any()


def test_bias(logprobs, device):
    zeros, bias = torch.zeros(2, 8, device=device), torch.tensor([0, math.log(3)], device=device)
    assert_values(logprobs(zeros + 1, zeros, torch.arange(2, device=device), bias=bias), [-1.3863, -0.2877])


def test_entropy_gradient(backend, with_logits):
    hidden, weight, labels = with_logits([1.0, 0.0], 0)
    entropy = fastpref.token_stats(hidden, weight, labels, backend=backend).entropy
    entropy.backward()
    assert_values(entropy, [0.5822])
    assert_values(weight.grad[:, 0], [-0.1966, 0.1966])


@pytest.mark.parametrize("autocast", [False, True])
def test_mixed_dtypes(logprobs, device, autocast):
    hidden, weight, labels = problem(9, device=device)
    hidden = hidden.detach().bfloat16().requires_grad_()
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        found = logprobs(hidden, weight, labels)
    found.sum().backward()
    copies = [x.detach().double().requires_grad_() for x in (hidden, weight.bfloat16() if autocast else weight)]
    expected = reference.token_logprobs(*copies, labels)
    expected.sum().backward()
    assert_values(found, expected)
    assert (hidden.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert_gradient(hidden.grad, copies[0].grad)
    assert_gradient(weight.grad, copies[1].grad, GRADIENT_TOLERANCE[torch.bfloat16] if autocast else None)


def test_packed_boundary(backend, device):
    hidden, weight, labels = problem(5, device=device)
    tokens = fastpref.token_logprobs(hidden, weight, labels, backend=backend)
    found = fastpref.sequence_logprobs(hidden, weight, labels, cu_seqlens=torch.tensor([0, 3, 5]), backend=backend)
    assert_values(found, torch.stack([tokens[:3].sum(), tokens[3:].sum()]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"labels": torch.zeros(2, 4, dtype=torch.long)}, ValueError, r"not shifted here.*hidden\[:, :-1\]"),
        ({"labels": torch.zeros(2, 5)}, TypeError, r"integer token ids.*\.long\(\)"),
        ({"labels": [[0] * 5] * 2}, TypeError, "labels must be a tensor"),
        ({"weight": torch.zeros(32, 300)}, ValueError, "Transpose"),
        ({"weight": torch.zeros(0)}, ValueError, "ZeRO-3"),
        ({"weight": torch.zeros(300, 32, dtype=torch.int8)}, TypeError, "Cast it"),
        ({"weight": torch.nn.Linear(32, 300)}, TypeError, r"\.weight"),
        ({"weight": torch.zeros(300, 32, device="meta")}, ValueError, "meta.*one device"),
        ({"bias": torch.zeros(1)}, ValueError, r"bias must have shape \[V\]"),
        ({"temperature": 0}, ValueError, "temperature.*greater than 0"),
        ({"temperature": math.nan}, ValueError, "temperature"),
        ({"softcap": 0}, ValueError, "Use None"),
        ({"workspace_mib": -1}, ValueError, "workspace_mib"),
        ({"backend": "cuda"}, ValueError, "auto, triton, torch"),
        ({"reduction": "none"}, ValueError, "sum, mean"),
        ({"cu_seqlens": torch.tensor([0, 10])}, ValueError, "Flatten"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    arguments = dict(zip(("hidden", "weight", "labels"), problem(2, 5), strict=True), backend=backend)
    with pytest.raises(error, match=message):
        fastpref.sequence_logprobs(**arguments | change)


@pytest.mark.parametrize("offsets", [[3, 2], [0, 3], [0, 4, 3, 5], [0, 9]])
def test_bad_offsets(offsets):
    with pytest.raises(ValueError, match="offsets, not lengths"):
        fastpref.sequence_logprobs(*problem(5), cu_seqlens=torch.tensor(offsets))


def test_odd_number_of_rows():
    with pytest.raises(ValueError, match=r"even number of rows, got 3. Concatenate"):
        fastpref.linear_dpo_loss(*problem(3, 5), reference_free=True)


def test_a_kernel_failure_is_not_hidden(device, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr("fastpref.kernels.scan.scan", lambda *arguments, **options: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fastpref.token_logprobs(*problem(5, device=device), backend="auto" if device == "cuda" else "triton")
