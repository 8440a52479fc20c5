"""`linear_loss` against full logits: the recipes of docs/objectives.md, and losses that break every promise."""

import re

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastpref
from fastpref import reference
from fastpref._tools.verify.accuracy import GRADIENT_TOLERANCE
from fastpref._tools.verify.cases import schedules_run
from tests.support.helpers import ROOT, assert_gradient, assert_values, problem

SMALL = 0.05  # MiB: in float32 at V = 512, room for the exponentials of 24 tokens


def assert_as_full_logits(inputs, loss_fn, *parameters, total=lambda out: out.loss, fused=None, **options):
    """Compares values and gradients, and returns the schedules that ran."""
    hidden, weight, labels = inputs
    copies = [x.detach().double().requires_grad_(x.requires_grad) for x in (hidden, weight)]
    with schedules_run() as ran:
        found = fastpref.linear_loss(*inputs, loss_fn, **{"workspace_mib": SMALL} | (fused or {}), **options)
    expected = reference.linear_loss(*copies, labels, loss_fn, **options)
    for values, true_values in zip(found, expected, strict=True):
        assert (values is None) == (true_values is None)
        if values is not None:
            assert_values(values, true_values)
    grads, true_grads = (
        torch.autograd.grad(total(out) * 0.3, [x for x in (*leaves, *parameters) if x.requires_grad])
        for out, leaves in ((found, (hidden, weight)), (expected, copies))
    )
    for grad, true_grad in zip(grads, true_grads, strict=True):
        assert_gradient(grad, true_grad.double(), GRADIENT_TOLERANCE[hidden.dtype])
    return ran


@pytest.fixture
def recipes():
    names = {}
    for source in re.findall(r"^```python\n(.*?)^```", (ROOT / "docs/objectives.md").read_text("utf-8"), re.M | re.S):
        exec(source, names)
    return names


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["gspo", "cispo", "truncated_ppo", "learned_dpo"])
def test_the_recipes_take_one_pass_and_match_full_logits(recipes, name, dtype):
    inputs = *(recipes[x].detach().to(dtype).requires_grad_() for x in ("hidden", "weight")), recipes["labels"]
    options = {"entropy": name == "truncated_ppo", "units": recipes["pairs"] if name == "learned_dpo" else None}
    parameters = [recipes["log_beta"]] if name == "learned_dpo" else []
    fused = {"workspace_mib": 0.028 * dtype.itemsize}
    assert assert_as_full_logits(inputs, recipes[name], *parameters, fused=fused, **options) == ["single_pass"]


def test_the_recipes_are_the_papers_gradients(recipes):
    """Each is a weight on ∇ log p: GSPO's is a ratio a response unless it is clipped, and CISPO's is never 0."""
    old, mask, advantages = (recipes[name] for name in ("old", "mask", "advantages"))
    logprobs = (old + mask * torch.tensor([[2.0], [2.0], [1e-4], [-0.1]])).requires_grad_()
    ratios, tokens = (logprobs.detach() - old).exp(), 13

    def gradient(name):
        return torch.autograd.grad(recipes[name](logprobs), logprobs)[0] * mask

    unclipped = torch.tensor([[0], [1], [1], [0]])
    assert_values(gradient("gspo"), -ratios * advantages * unclipped * mask / tokens / 4, 1e-6)
    assert_values(gradient("cispo"), -ratios.clamp(max=5) * advantages * mask / tokens / 4, 1e-6)


def _refuses_stand_ins(x):
    if not (x < 0).all():
        raise ValueError("a log-prob of 0")
    return x.square().mean()


def _in_place(x):
    x[:, 0] = 0
    return x.mul_(0.1).exp_().sum()


LOSSES = {
    "normalised over the batch": lambda x: ((x - x.mean()) / x.std()).exp().mean(),
    "pairs that were not declared": lambda x: torch.sub(*x.sum(1).chunk(2)).mul(0.1).sigmoid().mean(),
    "sorted": lambda x: (x.sum(1).sort().values * torch.arange(6, device=x.device)).mean(),
    "coupled through a detached value": lambda x: (x * x.detach().mean()).mean(),
    "coupled only at the real values": lambda x: x.mean() * (x[-1].detach().min() + 1).clamp(max=0) + x.mean(),
    "weakly coupled": lambda x: x.mean() + 1e-4 * x.mean().square(),
    "not finite at the stand-ins": lambda x: (-x).log().sum().square() / 1000,
    "raising at the stand-ins": _refuses_stand_ins,
    "in place": _in_place,
    "of one token": lambda x: x[3, 2],
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("frozen", [False, True])
def test_any_loss_is_right(name, frozen):
    hidden, weight, labels = problem(6, 8, vocabulary=512)
    inputs = hidden, weight.requires_grad_(not frozen), labels
    assert assert_as_full_logits(inputs, LOSSES[name]) == ["frozen_head" if frozen else "single_pass"]
    assert assert_as_full_logits(inputs, lambda x, e: LOSSES[name](x - e / 2), entropy=True) == ["single_pass"]


def test_a_random_loss_gets_the_gradient_of_the_value_that_it_returned():
    hidden, weight, labels = problem(6, 8, vocabulary=512)
    drawn = []

    def loss_fn(logprobs):
        drawn.append(torch.rand_like(logprobs))
        return (logprobs * drawn[-1]).sum()

    fastpref.linear_loss(hidden, weight, labels, loss_fn, workspace_mib=SMALL).loss.backward()
    expected = (reference.token_logprobs(hidden.double(), weight.double(), labels) * drawn[-1]).sum()
    assert_gradient(weight.grad, torch.autograd.grad(expected, weight)[0])


def test_parameters_in_the_loss_get_their_gradients():
    hidden, weight, labels = problem(6, 8, vocabulary=512, ignored=0.2)
    scale = torch.randn(8, requires_grad=True)
    assert_as_full_logits((hidden, weight, labels), lambda x: (x * scale).tanh().mean() + scale.square().sum(), scale)

    def with_penalty(library, **options):
        loss = library.linear_loss(hidden, weight, labels, lambda x: x.mean() * hidden.square().mean(), **options).loss
        return torch.autograd.grad(loss, hidden)[0]

    assert_gradient(with_penalty(fastpref, workspace_mib=SMALL), with_penalty(reference))


@pytest.mark.parametrize(
    "total",
    [
        lambda out: out.logprobs[1].sum(),
        lambda out: out.loss.square() + out.entropy[:, 0].sum(),
        lambda out: out.logprobs.mean() - 5 * out.loss,
    ],
)
def test_the_results_may_be_used_outside_the_loss(backend, device, total):
    inputs = problem(6, 8, vocabulary=512, device=device, ignored=0.1)
    options = {"entropy": True, "total": total, "fused": {"backend": backend}}
    assert assert_as_full_logits(inputs, lambda x, e: (x.exp() + e).mean(), **options) == ["single_pass"]


@pytest.mark.parametrize("workspace_mib", [SMALL, 640])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_entropy_survives_a_second_backward(backend, device, workspace_mib, frozen):
    hidden, weight, labels = problem(6, 8, vocabulary=512, device=device)
    options = {"entropy": True, "workspace_mib": workspace_mib, "backend": backend}
    out = fastpref.linear_loss(hidden, weight.requires_grad_(not frozen), labels, lambda x, e: (x + e).sum(), **options)
    first, second = (torch.autograd.grad(2 * out.loss, hidden, retain_graph=keep)[0] for keep in (True, False))
    assert torch.equal(first, second)


@pytest.mark.parametrize("entropy", [False, True])
def test_a_support(entropy):
    hidden, weight, labels = problem(6, 8, vocabulary=512, ignored=0.1)
    support = torch.cat([torch.randint(512, (6, 8, 5)), labels[..., None]], 2)
    options = {"entropy": entropy, "support": support}
    ran = assert_as_full_logits((hidden, weight, labels), lambda x, e=1: (x.exp() * e).mean(), **options)
    assert ran == (["single_pass"] if entropy else [])


@pytest.mark.parametrize("shape", [(), (48,), (2, 3, 8), (0, 8)])
def test_any_shape_of_labels(shape):
    assert_as_full_logits(problem(*shape, vocabulary=512), lambda x: x.sum())


def test_under_autocast_and_checkpointing():
    hidden, weight, labels = problem(6, 16, vocabulary=512)
    mix = torch.nn.Linear(16, 1)

    def loss_of(library, hidden, weight, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return library.linear_loss(hidden, weight, labels, lambda x: mix(x).float().sum(), **options).loss

    with schedules_run() as ran:
        loss = checkpoint(loss_of, fastpref, hidden, weight, workspace_mib=SMALL, use_reentrant=False)
    assert ran == ["single_pass"]
    rounded = weight.detach().bfloat16().float().requires_grad_()
    expected = torch.autograd.grad(loss_of(reference, hidden.bfloat16().float(), rounded), rounded)[0]
    assert_gradient(torch.autograd.grad(loss, weight)[0], expected, GRADIENT_TOLERANCE[torch.bfloat16])


@pytest.mark.parametrize("workspace_mib", [SMALL, 640])
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"loss_fn": lambda x: x.sum(1)}, ValueError, r"loss_fn must return a scalar, got shape \[6\]"),
        ({"loss_fn": lambda x: x.sum().item()}, TypeError, "loss_fn must return a scalar.*got float"),
        ({"loss_fn": lambda x: (x.sum(), {})}, TypeError, "loss_fn must return a scalar.*got tuple"),
        ({"loss_fn": lambda x: 1 / 0}, ZeroDivisionError, "division"),
        ({"loss_fn": "gspo"}, TypeError, "loss_fn must be a function"),
        ({"units": torch.arange(6)}, ValueError, r"units must broadcast.*\[6, 8\], got \[6\]"),
        ({"units": torch.zeros(6, 1)}, TypeError, "units must be an integer tensor"),
        ({"temprature": 0.5}, TypeError, "temprature"),
    ],
)
def test_bad_arguments(workspace_mib, change, error, message):
    options = {"loss_fn": torch.sum, "workspace_mib": workspace_mib} | change
    with pytest.raises(error, match=message):
        fastpref.linear_loss(*problem(6, 8, vocabulary=512), **options)
