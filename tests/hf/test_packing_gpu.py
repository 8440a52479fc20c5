"""Packed attention on a real GPU, in bfloat16. This file needs only PyTorch, Transformers and pytest."""

import copy

import pytest
import torch

from fastpref import hf
from fastpref.hf._packing import segments
from tests.hf.test_packing_tree import REACHES, assert_attends
from tests.support.packing import build, gradient, one_by_one, padded, random_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("bound", [0, segments.GATHERED_KEYS])
@pytest.mark.parametrize("sinks", [False, True])
@pytest.mark.parametrize("reach", REACHES)
def test_attention(reach, sinks, bound, monkeypatch):
    monkeypatch.setattr(segments, "GATHERED_KEYS", bound)
    for seed in range(3):
        assert_attends(seed, reach, sinks=sinks, dtype=torch.bfloat16, device="cuda")


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss", "lfm2"])
def test_a_model_is_as_accurate_packed_as_it_is_itself(family, device):
    model = build(family, torch.bfloat16, device, max_position_embeddings=256)
    wide, batch = copy.deepcopy(model).float(), padded(random_rows(5, count=8, longest=40), device=device)
    values = [hf.model_logprobs(model, *batch, pack=True), one_by_one(model, *batch), one_by_one(wide, *batch)]
    gradients = list(map(gradient, (model, model, wide), values))
    for ours, own, truth in (values, gradients):
        assert (ours - truth).norm() <= 2 * (own - truth).norm()
