"""Masks, lengths and other data may stay on the host, as those of a `PackedBatch` do."""

import pytest
import torch

import fastpref
from fastpref import hf

BATCH = hf.pack_pairs([[1], [2]], [[3, 4], [5]], [[6], [7, 8, 9]])
MASK, PAIRS, ROWS = BATCH.mask, torch.tensor([-1.0, 2.0]), torch.tensor([1.0, 0.0, -2.0, 3.0])
LENGTHS = {"chosen_lengths": BATCH.lengths[0::2], "rejected_lengths": BATCH.lengths[1::2]}
CALLS = {
    "dpo": lambda x: fastpref.dpo_loss(*x[:2, :2], PAIRS, -PAIRS, loss_type=["ipo", "sft"], weights=PAIRS, **LENGTHS)[
        0
    ],
    "desensitized": lambda x: fastpref.desensitized_logps(x, MASK, 0.5),
    "wpo": lambda x: fastpref.wpo_weights(x, 2 * x, MASK),
    "margin": lambda x: fastpref.margin_ranking_loss(*x[:2, :2], PAIRS).loss,
    "last token": lambda x: fastpref.last_token_rewards(x[..., None], x[0, :1], MASK),
    "rlpr": lambda x: fastpref.rlpr_loss(x, -MASK.float(), ROWS, MASK, entropy=x, ref_logprobs=MASK / 2, kl_coef=1)[0],
    "probability": lambda x: fastpref.probability_reward(x, MASK),
    "reward": lambda x: fastpref.repetition_penalty(fastpref.rlpr_reward(x, -ROWS[:, None], format_ok=MASK), MASK),
}


@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", CALLS)
def test_data_on_the_host_meets_values_on_a_device(name, device):
    """Nothing can be read back from the meta device, so a call that passes there makes no wait."""
    values = -torch.rand(MASK.shape)
    found, expected = CALLS[name](values.to(device)), CALLS[name](values)
    assert (found.device.type, found.shape) == (device, expected.shape)
    if device == "cuda":
        torch.testing.assert_close(found.cpu(), expected)
