"""A model's identity: what leaves it the same, and what does not."""

import copy
import json

import peft
import pytest
import torch
import transformers

from fastpref.hf._identity import Identity, identity_of
from tests.support.helpers import ROOT
from tests.support.models import tiny, with_lora


def differences(old, new, adapter=None):
    return identity_of(old, adapter).differences(identity_of(new, adapter))


def counted(family, **changes):
    """With weights that no release's initialisation can change."""
    model = tiny(family, **changes)
    for weight in model.parameters():
        weight.data.copy_(torch.arange(weight.shape[-1]) / 7)
    return model


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_cast_is_the_same_model_and_one_changed_weight_is_not(family, stored):
    model = tiny(family, stored)
    model.lm_head.weight.data[0, 0] = 1.01e-7  # float16 rounds it further
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        assert differences(model, copy.deepcopy(model).to(dtype)) == []
    first = identity_of(model)
    for weight in model.parameters():
        old = weight.data.clone()
        weight.data.view(-1)[-1] *= 1 + 1e-6 if stored == torch.float32 else 1.02
        assert first.differences(identity_of(model)) == ["other weights"]
        weight.data = old


def test_the_order_of_layers_and_of_rows_counts():
    model = tiny()
    swapped, renumbered = copy.deepcopy(model), copy.deepcopy(model)
    swapped.model.layers = torch.nn.ModuleList(swapped.model.layers[::-1])
    renumbered.lm_head.weight.data = model.lm_head.weight.data.roll(1, 0)
    assert differences(model, swapped) == differences(model, renumbered) == ["other weights"]


def test_settings_count_if_they_change_an_output(tmp_path):
    (model := tiny()).save_pretrained(tmp_path)

    def loaded(**changes):
        return differences(model, transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **changes))

    assert loaded(use_cache=False, pad_token_id=5, attention_dropout=0.1, attn_implementation="eager") == []
    assert loaded(rms_norm_eps=0.1) == ["rms_norm_eps=1e-06 in place of 0.1"]
    linear = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}
    assert "rope_type=default in place of linear" in differences(model, tiny(rope_scaling=linear))


def test_adapters():
    base = tiny()
    trained, fresh = with_lora(copy.deepcopy(base)), with_lora(copy.deepcopy(base), init_lora_weights=True)
    own_head = with_lora(copy.deepcopy(base), init_lora_weights=True, modules_to_save=["lm_head"])
    plain, adapted = identity_of(base), identity_of(trained, "default")
    assert identity_of(trained) == identity_of(fresh, "default") == identity_of(own_head, "default") == plain
    assert identity_of(trained.get_base_model().model) == identity_of(base.model)
    assert adapted.differences(plain) == ["other weights", "an adapter"]
    own_head.get_output_embeddings().modules_to_save.default.weight.data[0] += 1
    assert identity_of(own_head) == plain != identity_of(own_head, "default")
    trained.add_adapter("other", peft.LoraConfig(target_modules=["k_proj"], init_lora_weights=False))
    assert identity_of(trained, "default") == adapted
    trained.peft_config["default"].lora_alpha = 16
    assert adapted.differences(identity_of(trained, "default")) == ["lora_alpha=default in place of 16"]


def test_what_another_release_of_transformers_stored():
    for family, stored in json.loads((ROOT / "tests/stored/identities_transformers_4.json").read_bytes()).items():
        assert Identity(*stored).differences(identity_of(counted(family))) == []
