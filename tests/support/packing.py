"""Random trees of token sequences, and the one-by-one passes that packed ones must equal."""

import numpy as np
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from fastpref import hf
from fastpref.hf._compat import IS_VERSION_4
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import COMMON, tiny

_LINEAR = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8, "linear_key_head_dim": 8}
_LINEAR |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
HYBRIDS = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": _LINEAR,
    "qwen3_next": _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 8},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 16}
    | {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "nemotron_h": {"hybrid_override_pattern": "M*-", "num_hidden_layers": 3, "head_dim": 8, "mamba_num_heads": 4}
    | {"mamba_head_dim": 8, "ssm_state_size": 8, "n_groups": 1, "chunk_size": 8},
}


def random_rows(seed, count=6, longest=9, vocabulary=200):
    """Each row continues a prefix of an earlier one. Some are duplicates, and some are prefixes of others."""
    random, rows = np.random.default_rng(seed), [[]]
    for _ in range(count):
        parent = rows[random.integers(len(rows))]
        kept = len(parent) if random.random() < 0.3 else random.integers(len(parent) + 1)
        added = 0 if kept and random.random() < 0.3 else random.integers(1, longest + 1)
        rows.append(parent[:kept] + random.integers(vocabulary, size=added).tolist())
    return [rows[1:][row] for row in random.permutation(count)]


def padded(rows, seed=0, device="cpu"):
    """`input_ids, labels, attention_mask`. Padding is on both sides, and a third of the labels are masked anywhere."""
    random, width = np.random.default_rng(seed), max(map(len, rows)) + 2
    ids, mask = torch.zeros(2, len(rows), width, dtype=torch.long)
    for row, tokens in enumerate(rows):
        start = random.integers(width - len(tokens) + 1)
        ids[row, start : start + len(tokens)], mask[row, start : start + len(tokens)] = torch.tensor(tokens), 1
    labels = ids.masked_fill((mask == 0) | torch.from_numpy(random.random(ids.shape) < 0.3), -100)
    return ids.to(device), labels.to(device), mask.to(device)


def one_by_one(model, ids, labels, mask):
    """What `model_logprobs` is to return, from the model's own logits for each row alone."""
    found = torch.zeros(ids.shape, device=ids.device)
    for row, real in enumerate(mask.bool()):
        if real.sum() > 1:
            logits = model(input_ids=ids[row, real][None], use_cache=False).logits[0, :-1].float()
            found[row, real.nonzero()[1:, 0]] = -cross_entropy(logits, labels[row, real][1:], reduction="none")
    return found[:, 1:]


def gradient(model, values):
    """Of all trainable weights, under uneven weights for the values."""
    model.zero_grad()
    (values * (torch.arange(values.numel(), device=values.device).view_as(values).sin() + 0.5)).sum().backward()
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def assert_exact(model, rows, seed=0):
    batch = padded(rows, seed, model.device)
    actual, expected = hf.model_logprobs(model, *batch, pack=True), one_by_one(model, *batch)
    assert_values(actual, expected, 1e-4)
    assert_gradient(gradient(model, actual), gradient(model, expected), 1e-3)


def fed(model, run):
    """The shapes of the token ids that `run` gives the model, once its trials are over."""
    run()
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape))):
        run()
    return shapes


def distinct_prefixes(rows):
    return len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})


def build(family, dtype=torch.float32, device="cpu", **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this Transformers has no {family}")
    if IS_VERSION_4 and family == "recurrent_gemma":
        pytest.skip("it is refused in Transformers 4")
    if family not in HYBRIDS:
        return tiny(family, dtype, device, **changes)
    config = transformers.AutoConfig.for_model(family, **COMMON | HYBRIDS[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()
