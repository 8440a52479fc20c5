"""`gather_logprobs` and `support=` against full logits."""

import math
from functools import partial

import pytest
import torch

import fastpref
from fastpref import reference
from fastpref._api.inputs import prepare
from fastpref._api.scores import scores_of
from fastpref._tools.bench.measure import with_peak_bytes
from fastpref._tools.verify.cases import schedules_run
from tests.support.helpers import assert_gradient, assert_matches, assert_values, problem


def both(name, backend, workspace_mib=640, **options):
    fused = partial(getattr(fastpref, name), backend=backend, workspace_mib=workspace_mib, **options)
    return fused, partial(getattr(reference, name), **options)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("workspace_mib", [0.02, 640])
def test_padding_repeats_and_empty_positions(backend, device, frozen, workspace_mib):
    hidden, weight, _ = problem(2, 5, vocabulary=700, device=device)
    ids = torch.randint(-1, 4, (2, 5, 6), device=device, dtype=torch.int32).mul(233).clamp(min=-1)
    ids[0, 1], ids[1, 2, :4], hidden.data[0, 1] = -1, -100, math.nan
    assert_matches(*both("gather_logprobs", backend, workspace_mib, ids=ids), hidden, weight.requires_grad_(not frozen))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("workspace_mib", [0.02, 640])
def test_distillation_near_convergence_keeps_its_accuracy(backend, device, frozen, workspace_mib):
    """The gradient is a small difference of the student's and the teacher's probabilities."""
    hidden, weight, _ = problem(16, vocabulary=700, dtype=torch.bfloat16, device=device)
    weight = (weight.detach() * 2).requires_grad_(not frozen)
    logits = reference.logits(hidden, weight).detach()
    teacher = (logits + 0.02 * torch.randn_like(logits)).softmax(-1).topk(32)
    copies = [x.detach().double().requires_grad_(x.requires_grad) for x in (hidden, weight)]
    for function, leaves in zip(
        both("gather_logprobs", backend, workspace_mib), ((hidden, weight), copies), strict=True
    ):
        (function(*leaves, teacher.indices) * teacher.values).sum().backward()
    assert_gradient(hidden.grad, copies[0].grad)
    if not frozen:
        assert_gradient(weight.grad, copies[1].grad)


@pytest.mark.parametrize("frozen", [False, True])
def test_gradients_that_sum_to_zero_and_a_second_backward(backend, device, frozen):
    hidden, weight, _ = problem(6, device=device)
    ids = torch.randperm(300, device=device)[:12].view(6, 2)
    found = fastpref.gather_logprobs(hidden, weight.requires_grad_(not frozen), ids, backend=backend).diff().sum()
    for keep in (True, False):
        assert_gradient(
            torch.autograd.grad(found, hidden, retain_graph=keep)[0], weight[ids].diff(dim=1)[:, 0].detach()
        )


def test_banned_and_improbable_ids(backend, device):
    hidden, weight, _ = problem(4, device=device)
    bias, ids = torch.zeros(300, device=device), torch.tensor([[0, 5, 9], [1, 5, 0]] * 2, device=device)
    bias[:2] = torch.tensor([-math.inf, -500])
    fused, plain = both("gather_logprobs", backend, ids=ids, bias=bias)
    assert torch.equal(fused(hidden, weight) == -math.inf, ids == 0)
    assert_matches(*(lambda h, w, f=f: f(h, w).clamp(min=-1000) for f in (fused, plain)), hidden, weight)


@pytest.mark.parametrize("shape", [(3,), (0, 3), (4, 0), (2, 1, 2, 3)])
def test_any_shape_of_ids(backend, device, shape):
    hidden, weight, _ = problem(*shape[:-1], device=device)
    assert_matches(*both("gather_logprobs", backend, ids=torch.randint(300, shape, device=device)), hidden, weight)


def with_support(*shape, **options):
    """Each support has its label in some slot, padding, and a repeat."""
    hidden, weight, labels = problem(*shape, **options)
    support = torch.randint(300, (*shape, 7), device=labels.device)
    support[..., 2], support[..., 3] = -1, support[..., 4]
    support.scatter_(-1, torch.randint_like(labels, 7)[..., None], labels[..., None])
    return hidden, weight, labels, support


@pytest.mark.parametrize("shape", [(2, 5), (0,), ()])
def test_a_support_makes_no_pass_over_the_vocabulary(backend, device, shape):
    hidden, weight, labels, support = with_support(*shape, device=device, ignored=0.3 * len(shape))
    hidden.data[labels == -100] = math.nan
    with schedules_run() as ran:
        assert_matches(*both("token_logprobs", backend, labels=labels, support=support), hidden, weight)
    assert ran == []


def test_a_support_of_one_id_is_certain(backend, device):
    hidden, weight, labels = problem(4, device=device)
    found = fastpref.token_logprobs(hidden, weight, labels, support=labels[:, None], backend=backend)
    assert not any(x.any() for x in (found, *torch.autograd.grad(found.sum(), (hidden, weight))))


@pytest.mark.parametrize("frozen", [False, True])
def test_statistics_stay_those_of_the_whole_vocabulary(backend, device, frozen):
    hidden, weight, labels, support = with_support(9, device=device, ignored=0.2)
    stats = both("token_stats", backend, labels=labels, support=support, temperature=0.7)
    assert_matches(
        *(lambda h, w, f=f: torch.stack(f(h, w)[:2]) for f in stats), hidden, weight.requires_grad_(not frozen)
    )
    assert_values(
        stats[0](hidden, weight).entropy, reference.token_stats(hidden, weight, labels, temperature=0.7).entropy
    )


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("replay", [False, True])
def test_labels_statistics_and_ids_share_one_pass(backend, device, frozen, replay):
    """The call that TRL's `score_ids` and `support_ids` make."""
    hidden, weight, labels, ids = with_support(9, device=device, ignored=0.2)
    support, padding = ids if replay else None, (ids < 0) | (labels < 0)[:, None]

    def fused(h, w):
        values, id_logprobs = scores_of(prepare(h, w, labels, support=support, backend=backend), ids=ids, stats=True)
        return torch.cat([torch.stack(values[:2], 1), id_logprobs], 1)

    def plain(h, w):
        each = [reference.token_logprobs(h, w, y, support=support) for y in ids.masked_fill(padding, -100).T]
        return torch.stack([*reference.token_stats(h, w, labels, support=support)[:2], *each], 1)

    with schedules_run() as ran:
        assert_matches(fused, plain, hidden, weight.requires_grad_(not frozen))
    assert len(ran) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["torch", "cpu"])
def test_nothing_of_size_tokens_by_ids_by_hidden_is_built(name):
    hidden, weight, labels = problem(512, depth=256, vocabulary=1024)
    ids, options = torch.randint(1024, (512, 128)), {"workspace_mib": 2, "backend": name}
    ids[:, 0] = labels

    def step():
        fastpref.gather_logprobs(hidden, weight, ids, **options).sum().backward()
        fastpref.token_logprobs(hidden, weight, labels, support=ids, **options).sum().backward()

    assert with_peak_bytes(step, hidden.device)[1] < hidden.nbytes * 128 / 4


@pytest.mark.parametrize("bad", [300, -2, 2**32 + 3])
@pytest.mark.parametrize("slot", [0, 2])
def test_a_bad_id(bad, slot):
    hidden, weight, labels = problem(4)
    ids = labels[:, None].repeat(1, 3)
    ids[1, slot] = bad
    with pytest.raises(ValueError, match=rf"Id {bad} in ids \(flat position 1, slot {slot}\).*V=300"):
        fastpref.gather_logprobs(hidden, weight, ids)
    with pytest.raises(ValueError, match=rf"Id {bad} in support .*V=300"):
        fastpref.token_logprobs(hidden, weight, labels, support=ids)


@pytest.mark.parametrize("function", [fastpref.token_logprobs, fastpref.token_stats])
@pytest.mark.parametrize(
    ("label", "support", "error", "message"),
    [
        (7, torch.tensor([[1, 2], [3, -1]]), ValueError, r"Label 7 \(flat position 1\) is not in its support"),
        (7, torch.tensor([[1, 2], [-1, -1]]), ValueError, "not in its support"),
        (-1, torch.tensor([[1, 2], [3, -1]]), ValueError, "Label -1 .*outside the vocabulary"),
        (7, torch.tensor([1, 7]), ValueError, r"support must have shape \[2, K\]"),
        (7, torch.tensor([[1.0], [7.0]]), TypeError, "support must be integer"),
    ],
)
def test_a_bad_support(function, label, support, error, message):
    with pytest.raises(error, match=message):
        function(*problem(2)[:2], torch.tensor([1, label]), support=support)


def test_ids_without_their_own_dimension():
    with pytest.raises(ValueError, match=r"ids must be \[\.\.\., K\]"):
        fastpref.gather_logprobs(*problem(2, 5))
