"""The margin ranking loss against TRL's outputs, and last-token pooling."""

import pytest
import torch

import fastpref
from tests.support.helpers import assert_values, doubles, golden


@pytest.mark.parametrize(("batch", "case"), [(b, case) for b in golden("reward_trl")["batches"] for case in b["cases"]])
def test_trl(batch, case):
    rewards = doubles([batch["chosen_rewards"], batch["rejected_rewards"]]).requires_grad_()
    margin = doubles(batch["margin"]) if case["use_margin"] else 0.0
    loss, chosen, rejected = fastpref.margin_ranking_loss(
        *rewards, margin, center=case["center_rewards_coefficient"] or 0
    )
    assert_values(loss, doubles(case["loss"]), 1e-10)
    assert_values(torch.autograd.grad(loss, rewards)[0], doubles([case["grad_chosen"], case["grad_rejected"]]), 1e-10)
    assert_values((chosen - rejected).mean(), doubles(case["mean_reward_gap"]), 1e-10)


@pytest.mark.parametrize(("rewards", "margin"), [([[2.0], [0.0]], [2.0, 0.0]), ([2.0, 0.0], [[2.0], [0.0]])])
def test_a_margin_never_broadcasts_to_a_matrix(rewards, margin):
    rewards = torch.tensor(rewards)
    with pytest.raises(ValueError, match=r"must have shape \[B\]"):
        fastpref.margin_ranking_loss(rewards, 0 * rewards, torch.tensor(margin))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_the_last_token_is_found_by_the_mask_alone(dtype, shape, device):
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 0, 0]], device=device)
    hidden = torch.where(mask == 1, torch.arange(5.0, device=device), torch.nan)[..., None]
    weight = torch.ones(shape, device=device, requires_grad=True)
    rewards = fastpref.last_token_rewards(hidden, weight, mask.to(dtype))
    rewards.sum().backward()
    assert (rewards.tolist(), weight.grad.item()) == ([4, 2, 2], 8)


@pytest.mark.parametrize(
    ("mask", "message"),
    [([[1, 1], [0, 0]], "Row 1 .* all zero"), ([[0, -1e9], [0, 0]], "additive"), ([[1], [1]], r"must be \[2, 2\]")],
)
def test_bad_masks(mask, message):
    with pytest.raises(ValueError, match=message):
        fastpref.last_token_rewards(torch.ones(2, 2, 3), torch.ones(3), torch.tensor(mask))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.float32])
def test_micro_batches_add_up(dtype):
    batch = torch.randn(5), torch.randn(5), torch.tensor([1, 0, 1, 1, 0]).to(dtype)
    parts = zip(*(values.split(2) for values in batch), strict=True)
    total = sum(fastpref.margin_ranking_loss(*part, center=0.1, num_pairs=5).loss for part in parts)
    assert_values(total, fastpref.margin_ranking_loss(*batch[:2], batch[2].float(), center=0.1).loss, 1e-6)
