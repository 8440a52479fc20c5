"""What each schedule multiplies and holds, and the single pass against the others."""

import pytest
import torch

import fastpref
from fastpref import reference
from fastpref._api import scores
from fastpref._engine.backends import torch_backend
from fastpref._tools.bench.measure import with_peak_bytes
from tests.helpers import assert_gradient, assert_values, problem, python

MIB = 2**20


@pytest.fixture
def multiplied(monkeypatch):
    """Multiply-adds over the vocabulary on the torch backend, as a function of the unit to count them in."""
    counts = []

    def counting(function, size):
        return lambda *arguments, **options: counts.append(size(*arguments)) or function(*arguments, **options)

    def scanned(head, rows, *others):
        return head.weight.numel() * rows.n

    for step in ("scan", "logit_grads"):
        monkeypatch.setattr(torch_backend, step, counting(getattr(torch_backend, step), scanned))
    multiply = counting(torch_backend.multiply_into, lambda o, a, b: a.numel() * b.shape[1])
    monkeypatch.setattr(torch_backend, "multiply_into", multiply)
    return lambda weight, labels: sum(counts) / weight.numel() / int((labels != -100).sum())


@pytest.fixture
def groups(monkeypatch):
    """The number of groups in each single pass."""
    found, choose = [], scores.choose

    def recording(inputs, **known):
        plan = choose(inputs, **known)
        found.extend([len(plan.groups)] if plan.schedule == "single_pass" else [])
        return plan

    monkeypatch.setattr(scores, "choose", recording)
    return found


@pytest.mark.parametrize(("trains", "matmuls"), [("nothing", 2), ("hidden", 3), ("both", 4)])
def test_a_dpo_step_is_at_the_matmul_floor(multiplied, trains, matmuls):
    hidden, weight, labels = problem(8, 16, vocabulary=1024, ignored=0.5)
    hidden.requires_grad_(trains != "nothing"), weight.requires_grad_(trains == "both")
    loss = fastpref.linear_dpo_loss(hidden, weight, labels, ref_hidden=hidden, workspace_mib=0.15).loss
    if loss.requires_grad:
        loss.backward()
    assert multiplied(weight, labels) == matmuls


@pytest.mark.parametrize(("differentiated", "matmuls"), [(False, 3), (True, 3)])
def test_a_logged_entropy_forces_no_recomputation(multiplied, differentiated, matmuls):
    hidden, weight, labels = problem(16)
    stats = fastpref.token_stats(hidden, weight, labels)
    (stats.logprobs + stats.entropy if differentiated else stats.logprobs).sum().backward()
    assert multiplied(weight, labels) == matmuls


@pytest.mark.parametrize("workspace_mib", [0.1, 640])
def test_rows_without_a_gradient_cost_no_backward_matmul(multiplied, workspace_mib):
    hidden, weight, labels = problem(8, 16, vocabulary=1024)
    old = reference.token_logprobs(hidden, weight, labels).detach()
    old[:2] -= 1  # clipped
    advantages = torch.tensor([1, 1, 1, 1, 0, 0, -1, -1.0])
    options = {"entropy_coef": 0, "workspace_mib": workspace_mib, "backend": "torch"}
    fastpref.linear_rlpr_loss(hidden, weight, labels, old, advantages, **options).loss.backward()
    assert multiplied(weight, labels) == 1 + 2 * 0.5


@pytest.mark.parametrize("workspace_mib", [1e-6, 0.27, 0.6, 1.2, 640])
def test_the_weight_gradient_does_not_drift_at_256_pairs(workspace_mib, groups):
    hidden, weight, labels = problem(512, 2, vocabulary=1024, dtype=torch.bfloat16)
    fastpref.linear_dpo_loss(hidden, weight, labels, reference_free=True, workspace_mib=workspace_mib).loss.backward()
    wide = weight.detach().double().requires_grad_()
    fastpref.dpo_loss(*reference.sequence_logprobs(hidden.detach().double(), wide, labels).chunk(2)).loss.backward()
    assert_gradient(weight.grad, wide.grad)
    assert groups == {0.27: [8], 0.6: [4], 1.2: [2]}.get(workspace_mib, [])


@pytest.mark.parametrize(
    ("dtype", "options", "single"),
    [
        (torch.bfloat16, {}, True),
        (torch.float16, {}, False),
        (torch.bfloat16, {"loss_type": "aot"}, False),
        (torch.bfloat16, {"use_weighting": True}, False),
        (torch.bfloat16, {"reduction": "none"}, False),
    ],
)
def test_the_scheduler_leaves_the_single_pass_where_it_would_be_wrong(groups, dtype, options, single):
    inputs = problem(8, 16, vocabulary=1024, dtype=dtype)
    fastpref.linear_dpo_loss(*inputs, reference_free=True, workspace_mib=0.1, **options)
    assert bool(groups) == single


def test_the_single_pass_takes_any_upstream_gradient(backend, device, groups):
    hidden, weight, labels = problem(6, 8, vocabulary=512, device=device)

    def loss_of(workspace_mib):
        out = fastpref.linear_dpo_loss(
            hidden, weight, labels, reference_free=True, workspace_mib=workspace_mib, backend=backend
        )
        return -3 * out.loss + 0.01 * out.chosen_logps.sum()

    expected, loss = torch.autograd.grad(loss_of(640), (hidden, weight)), loss_of(0.04)
    assert groups == [3]
    assert_values(loss, loss_of(640))
    for retain in (True, False):
        for grad, true_grad in zip(
            torch.autograd.grad(loss, (hidden, weight), retain_graph=retain), expected, strict=True
        ):
            assert_gradient(grad, true_grad)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("tokens", [64, 640])
def test_memory_is_the_workspace_and_what_is_per_token(device, frozen, tokens):
    """A frozen head has no V × H buffer, and a trainable one has only its gradient: that alone is 8 MiB."""
    hidden, weight, labels = problem(8, tokens // 8, depth=64, vocabulary=32_768, device=device)
    weight.requires_grad_(not frozen)

    def step():
        fastpref.linear_dpo_loss(hidden, weight, labels, ref_hidden=hidden, workspace_mib=4).loss.backward()

    step()
    hidden.grad = weight.grad = None
    peak = with_peak_bytes(step, hidden.device)[1] - (0 if frozen else weight.nbytes)
    assert peak <= 4 * MIB + 5 * hidden.nbytes


def test_3_gib_of_logits_grow_the_process_by_less_than_384_mib():
    script = """
import resource, sys, torch, fastpref
hidden, weight = torch.randn(6144, 32, requires_grad=True), torch.randn(131_072, 32).mul_(0.5).requires_grad_()
labels = torch.randint(131_072, (6144,))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
fastpref.token_logprobs(hidden, weight, labels, workspace_mib=128).sum().backward()
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2 ** (20 if sys.platform == "darwin" else 10))
"""
    assert float(python("-c", script).stdout) < 384
