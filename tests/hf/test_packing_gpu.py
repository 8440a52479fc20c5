"""Packed attention on a real GPU. This file needs only PyTorch, Transformers and pytest."""

import copy

import pytest
import torch

from fastpref import hf
from fastpref.hf._tree import attention
from tests.hf.test_packing_tree import REACHES, assert_attends
from tests.support.packing import build, distinct_prefixes, fed, gradient, one_by_one, padded, random_rows

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("room", [300 * 32, attention.GPU_ROOM])
@pytest.mark.parametrize("options", [{}, {"sinks": True}, {"softcap": 1.5}, {"value_dim": 16}], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("reach", REACHES)
def test_attention(reach, dtype, options, room, monkeypatch):
    monkeypatch.setattr(attention, "_room", lambda query: room)
    for seed in range(3):
        assert_attends(seed, reach, stored=40 * seed, dtype=dtype, device="cuda", **options)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss", "gemma2", "lfm2", "qwen3_5_text"])
def test_a_model_is_as_accurate_packed_as_it_is_itself(family, device):
    model = build(family, torch.bfloat16, device, max_position_embeddings=256)
    rows = random_rows(5, count=8, longest=40)
    wide, batch = copy.deepcopy(model).float(), padded(rows, device=device)
    assert fed(model, lambda: hf.model_logprobs(model, *batch, pack=True)) == [(1, distinct_prefixes(rows))]
    values = [hf.model_logprobs(model, *batch, pack=True), one_by_one(model, *batch), one_by_one(wide, *batch)]
    gradients = list(map(gradient, (model, model, wide), values))
    for ours, own, truth in (values, gradients):
        assert (ours - truth).norm() <= 2 * (own - truth).norm()
