"""Two heads and the top k: what `verify`'s problems do not reach."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastpref
from fastpref import ReferenceHead, reference
from fastpref._tools.verify.accuracy import compare_divergences
from tests.support.helpers import assert_gradient, assert_passed, assert_values, problem

KINDS = ["reverse_kl", "forward_kl", "jsd"]
kinds = pytest.mark.parametrize("kind", KINDS)


def check(backend, kind, hidden, weight, labels, ref, *, in_norm=False, workspace_mib=640, **options):
    """Every value, and the gradients of the divergence under uneven weights. Returns ours."""
    leaves = [each.detach().double().requires_grad_() for each in (hidden, weight)]
    ours = {"backend": backend, "workspace_mib": workspace_mib}
    found = fastpref.token_divergence(hidden, weight, labels, ref, kind=kind, **ours, **options)
    true = reference.token_divergence(*leaves, labels, ref, kind=kind, **options)
    for actual, expected in zip(found, true, strict=True):
        assert torch.equal(actual.isinf(), expected.isinf())
        assert_values(actual.nan_to_num(math.nan, 1, -1), expected.nan_to_num(math.nan, 1, -1))
    if in_norm:
        assert_passed([compare_divergences(kind, found.divergence, true.divergence, hidden.dtype)])
    upstream = (torch.rand_like(found.divergence) + 0.5) * (256 if hidden.dtype == torch.float16 else 1)  # a loss scale
    grads = torch.autograd.grad(found.divergence, (hidden, weight), upstream)
    for grad, true_grad in zip(grads, torch.autograd.grad(true.divergence, leaves, upstream.double()), strict=True):
        assert_gradient(grad, true_grad)
    return found


@kinds
def test_the_reference_has_the_textbook_values(kind):
    p, q = torch.tensor([0.5, 0.3, 0.2]), torch.tensor([0.1, 0.1, 0.8])
    m, one = 0.25 * q + 0.75 * p, torch.ones(1)

    def kl(a, b):
        return sum(x * math.log(x / y) for x, y in zip(a, b, strict=True))

    ref = ReferenceHead(one, q.log()[:, None])
    found = reference.token_divergence(one, p.log()[:, None], torch.tensor(2), ref, kind=kind, beta=0.25)
    expected = {"reverse_kl": kl(p, q), "forward_kl": kl(q, p), "jsd": 0.25 * kl(q, m) + 0.75 * kl(p, m)}[kind]
    assert_values(torch.stack(found), [expected, math.log(0.2), math.log(0.8), -kl(p, [1, 1, 1])], 1e-6)


@kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_equal_heads_give_exactly_zero(backend, device, kind, dtype):
    hidden, weight, labels = problem(9, vocabulary=700, dtype=dtype, device=device)
    head = {"bias": torch.randn(700, device=device), "logit_scale": 0.9, "softcap": 20.0 if kind == "jsd" else None}
    ref = ReferenceHead(hidden, weight.T.contiguous().T, **head)
    found = fastpref.token_divergence(hidden, weight, labels, ref, kind=kind, temperature=0.7, backend=backend, **head)
    assert torch.equal(found.logprobs, found.ref_logprobs)
    assert not any(
        each.any() for each in (found.divergence, *torch.autograd.grad(found.divergence.sum(), (hidden, weight)))
    )


@kinds
@pytest.mark.parametrize("softcap", [None, 60.0])
def test_float32_heads_that_nearly_agree_on_large_logits_from_unlike_operands(backend, device, kind, softcap):
    """Even exact logits would miss the tolerance, once they were rounded to float32."""
    hidden, weight, labels = problem(12, vocabulary=500, device=device)
    labels[::2] = (hidden @ weight.T).argmax(1)[::2]
    near = torch.cat([hidden + 0.005 * torch.randn_like(hidden), torch.ones_like(hidden[:, :8])], 1).flip(1) * 2
    wider = torch.cat([weight, torch.full_like(weight[:, :8], 2.5)], 1).flip(1)
    ref = ReferenceHead(near.detach(), wider.detach(), logit_scale=0.5, softcap=softcap)
    options = {"bias": torch.full((500,), 20.0, device=device), "softcap": softcap, "temperature": 0.9}
    assert check(backend, kind, hidden, weight, labels, ref, in_norm=True, **options).divergence.mean() < 2e-4


@kinds
def test_heads_that_nearly_agree(backend, device, kind):
    hidden, weight, labels = problem(24, vocabulary=1500, dtype=torch.bfloat16, device=device)
    ref = ReferenceHead((hidden + 0.005 * torch.randn_like(hidden)).detach(), weight.detach())
    assert 5e-5 < reference.token_divergence(hidden, weight, labels, ref).divergence.mean() < 1.5e-4
    check(backend, kind, hidden, weight, labels, ref, in_norm=True)


@pytest.mark.parametrize("beta", [0.005, 0.995])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_lopsided_mixture_of_heads_that_nearly_agree(backend, device, beta, dtype):
    hidden, weight, labels = problem(16, vocabulary=500, dtype=dtype, device=device)
    ref = ReferenceHead((hidden + 0.005 * torch.randn_like(hidden)).detach(), weight.detach())
    check(backend, "jsd", hidden, weight, labels, ref, in_norm=True, beta=beta)


@kinds
@pytest.mark.parametrize("temperature", [1, 0.2])
def test_heads_that_have_nothing_in_common(backend, device, kind, temperature):
    hidden, weight, labels = problem(24, vocabulary=600, dtype=torch.bfloat16, device=device)
    ref = ReferenceHead(*problem(24, depth=48, vocabulary=600, dtype=torch.bfloat16, device=device)[:2])
    check(backend, kind, hidden, weight, labels, ref, temperature=temperature)


@kinds
@pytest.mark.parametrize(
    ("banning", "low"), [("policy", -math.inf), ("reference", -math.inf), ("both", -math.inf), ("reference", -1e9)]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_banned_tokens(backend, device, kind, banning, low, dtype):
    hidden, weight, labels = problem(8, vocabulary=600, dtype=dtype, device=device)
    bias = torch.zeros(600, device=device)
    bias[200:520] = low  # a whole tile, and parts of two
    labels = labels % 200
    labels[0] = 300 if low == -math.inf else 0
    ref = ReferenceHead(hidden.detach() * 0.9, weight.detach(), None if banning == "policy" else bias)
    found = check(backend, kind, hidden, weight, labels, ref, bias=None if banning == "reference" else bias)
    is_infinite = low == -math.inf and (kind, banning) in [("reverse_kl", "reference"), ("forward_kl", "policy")]
    assert found.divergence.isinf().tolist() == [is_infinite] * 8


def test_an_infinite_kl_spoils_no_other_gradient(backend, device):
    """The banned token is too unlikely for float32, and the KL is infinite all the same."""
    hidden, weight, labels = problem(8, device=device)
    bias = torch.zeros(300, device=device).index_fill(0, torch.tensor(7, device=device), -200)
    ref = ReferenceHead(hidden, weight, bias.masked_fill(bias < 0, -math.inf))
    found = fastpref.token_divergence(hidden, weight, labels, ref, bias=bias, backend=backend)
    assert found.divergence.isposinf().all()
    expected = reference.token_logprobs(hidden.double(), weight.double(), labels, bias=bias)
    assert_gradient(*(torch.autograd.grad(each.sum(), weight)[0] for each in (found.logprobs, expected)))


@kinds
@pytest.mark.parametrize(("rows", "vocabulary"), [(130, 260), (3, 1)])
def test_the_least_workspace_and_the_least_vocabulary(backend, device, kind, rows, vocabulary):
    hidden, weight, labels = problem(rows, depth=16, vocabulary=vocabulary, dtype=torch.bfloat16, device=device)
    check(backend, kind, hidden, weight, labels, ReferenceHead(hidden * 0.8, weight), workspace_mib=1e-6)


@kinds
@pytest.mark.parametrize("side", [0, 1])
def test_a_nan_stays_in_its_row_and_an_ignored_one_is_never_read(backend, device, kind, side):
    hidden, weight, labels = problem(4, device=device)
    states = [hidden.detach().clone(), hidden.detach() * 0.9]
    states[side][:2], labels[0] = math.nan, -100
    ref = ReferenceHead(states[1], weight)
    found = fastpref.token_divergence(states[0], weight, labels, ref, kind=kind, backend=backend).divergence
    assert found.isnan().tolist() == [False, True, False, False]


def test_a_frozen_head_whose_other_values_get_gradients_too():
    hidden, weight, labels = problem(40, vocabulary=600, ignored=0.2)
    ref, wide = ReferenceHead(hidden.detach() * 0.9, weight), hidden.detach().double().requires_grad_()
    found = fastpref.token_divergence(hidden, weight.detach(), labels, ref, workspace_mib=0.1)
    true = reference.token_divergence(wide, weight.detach(), labels, ref)
    for of in (lambda t: t.divergence, lambda t: t.logprobs, lambda t: t.divergence + t.entropy):
        grads = (torch.autograd.grad(of(t).sum(), x, retain_graph=True)[0] for t, x in ((found, hidden), (true, wide)))
        assert_gradient(*grads)


@pytest.mark.parametrize(("coupled", "frozen"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("shape", [(6, 8), (2, 40)])
def test_a_loss_at_hand_takes_any_upstream_gradient(coupled, frozen, shape):
    hidden, weight, labels = problem(*shape, vocabulary=512, ignored=0.2)
    weight.requires_grad_(not frozen)
    ref, scale = ReferenceHead(hidden.detach() * 0.9, weight), torch.tensor(0.3, requires_grad=True)

    def loss_fn(t):
        assert not t.ref_logprobs.requires_grad
        margins = (t.logprobs - t.ref_logprobs).sum(1)
        return (margins.std() if coupled else margins.sigmoid().sum()) + scale * t.divergence.sum()

    def gradients(library, **options):
        out = library.linear_divergence_loss(hidden, weight, labels, ref, loss_fn, **options)
        return torch.autograd.grad(-3 * out.loss + out.divergence[0].sum(), (hidden, scale, weight)[: 3 - frozen])

    for grad, true_grad in zip(gradients(fastpref, workspace_mib=0.09), gradients(reference), strict=True):
        assert_gradient(grad, true_grad)


def test_the_reference_gets_no_gradient_and_may_have_another_dtype():
    hidden, weight, labels = problem(5)
    ref = ReferenceHead(*problem(5, depth=8, dtype=torch.bfloat16)[:2])
    check("auto", "jsd", hidden, weight, labels, ref)
    fastpref.token_divergence(hidden, weight, labels, ref).divergence.sum().backward()
    assert ref.hidden.grad is ref.weight.grad is None


@pytest.mark.parametrize(
    ("change", "options", "error", "message"),
    [
        (lambda ref: ref._replace(weight=ref.weight[:256]), {}, ValueError, "V=300 and the reference V=256"),
        (lambda ref: ref._replace(hidden=ref.hidden[:2]), {}, ValueError, "In the reference head: labels must have"),
        (lambda ref: ref._replace(softcap=0), {}, ValueError, "In the reference head: softcap"),
        (lambda ref: ref._replace(weight=torch.nn.Linear(32, 300)), {}, TypeError, "reference head.*layer's .weight"),
        (tuple, {}, TypeError, "ref must be a fastpref.ReferenceHead"),
        (copy.copy, {"kind": "kl"}, ValueError, "reverse_kl, forward_kl, jsd"),
        (copy.copy, {"kind": "jsd", "beta": 1}, ValueError, "beta must be.*'reverse_kl' near 1"),
    ],
)
def test_bad_input(change, options, error, message):
    hidden, weight, labels = problem(5)
    with pytest.raises(error, match=message):
        fastpref.token_divergence(hidden, weight, labels, change(ReferenceHead(hidden, weight)), **options)


@settings(max_examples=12)
@given(
    st.sampled_from([1, 5, 32, 128]),
    st.sampled_from([128, 300, 1400]),
    st.sampled_from(["random", "rising", "equal", "banned"]),
    st.sampled_from([1e-6, 640]),
)
def test_the_top_k_of_logits_that_are_exact_and_often_tie(backend, device, k, vocabulary, order, workspace_mib):
    hidden, weight = (torch.randint(-1, 2, (size, 16), device=device).bfloat16() for size in (6, vocabulary))
    columns = torch.arange(vocabulary, device=device, dtype=torch.float32)
    bias = {"rising": columns / 4, "banned": columns.masked_fill(columns % 50 != 7, -math.inf)}.get(order)
    options = {"mask": torch.tensor([1, 1, 0, 1, 1, 1], device=device), "bias": bias, "temperature": 4}
    hidden = hidden * (order != "equal")
    found = fastpref.topk_logprobs(hidden, weight, k, backend=backend, workspace_mib=workspace_mib, **options)
    expected = reference.topk_logprobs(hidden.double(), weight.double(), k, **options)
    assert torch.equal(found.ids, expected.ids)
    assert_values(*(each.logprobs.nan_to_num(math.nan, neginf=1) for each in (found, expected)))


def test_the_top_k_feeds_gather_logprobs_even_beside_a_nan(backend, device):
    hidden, weight, _ = problem(2, 3, device=device)
    hidden, mask = hidden.detach().clone(), torch.tensor([[True, True, False]] * 2, device=device)
    hidden[0, 1:] = math.nan
    top = fastpref.topk_logprobs(hidden, weight, 4, mask=mask, backend=backend)
    assert not top.logprobs.requires_grad
    assert top.logprobs.isnan().any(-1).tolist() == [[False, True, False], [False] * 3]
    assert_values(fastpref.gather_logprobs(hidden, weight, top.ids, backend=backend)[1], top.logprobs[1])


@pytest.mark.parametrize(
    ("k", "vocabulary", "mask", "message"),
    [(0, 300, None, "at least 1"), (129, 300, None, "at most 128"), (9, 8, None, "V=8"), (1, 8, torch.ones(2), "mask")],
)
def test_a_bad_k_or_mask(k, vocabulary, mask, message):
    with pytest.raises(ValueError, match=message):
        fastpref.topk_logprobs(*problem(5, vocabulary=vocabulary)[:2], k, mask=mask)


@pytest.fixture(scope="module")
def real_states():
    """SmolLM2's last states on a text, and those of a copy whose layers were nudged. Then its head, and the labels."""
    transformers, name = pytest.importorskip("transformers"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    text = (
        "Preference training moves a model a little way from its reference. How far is measured by the KL divergence, "
    )
    text += (
        "which is small at first: 0.0001 nats a token, say.\n\ndef kl(p, q):\n    return (p * (p / q).log()).sum()\n"
    )
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    before = model.model(ids).last_hidden_state[0, :-1]
    generator = torch.Generator().manual_seed(0)
    for parameter in model.model.layers.parameters():
        parameter += 0.001 * parameter.std() * torch.randn(parameter.shape, generator=generator)
    return model.model(ids).last_hidden_state[0, :-1], before, model.lm_head.weight, ids[0, 1:]


@pytest.mark.hub
@kinds
@pytest.mark.parametrize("name", ["torch", "cpu"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float16])
def test_a_real_model_beside_its_nudged_copy(real_states, name, kind, dtype):
    """To be quick, only bfloat16 takes the whole vocabulary. Its first sixth has most of the probability."""
    size = None if dtype == torch.bfloat16 else 8192
    hidden, before, weight = (each[:size].to(dtype).requires_grad_() for each in real_states[:3])
    found = check(name, kind, hidden, weight, real_states[3] % len(weight), ReferenceHead(before, weight), in_norm=True)
    assert 1e-5 < found.divergence.mean() * (4 if kind == "jsd" else 1) < 3e-4
