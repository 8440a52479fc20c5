"""The DPO family against TRL's outputs, the original code's and the papers' formulas."""

import itertools
import math
import typing

import mpmath
import pytest
import torch
from torch.nn.functional import logsigmoid

import fastpref
from fastpref import reference
from fastpref._losses.dpo_formulas import FORMULAS, loss_names, reads
from fastpref._losses.dpo_objective import DPOObjective
from fastpref._losses.options import DPOOptions, LossType
from tests.support.helpers import assert_gradient, assert_values, doubles, golden, problem

GOLDEN = golden("dpo_trl")
MASK, REFERENCE = doubles(GOLDEN["mask"]), doubles(GOLDEN["ref_logps"])
LENGTHS = dict(zip(("chosen_lengths", "rejected_lengths"), MASK.sum(1).chunk(2), strict=True))


def trl_loss(logprobs, loss_type, ld_alpha=None, use_weighting=False, **options):
    """TRL's options in our terms. It ignores some where we refuse them, and its sigmoid is not smoothed."""
    names = ["ipo_norm" if name == "ipo" else name for name in loss_type]
    renamed = {"f_divergence_type": "f_divergence", "f_alpha_divergence_coef": "f_alpha"}
    options = {renamed.get(name, name): value for name, value in options.items()}
    if not reads([name for name in names if name != "sigmoid"], "epsilon"):
        options.pop("label_smoothing", None)
    if use_weighting:
        options["weights"] = fastpref.wpo_weights(logprobs, doubles(GOLDEN["policy_log_sum_sq_probs"]), MASK)
    if "sft" in names:
        options["sft_logps"] = (logprobs * MASK).sum(1)[:4]
    sums = [fastpref.desensitized_logps(x, MASK, 1 if ld_alpha is None else ld_alpha) for x in (logprobs, REFERENCE)]
    return fastpref.dpo_loss(*sums[0].chunk(2), *sums[1].chunk(2), loss_type=names, **LENGTHS, **options)


def assert_golden(loss, logprobs, case, tolerance):
    assert_values(loss, doubles(case["loss"]), tolerance)
    assert_values(torch.autograd.grad(loss, logprobs)[0], doubles(case["grad_policy_logps"]), tolerance)


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: str(case["options"]))
def test_trl(case):
    logprobs = doubles(GOLDEN["policy_logps"]).requires_grad_()
    assert_golden(
        trl_loss(logprobs, **case["options"]).loss, logprobs, case, 1e-10 if case["float_bits"] == 64 else 1e-5
    )


@pytest.mark.parametrize("options", GOLDEN["rejected_options"], ids=str)
def test_what_trl_refuses(options):
    with pytest.raises(ValueError, match=r"f_divergence|weights|label_smoothing"):
        trl_loss(doubles(GOLDEN["policy_logps"]), **options)


@pytest.mark.parametrize("case", GOLDEN["original_dpo_cases"], ids=lambda case: str(case["options"]))
def test_original_code(case):
    logprobs, options = doubles(GOLDEN["policy_logps"]).requires_grad_(), dict(case["options"])
    ref = () if options.pop("reference_free", False) else (REFERENCE * MASK).sum(1).chunk(2)
    loss_type = "ipo" if options.pop("ipo", False) else "sigmoid"
    out = fastpref.dpo_loss(*(logprobs * MASK).sum(1).chunk(2), *ref, loss_type=loss_type, reduction="none", **options)
    assert_values(out.loss, doubles(case["per_pair_loss"]), 1e-10)
    assert_golden(out.loss.mean(), logprobs, case, 1e-10)
    assert not out.chosen_rewards.requires_grad
    if ref:
        assert_values(torch.stack(out[1:]), doubles([case["chosen_rewards"], case["rejected_rewards"]]), 1e-10)


def log_odds(log_p):
    return torch.log(log_p.exp() / (1 - log_p.exp()))


PAPERS = {
    "simpo": lambda c, r, m, n: -logsigmoid(0.3 * c / m - 0.3 * r / n - 0.5),
    "orpo": lambda c, r, m, n: -c / m - 0.3 * logsigmoid(log_odds(c / m) - log_odds(r / n)),
    "cpo": lambda c, r, m, n: -c / m - logsigmoid(0.3 * c - 0.3 * r),
}


@pytest.mark.parametrize("name", PAPERS)
def test_reference_free_relatives(name):
    sums, m, n = doubles([[-4.0], [-9.0]]).requires_grad_(), doubles([3]), doubles([5])
    ours = fastpref.dpo_loss(*sums, loss_type=name, beta=0.3, chosen_lengths=m, rejected_lengths=n).loss
    theirs = PAPERS[name](*sums, m, n).sum()
    assert_values(ours, theirs, 1e-12)
    assert_gradient(*(torch.autograd.grad(loss, sums)[0] for loss in (ours, theirs)))


@pytest.mark.parametrize("workspace_mib", [0.06, 640])
@pytest.mark.parametrize(
    "options",
    [
        *({"loss_type": name} | ({"label_smoothing": 0.1} if reads([name], "epsilon") else {}) for name in FORMULAS),
        {"f_divergence": "js_divergence", "weights": torch.tensor([1, 0, 2.0]), "reduction": "sum"},
        {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3], "ld_alpha": 0.4},
        {"use_weighting": True, "temperature": 3.0},
    ],
    ids=str,
)
def test_from_hidden_states(options, workspace_mib):
    hidden, weight, labels = problem(6, 9, dtype=torch.float64, ignored=0.3)
    names, mask = loss_names(options.get("loss_type", "sigmoid")), labels != -100
    ref = (
        {"ref_hidden": hidden.detach() * 0.9, "ref_weight": weight.detach() * 1.1} if reads(names, "reference") else {}
    )
    out = fastpref.linear_dpo_loss(hidden, weight, labels, workspace_mib=workspace_mib, **ref, **options)

    plain = dict(options)
    temperature, alpha = plain.pop("temperature", 1), plain.pop("ld_alpha", 1)
    stats = reference.token_stats(hidden, weight, labels, temperature=temperature)
    tokens = [
        stats.logprobs,
        *([reference.token_logprobs(*ref.values(), labels, temperature=temperature)] if ref else []),
    ]
    sums = [half for x in tokens for half in fastpref.desensitized_logps(x, mask, alpha).chunk(2)]
    if plain.pop("use_weighting", False):
        plain["weights"] = fastpref.wpo_weights(stats.logprobs, stats.log_sum_sq_probs, mask)
    if alpha != 1:
        plain["sft_logps"] = stats.logprobs[:3].sum(1)
    expected = fastpref.dpo_loss(*sums, chosen_lengths=mask[:3].sum(1), rejected_lengths=mask[3:].sum(1), **plain)
    for found, wanted in zip(out, (*expected, *sums[:2]), strict=True):
        assert_values(found, wanted, 1e-9)
    for grads in zip(*(torch.autograd.grad(x.loss, (hidden, weight)) for x in (out, expected)), strict=True):
        assert_gradient(*grads)


def test_a_precomputed_reference_equals_a_live_one():
    inputs = problem(4, 5)
    ref_logps = fastpref.sequence_logprobs(inputs[0] * 0.5, *inputs[1:])
    live = fastpref.linear_dpo_loss(*inputs, ref_hidden=inputs[0] * 0.5)
    assert_values(fastpref.linear_dpo_loss(*inputs, ref_logps=ref_logps).loss, live.loss)


@pytest.mark.parametrize("name", sorted(FORMULAS.keys() - {"discopop"}))  # whose e^(−z) is meant to grow
def test_huge_gaps_stay_finite(name):
    sums, lengths = torch.tensor([[-1.0, -9000], [-9000, -1.0]], requires_grad=True), torch.ones(2)
    smoothing = 0.1 if reads([name], "epsilon") else 0
    loss = fastpref.dpo_loss(
        *sums, loss_type=name, label_smoothing=smoothing, chosen_lengths=lengths, rejected_lengths=lengths
    ).loss
    assert loss.isfinite()
    assert torch.autograd.grad(loss, sums)[0].isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "kto"}, "Unknown loss_type 'kto'. Choose one of: sigmoid"),
        ({"loss_type": []}, "Unknown loss_type"),
        ({"beta": 0}, "beta"),
        ({"beta": math.nan}, "beta"),
        ({"label_smoothing": 0.5}, "label_smoothing"),
        ({"loss_type": "hinge", "label_smoothing": 0.1}, "would ignore label_smoothing"),
        ({"f_alpha": 0.2}, "would ignore f_alpha"),
        ({"discopop_tau": 1}, "would ignore discopop_tau"),
        ({"loss_type": "ipo_norm"}, "pass chosen_lengths"),
        ({"loss_weights": [1, 2]}, "one number for each"),
        ({"weights": torch.ones(2, 1)}, r"weights must have shape \[B\]"),
        ({"ref_chosen_logps": torch.ones(3)}, "nothing is broadcast"),
        ({"ref_chosen_logps": torch.ones(2)}, "Give both"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fastpref.dpo_loss(torch.zeros(2), torch.zeros(2), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "exactly one way"),
        ({"reference_free": True, "ref_logps": torch.zeros(2)}, "exactly one way"),
        ({"ref_logps": torch.zeros(2, 5)}, r"\[2B\]"),
        ({"reference_free": True, "ref_weight": torch.zeros(300, 32)}, "would be ignored"),
        ({"ref_logps": torch.zeros(2), "loss_type": "simpo"}, "would ignore a reference"),
    ],
)
def test_bad_references(options, message):
    with pytest.raises(ValueError, match=message):
        fastpref.linear_dpo_loss(*problem(2, 5), **options)


def test_the_types_name_every_loss_and_option():
    assert list(typing.get_args(LossType)) == list(FORMULAS)
    defaults = fastpref.dpo_loss.__kwdefaults__
    assert defaults.keys() == DPOOptions.__annotations__.keys()
    assert defaults == DPOObjective.__init__.__kwdefaults__


def step_of_pairs(names):
    """Five pairs: their summed log-probs, any reference's, their lengths, and the options that `names` need."""
    lengths = torch.tensor([[3, 9, 1, 4, 0], [5, 2, 7, 4, 1]])
    logps, reference = -torch.rand(2, 2, 5, dtype=torch.float64) * lengths
    options = {"loss_type": names, "label_smoothing": 0.1 if reads(names, "epsilon") else 0}
    return logps.requires_grad_(), reference if reads(names, "reference") else reference[:0], lengths, options


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize(
    "names", [*([name] for name in FORMULAS if "aot" not in name), ["sigmoid", "sft"], ["ipo_norm", "cpo"]], ids=str
)
def test_micro_batches_add_up(names, reduction):
    logps, ref, lengths, options = step_of_pairs(names)

    def loss(rows, **counts):
        sizes = {"chosen_lengths": lengths[0, rows], "rejected_lengths": lengths[1, rows]}
        return fastpref.dpo_loss(*logps[:, rows], *ref[:, rows], reduction=reduction, **sizes, **counts, **options).loss

    whole = loss(slice(5))
    parts = sum(loss(rows, num_pairs=5, num_tokens=lengths[0].sum()) for rows in (slice(2), slice(2, 2), slice(2, 5)))
    assert_values(parts, whole, 1e-12)
    assert_gradient(*(torch.autograd.grad(total, logps)[0] for total in (parts, whole)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "aot"}, "sorts across all pairs"),
        ({"loss_type": "cpo", "num_tokens": 9, "weights": torch.ones(2)}, "mean of all weights"),
        ({"loss_type": "cpo"}, "pass num_tokens with num_pairs"),
        ({"reduction": "none"}, "would ignore num_pairs"),
    ],
)
def test_what_would_not_add_up_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fastpref.dpo_loss(torch.zeros(2), torch.zeros(2), chosen_lengths=torch.ones(2), num_pairs=4, **options)


def test_a_token_count_alone_is_refused():
    with pytest.raises(ValueError, match="Pass num_pairs too"):
        fastpref.dpo_loss(torch.zeros(2), torch.zeros(2), loss_type="cpo", chosen_lengths=torch.ones(2), num_tokens=4)


def exact_f_dpo(name, rate, chosen, rejected):
    """The loss and its two derivatives, in a precision that has no largest number."""
    e_c, e_r = mpmath.exp(rate * chosen), mpmath.exp(rate * rejected)
    d = (e_c - e_r) / rate
    sigmoid = mpmath.mpf(d < 0) if abs(d) > 1e5 else 1 / (1 + mpmath.exp(0.1 * d))  # σ(−z)
    loss, slope = {
        "sigmoid": (max(-0.1 * d, 0) if abs(d) > 1e5 else mpmath.log1p(mpmath.exp(-0.1 * d)), -0.1 * sigmoid),
        "hinge": (max(1 - 0.1 * d, 0), -0.1 * (d < 10)),
        "ipo": ((d - 5) ** 2, 2 * (d - 5)),
    }[name]
    return doubles([float(x) for x in (loss, slope * e_c, -slope * e_r)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["sigmoid", "hinge", "ipo"])
@pytest.mark.parametrize(
    ("rate", "options"),
    [
        (-1, {"f_divergence": "forward_kl"}),
        (-0.5, {"f_divergence": "alpha_divergence"}),
        (1, {"f_divergence": "alpha_divergence", "f_alpha": 2}),
    ],
    ids=str,
)
def test_an_exponential_divergence_is_right_or_says_that_it_overflows(rate, options, name, dtype):
    ratios = [-5000, -900, -300, -200, -100, -90, -89.875, -44, -20, 0, 3, 90, 300, 5000]
    for pair in itertools.product(ratios, repeat=2):
        logps, expected = torch.tensor(pair, dtype=dtype)[:, None].requires_grad_(), exact_f_dpo(name, rate, *pair)
        if expected.to(dtype).isfinite().all():
            loss = fastpref.dpo_loss(*logps, loss_type=name, **options).loss
            found = torch.cat([loss[None], torch.autograd.grad(loss, logps)[0][:, 0]])
            torch.testing.assert_close(found, expected.to(dtype), rtol=1e-6, atol=1e-12)
        else:
            with pytest.raises(ValueError, match=f"pair 0 is too large for {dtype}"):
                fastpref.dpo_loss(*logps, loss_type=name, **options)


@pytest.mark.parametrize("name", [name for name in FORMULAS if reads([name], "f") and "ipo" not in name])
def test_a_well_ranked_pair_has_no_gradient_however_far_it_is(name):
    logps, lengths = torch.tensor([[-20, -800, -1.0], [-100, -900, -math.inf]], requires_grad=True), torch.ones(3)
    options = {"loss_type": name, "label_smoothing": 0.1 if name in ("exo_pair", "udpo") else 0}
    sizes = {"chosen_lengths": lengths, "rejected_lengths": lengths}
    losses = fastpref.dpo_loss(*logps, f_divergence="forward_kl", reduction="none", **sizes, **options).loss
    assert_values(losses, torch.full((3,), -math.log(0.9) if name == "exo_pair" else 0.0))
    assert not torch.autograd.grad(losses.sum(), logps)[0].any()


@pytest.mark.slow
def test_an_overflow_is_reported_when_compiled():
    loss = torch.compile(fastpref.dpo_loss, fullgraph=True, backend="aot_eager")
    well, badly = torch.tensor([[[-20.0], [-100]], [[-100.0], [-20]]], requires_grad=True)
    assert loss(*well, f_divergence="forward_kl").loss == 0
    with pytest.raises(ValueError, match="too large"):
        loss(*badly, f_divergence="forward_kl")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.bfloat16])
def test_narrow_lengths_and_weights_neither_wrap_nor_round(dtype):
    def loss(dtype):
        lengths, weights = torch.tensor([[127, 126, 4], [1, 0, 3]]).to(dtype)
        sizes = {"chosen_lengths": lengths, "rejected_lengths": lengths.flip(0), "weights": weights}
        return fastpref.dpo_loss(-torch.full((3,), 90.0), -torch.full((3,), 70.0), loss_type="orpo", **sizes).loss

    assert loss(dtype) == loss(torch.float32)
