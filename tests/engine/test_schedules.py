"""What each schedule multiplies and holds, and the single pass against the others."""

import pytest
import torch

import fastpref
from fastpref import reference
from fastpref._api import scores
from fastpref._losses.dpo_formulas import FORMULAS, reads
from fastpref._tools.bench.measure import with_peak_bytes
from tests.support.helpers import assert_gradient, assert_values, problem, python
from tests.support.matmuls import count_matmuls

MIB = 2**20


@pytest.fixture
def multiplied(monkeypatch):
    return count_matmuls(monkeypatch)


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


@pytest.mark.parametrize(
    ("frozen", "differentiated", "options", "matmuls"),
    [
        (False, False, {}, 3),
        (False, True, {}, 3),
        (False, True, {"softcap": 30.0}, 4),
        (True, False, {"workspace_mib": 0.01}, 2),
        (True, True, {"entropy_grad": True}, 2),
        (True, True, {"entropy_grad": True, "workspace_mib": 0.01}, 3),
        (True, True, {"entropy_grad": True, "softcap": 30.0}, 3),
        (True, True, {}, 4),
    ],
)
def test_what_the_entropy_costs(multiplied, frozen, differentiated, options, matmuls):
    hidden, weight, labels = problem(16)
    stats = fastpref.token_stats(hidden, weight.requires_grad_(not frozen), labels, **options)
    (stats.logprobs + stats.entropy if differentiated else stats.logprobs).sum().backward()
    assert multiplied(weight, labels) == matmuls


@pytest.mark.parametrize("frozen", [False, True])
def test_rlpr_with_its_bonus_is_at_the_floor(multiplied, backend, device, frozen):
    hidden, weight, labels = problem(8, 8, vocabulary=512, dtype=torch.bfloat16, device=device)
    old, advantages = torch.full((8, 8), -9.0, device=device), torch.randn(8, device=device)
    options = {"workspace_mib": 0.017, "backend": backend}
    out = fastpref.linear_rlpr_loss(hidden, weight.requires_grad_(not frozen), labels, old, advantages, **options)
    (out.loss / 3).backward()
    assert multiplied(weight, labels) == 3 - frozen


@pytest.mark.parametrize(
    ("loss_fn", "units", "matmuls"),
    [
        (lambda x: x.mean(1).exp().mean(), None, 3),
        (lambda x: torch.sub(*x.mean(1).chunk(2)).sigmoid().mean(), torch.arange(8)[:, None] % 4, 3),
        (lambda x: torch.sub(*x.mean(1).chunk(2)).sigmoid().mean(), None, 4),
        (lambda x: x.std(), None, 4),
    ],
)
@pytest.mark.parametrize("scale", [1, -0.3, 65536])
def test_a_users_loss_is_at_the_floor_unless_it_couples_its_units(multiplied, loss_fn, units, matmuls, scale):
    hidden, weight, labels = problem(8, 16, vocabulary=1024)
    (fastpref.linear_loss(hidden, weight, labels, loss_fn, units=units, workspace_mib=0.14).loss * scale).backward()
    assert multiplied(weight, labels) == matmuls


@pytest.mark.parametrize("loss_type", [name for name in FORMULAS if not reads([name], "batch")])
def test_every_dpo_loss_that_claims_separate_pairs_has_them(multiplied, loss_type):
    hidden, weight, labels = problem(8, 16, vocabulary=1024)
    options = {"loss_type": loss_type, "label_smoothing": 0.1 if loss_type == "exo_pair" else 0}
    fastpref.linear_dpo_loss(hidden, weight, labels, reference_free=True, workspace_mib=0.14, **options).loss.backward()
    assert multiplied(weight, labels) <= 3


def test_a_loss_that_wrongly_claims_them_is_still_right(monkeypatch, groups):
    monkeypatch.setitem(FORMULAS, "aot", FORMULAS["aot"]._replace(reads=("reference",)))
    hidden, weight, labels = problem(8, 16, vocabulary=1024)
    ref = reference.sequence_logprobs(hidden, weight, labels).detach() + 5 * torch.randn(8)
    loss = fastpref.linear_dpo_loss(hidden, weight, labels, ref_logps=ref, loss_type="aot", workspace_mib=0.14).loss
    logps = reference.sequence_logprobs(hidden.double(), weight.double(), labels)
    expected = fastpref.dpo_loss(*logps.chunk(2), *ref.chunk(2), loss_type="aot").loss
    assert groups == [4]
    assert_gradient(*(torch.autograd.grad(each, weight)[0] for each in (loss, expected)))


@pytest.mark.parametrize("frozen", [False, True])
def test_32_ids_cost_the_matmuls_of_one_label(multiplied, frozen):
    hidden, weight, labels = problem(16)
    fastpref.gather_logprobs(hidden, weight.requires_grad_(not frozen), torch.randint(300, (16, 32))).sum().backward()
    assert multiplied(weight, labels) == 3 - frozen


@pytest.mark.parametrize("kind", ["reverse_kl", "forward_kl", "jsd"])
@pytest.mark.parametrize(("trains", "matmuls"), [("nothing", 2), ("hidden", 3), ("both", 4)])
def test_dpo_with_an_exact_divergence_is_at_the_same_floor(multiplied, kind, trains, matmuls):
    """With four times more to store than the workspace holds."""
    hidden, weight, labels = problem(16, 8, vocabulary=1024, dtype=torch.bfloat16)
    hidden.requires_grad_(trains != "nothing"), weight.requires_grad_(trains == "both")

    def loss_fn(t):
        return dpo(t.logprobs, t.ref_logprobs) + t.divergence.mean()

    ref, options = fastpref.ReferenceHead(hidden * 0.9, weight), {"kind": kind, "units": torch.arange(16)[:, None] % 8}
    loss = fastpref.linear_divergence_loss(hidden, weight, labels, ref, loss_fn, workspace_mib=0.125, **options).loss
    if loss.requires_grad:
        loss.backward()
    assert multiplied(weight, labels) == matmuls


def dpo(logprobs, ref_logprobs):
    return fastpref.dpo_loss(*logprobs.sum(1).chunk(2), *ref_logprobs.sum(1).chunk(2)).loss


def grpo(logprobs, ref_logprobs):
    ratio, advantages = (logprobs - ref_logprobs).exp(), torch.linspace(-1, 1, len(logprobs))[:, None]
    return -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean() + 0.1 * logprobs.mean()


@pytest.mark.parametrize("kind", ["reverse_kl", "jsd"])
@pytest.mark.parametrize(
    ("objective", "shape", "dtype", "frozen", "matmuls"),
    [
        (grpo, (2, 64), torch.bfloat16, False, 4),  # no sequence fits
        (grpo, (2, 64), torch.bfloat16, True, 3),
        (dpo, (40, 8), torch.bfloat16, True, 3),  # 20 groups
        (dpo, (40, 8), torch.float32, False, 4),
        (dpo, (2, 64), torch.bfloat16, True, 4),  # no pair fits, so each term of the loss has its own Jacobian
    ],
)
def test_an_exact_divergence_beside_a_loss_that_overflows(multiplied, kind, objective, shape, dtype, frozen, matmuls):
    """The workspace holds 24 tokens."""
    hidden, weight, labels = problem(*shape, depth=8, vocabulary=1024, dtype=dtype)
    inputs = hidden, weight.requires_grad_(not frozen), labels, fastpref.ReferenceHead(hidden * 0.9, weight)
    units = torch.arange(shape[0])[:, None] % (shape[0] // 2) if objective is dpo else None

    def loss_fn(t):
        return objective(t.logprobs, t.ref_logprobs) + t.divergence.mean()

    options = {"kind": kind, "units": units, "workspace_mib": 0.058 * dtype.itemsize}
    fastpref.linear_divergence_loss(*inputs, loss_fn, **options).loss.backward()
    assert multiplied(weight, labels) == matmuls
    wide = hidden.detach().double().requires_grad_()
    reference.linear_divergence_loss(wide, weight.detach(), *inputs[2:], loss_fn, kind=kind).loss.backward()
    assert_gradient(hidden.grad, wide.grad)


@pytest.mark.parametrize(("pairs", "tokens"), [(1, 32), (8, 32), (64, 4)])
def test_where_dpo_fills_its_workspace_a_divergence_needs_two_and_a_half_times_that(multiplied, pairs, tokens):
    hidden, weight, labels = problem(2 * pairs, tokens, depth=8, vocabulary=1024, dtype=torch.bfloat16)
    fastpref.linear_dpo_loss(hidden, weight, labels, ref_hidden=hidden, workspace_mib=0.135).loss.backward()
    assert multiplied(weight, labels) == 4
    ref, units = fastpref.ReferenceHead(hidden * 0.9, weight), torch.arange(2 * pairs)[:, None] % pairs

    def loss_fn(t):
        return dpo(t.logprobs, t.ref_logprobs) + t.divergence.mean()

    options = {"units": units, "workspace_mib": 2.5 * 0.135}
    fastpref.linear_divergence_loss(hidden, weight, labels, ref, loss_fn, **options).loss.backward()
    assert multiplied(weight, labels) == 4 + 4


@pytest.mark.parametrize(("other", "matmuls"), [("logprobs", 5), ("entropy", 6)])
def test_what_a_frozen_head_pays_for_a_gradient_that_it_did_not_expect(multiplied, other, matmuls):
    hidden, weight, labels = problem(128, vocabulary=1024)
    ref = fastpref.ReferenceHead(hidden * 0.9, weight)
    found = fastpref.token_divergence(hidden, weight.detach(), labels, ref, workspace_mib=0.2)
    (found.divergence + getattr(found, other)).sum().backward()
    assert multiplied(weight, labels) == matmuls


def test_distillation_divides_a_long_sequence_unasked(multiplied):
    hidden, weight, labels = problem(1, 128, vocabulary=1024)
    ref, options = fastpref.ReferenceHead(hidden * 0.9, weight), {"workspace_mib": 0.2}
    out = fastpref.linear_divergence_loss(
        hidden, weight, labels, ref, lambda t: (t.divergence - t.logprobs).mean(), **options
    )
    out.loss.backward()
    assert multiplied(weight, labels) == 4


@pytest.mark.parametrize("kind", ["reverse_kl", "jsd"])
@pytest.mark.parametrize(("frozen", "workspace_mib", "matmuls"), [(False, 640, 4), (True, 0.2, 3), (False, 0.2, 6)])
def test_what_token_divergence_costs(multiplied, kind, frozen, workspace_mib, matmuls):
    hidden, weight, labels = problem(128, vocabulary=1024)
    ref, options = fastpref.ReferenceHead(hidden * 0.9, weight), {"kind": kind, "workspace_mib": workspace_mib}
    found = fastpref.token_divergence(hidden, weight.requires_grad_(not frozen), labels, ref, **options)
    found.divergence.sum().backward()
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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tokens"), [("auto", 640), ("torch", 64)])
@pytest.mark.parametrize("method", ["dpo", "rlpr", "jsd"])
@pytest.mark.parametrize("frozen", [False, True])
def test_memory_is_the_workspace_and_what_is_per_token(device, name, method, frozen, tokens):
    """A frozen head has no V × H buffer, and a trainable one has only its gradient: that alone is 8 MiB."""
    hidden, weight, labels = problem(8, tokens // 8, depth=64, vocabulary=32_768, device=device)
    weight.requires_grad_(not frozen)

    def step():
        inputs, options = (hidden, weight, labels), {"workspace_mib": 4, "backend": name}
        if method == "dpo":
            fastpref.linear_dpo_loss(*inputs, ref_hidden=hidden, **options).loss.backward()
        elif method == "jsd":
            ref = fastpref.ReferenceHead(hidden, weight, logit_scale=0.9)
            fastpref.linear_divergence_loss(
                *inputs, ref, lambda t: t.divergence.sum(), kind="jsd", **options
            ).loss.backward()
        else:
            fastpref.linear_rlpr_loss(*inputs, labels * 0 - 12.0, hidden.detach()[:, 0, 0], **options).loss.backward()

    if hidden.is_cuda:  # cuBLAS keeps what its first call allocates
        step()
        hidden.grad = weight.grad = None
    peak = with_peak_bytes(step, hidden.device)[1] - (0 if frozen else weight.nbytes)
    assert peak <= 4 * MIB + 5 * hidden.nbytes


@pytest.mark.slow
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


def test_a_cpu_reuses_a_small_buffer_for_a_loss_that_is_known_to_allow_it(groups):
    hidden, weight, labels = problem(8, 128, depth=8, vocabulary=16_384)
    fastpref.linear_loss(hidden, weight, labels, torch.mean, backend="cpu")
    assert groups == []
    fastpref.linear_dpo_loss(hidden, weight, labels, reference_free=True, backend="cpu")
    assert groups == [2]
