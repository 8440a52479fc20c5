"""RLPR's parts against the outputs of its authors' code."""

import json
import math

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import fastpref
from fastpref._losses.options import RLPROptions
from fastpref._losses.rlpr_objective import RLPRObjective
from tests.support.helpers import assert_values, doubles, golden, problem

GOLDEN = golden("rlpr_official")
LOSS = GOLDEN["policy_loss"]


def probabilities(rows, **options):
    padded = pad_sequence([doubles(row) for row in rows], batch_first=True, padding_value=math.nan)
    return fastpref.probability_reward(padded, ~padded.isnan(), **options)


@pytest.mark.parametrize(
    "case", [c for c in GOLDEN["reward"]["cases"] if c["aggregation"] in ("mean_prob", "geometric_mean")]
)
def test_reward(case):
    data = GOLDEN["reward"]
    found, baseline = (
        probabilities(data[key], aggregation=case["aggregation"]) for key in ("reference_logps", "baseline_logps")
    )
    assert_values(found, doubles([value or 0 for value in case["prob_reward_unrounded"]]), 1e-10)
    assert_values(baseline, doubles(case["baseline"]), 1e-10)
    options = {"format_ok": torch.tensor(data["format_ok"]), "format_weight": case["format_coefficient"]}
    assert_values(fastpref.rlpr_reward(found.bfloat16(), baseline), case["debiased"], 1e-6)  # the authors round
    assert_values(fastpref.rlpr_reward(found.bfloat16(), baseline, **options), case["final_reward"], 1e-6)


@pytest.mark.parametrize("run", GOLDEN["filter_runs"])
def test_filter_resumed_after_every_batch(run):
    prompts = fastpref.StdFilter(run["scale"], run["ema_decay"], run["ema_start_step"], run["filter_start_step"])
    for step in run["steps"]:
        assert prompts.threshold == pytest.approx(step["threshold"], abs=1e-6)
        for batch in step["rounds"]:
            found = torch.stack([probabilities(group) for group in batch["reference_logps"]]).bfloat16()
            rewards = fastpref.rlpr_reward(
                found, torch.tensor(batch["baseline"])[:, None], format_ok=torch.tensor(batch["format_ok"])
            )
            rewards = fastpref.repetition_penalty(rewards, torch.tensor(batch["repetitive"]))
            assert_values(rewards, batch["rewards"], 1e-5)
            assert prompts.keep(rewards).tolist() == batch["keep"]
            saved, prompts = json.dumps(prompts.state_dict()), fastpref.StdFilter()
            prompts.load_state_dict(json.loads(saved))
        prompts.step()


STORED = {"format_version": 1, "scale": 0.5, "decay": 0.99, "ema_start": 6, "filter_start": 11, "step": 12}
STORED |= {"records": [], "average": 2.0, "pending": [0.0, 0.0]}


def test_a_stored_filter_keeps_a_prompt_at_its_threshold():
    (prompts := fastpref.StdFilter()).load_state_dict(STORED)
    rewards = doubles([[-1, 0, 1], [-0.999, 0, 0.999], [0, math.nan, 5]])
    assert prompts.keep(rewards).tolist() == [True, False, False]


@pytest.mark.parametrize("change", [{"format_version": 2}, {"average": math.nan}, {"step": 0}, {"scale": -1}])
def test_a_bad_filter_state_changes_nothing(change):
    with pytest.raises(ValueError, match="got"):
        (prompts := fastpref.StdFilter()).load_state_dict(STORED | change)
    assert prompts.state_dict() == fastpref.StdFilter().state_dict()


def test_a_rollout_with_no_reward_is_left_out_of_the_deviation():
    (prompts := fastpref.StdFilter()).load_state_dict(STORED)
    rewards = doubles([[5, 5, math.nan, 5], [-1, math.nan, 0, 1], [3, math.nan, math.nan, math.nan], [math.nan] * 4])
    assert prompts.keep(rewards, scored=~rewards.isnan()).tolist() == [False, True, False, False]
    assert prompts.state_dict()["pending"] == [1, 2]


def test_advantages():
    data = GOLDEN["advantage"]
    for group in set(data["group_ids"]):
        own = torch.tensor(data["group_ids"]) == group
        assert_values(
            fastpref.group_advantages(doubles(data["rewards"])[None, own])[0], doubles(data["advantages"])[own], 1e-7
        )


def test_a_bad_group_spoils_no_other():
    found = fastpref.group_advantages(torch.tensor([[1, 0], [math.nan, 1], [math.inf, 0], [0.3, 0.3]]))
    assert_values(found, [[0.7071, -0.7071], [0, 0], [0, 0], [0, 0]])


def test_repetition():
    assert fastpref.is_repetitive("la_" * 19)
    assert not fastpref.is_repetitive("la " * 18)
    assert fastpref.is_repetitive("a b c d e f g h i j k\n" * 10)
    assert not fastpref.is_repetitive("")


def options_of(case):
    options = {name: case[name] for name in ("clip_low", "clip_high", "aggregation", "max_tokens")}
    return options | {
        "entropy_coef": case["entropy_coeff"],
        "kl_coef": case["kl_coeff"],
        "ref_logprobs": doubles(case["ref_logps"]),
    }


@pytest.mark.parametrize("case", LOSS["cases"])
def test_loss(case):
    logprobs, others = (
        doubles(case["logps"]).requires_grad_(),
        map(doubles, (case["old_logps"], LOSS["advantages"], LOSS["mask"])),
    )
    out = fastpref.rlpr_loss(logprobs, *others, entropy=doubles(case["entropy"]), **options_of(case))
    names = "loss", "pg_loss", "entropy_term", "kl_term", "clip_fraction", "approx_kl"
    assert_values(torch.stack(out), doubles([case[name] for name in names]), 1e-6)
    assert_values(torch.autograd.grad(out.loss, logprobs)[0], doubles(case["grad_logps"]), 1e-6)


@pytest.mark.parametrize("case", LOSS["cases"])
def test_loss_from_hidden_states(case, backend, device):
    logits = torch.tensor(LOSS["logits"], device=device, requires_grad=True)
    labels = torch.tensor(LOSS["tokens"]).masked_fill(torch.tensor(LOSS["mask"]) == 0, -100)
    tensors = (x.to(device) for x in (torch.eye(7), labels, doubles(case["old_logps"]), doubles(LOSS["advantages"])))
    options = options_of(case) | {"ref_logprobs": doubles(case["ref_logps"]).to(device)}
    loss = fastpref.linear_rlpr_loss(logits, *tensors, temperature=case["temperature"], backend=backend, **options).loss
    assert_values(loss, case["loss"], 1e-6)
    assert_values(torch.autograd.grad(loss, logits)[0], case["grad_logits"], 1e-6)


@pytest.mark.parametrize("aggregation", ["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"])
def test_an_empty_row_spoils_no_other(aggregation):
    logprobs, mask = -torch.rand(3, 4), torch.ones(3, 4)
    logprobs[2], mask[2] = math.nan, 0
    tensors = logprobs.requires_grad_(), logprobs.detach() - 0.1, torch.tensor([1, -2, math.nan]), mask
    whole, rest = (
        fastpref.rlpr_loss(*(x[:n] for x in tensors), entropy_coef=0, aggregation=aggregation).loss for n in (3, 2)
    )
    assert_values(whole, rest, 1e-7)
    assert torch.autograd.grad(whole, logprobs)[0].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [{}, {"aggregation": "seq-mean-token-mean"}, {"aggregation": "seq-mean-token-sum", "max_tokens": 9}],
    ids=str,
)
def test_micro_batches_add_up(options):
    hidden, weight, labels = problem(4, 6, ignored=0.4)
    old, advantages = torch.full((4, 6), -8.0), torch.randn(4)
    counts = {"num_tokens": (labels != -100).sum(), "num_sequences": 4}

    def loss(rows, **counts):
        batch = hidden[rows], weight, labels[rows], old[rows], advantages[rows]
        return fastpref.linear_rlpr_loss(*batch, ref_logprobs=old[rows], kl_coef=0.1, **counts, **options).loss

    assert_values(loss(slice(1), **counts) + loss(slice(1, 4), **counts), loss(slice(4)), 1e-5)


@pytest.mark.parametrize(
    ("dtype", "value"), [(torch.uint8, 1), (torch.bool, 1), (torch.int8, -128), (torch.uint16, 3), (torch.int64, -2)]
)
def test_integers_do_not_wrap_around(dtype, value):
    x, values = torch.zeros(2, 3), torch.tensor([value, 0]).to(dtype)
    assert fastpref.rlpr_loss(x, x, values, x + 1, entropy_coef=0).loss == -value / 2
    assert fastpref.repetition_penalty(values, torch.ones(2)).tolist() == [value - 1, 0]
    assert fastpref.rlpr_reward(torch.zeros(2, dtype=dtype), values).tolist() == [value < 0, 0]
    assert_values(fastpref.group_advantages(values[None]), [[math.copysign(0.7071, v) for v in (value, -value)]])


def test_the_types_name_every_option():
    defaults = {name: value for name, value in fastpref.rlpr_loss.__kwdefaults__.items() if name != "entropy"}
    assert defaults.keys() == RLPROptions.__annotations__.keys()
    assert defaults == RLPRObjective.__init__.__kwdefaults__


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"entropy_coef": 0.001}, "needs entropy"),
        ({"kl_coef": 0.1}, "needs ref_logprobs"),
        ({"clip_low": 1.5}, "clip_low"),
        ({"aggregation": "mean"}, "Unknown aggregation"),
        ({"max_tokens": 5}, "would ignore max_tokens"),
        ({"num_sequences": 5}, "would ignore num_sequences"),
        ({"aggregation": "seq-mean-token-mean", "num_tokens": 5}, "would ignore num_tokens"),
        ({"aggregation": "seq-mean-token-sum", "num_sequences": 5}, "needs max_tokens"),
        ({"advantages": torch.zeros(3)}, r"advantages must be \[B\]"),
        ({"mask": torch.ones(2, 1)}, "nothing is broadcast"),
    ],
)
def test_bad_options(options, message):
    x = torch.zeros(2, 3)
    with pytest.raises(ValueError, match=message):
        fastpref.rlpr_loss(
            **{"logprobs": x, "old_logprobs": x, "advantages": x, "mask": x + 1, "entropy_coef": 0} | options
        )
