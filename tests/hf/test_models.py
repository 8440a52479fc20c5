"""`model_logprobs` against each model's own logits."""

import pytest
import torch
import transformers

from fastpref import hf
from fastpref._tools.verify.cases import schedules_run
from fastpref._tools.verify.models import check_head
from fastpref.hf._compat import IS_VERSION_4
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._tree.known import describe, transform_of
from tests.support import families
from tests.support.helpers import assert_gradient, assert_passed, assert_values
from tests.support.models import (
    COMMON,
    FAMILIES,
    IDS,
    PAIRS,
    V,
    own_logprobs,
    own_pair_logprobs,
    snapshot,
    tiny,
    tiny_llava,
    with_lora,
)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_bfloat16(family, device):
    model = tiny(family, torch.bfloat16, device)
    if IS_VERSION_4 and family == "recurrent_gemma":
        with pytest.raises(ValueError, match="RecurrentGemmaForCausalLM carries its recurrent state"):
            check_head(model)
    else:
        assert_passed(check_head(model)[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vision_language_model(dtype):
    model, inputs = tiny_llava(dtype)
    assert_passed(check_head(model, **inputs)[0])


@pytest.mark.slow
def test_the_kernels_run_inside_a_model(backend, device):
    assert_passed(check_head(tiny("gemma2", device=device), backend)[0])


def test_statistics_and_temperature():
    model = tiny("granite")
    stats, logits = hf.model_stats(model, IDS, IDS, temperature=0.7), model(IDS).logits / 0.7
    entropy = torch.distributions.Categorical(logits=logits[:, :-1]).entropy()
    assert_values(stats.logprobs, own_logprobs(logits))
    assert_values(stats.entropy, entropy)
    assert_values(stats.mean_logit, logits[:, :-1].mean(-1))
    assert_gradient(*(torch.autograd.grad(x.sum(), model.lm_head.weight)[0] for x in (stats.entropy, entropy)))
    assert stats.aux_loss is None


def router_of(model):
    return next(weight for name, weight in model.named_parameters() if name.endswith(".gate.weight"))


def test_the_auxiliary_loss_survives():
    model = tiny("mixtral", output_router_logits=True, num_experts_per_tok=2)
    ours, own = hf.model_stats(model, IDS, IDS).aux_loss, model(IDS).aux_loss
    assert_values(ours, own)
    assert_gradient(*(torch.autograd.grad(x, router_of(model))[0] for x in (ours, own)))
    with pytest.raises(ValueError, match="auxiliary loss"):
        hf.model_logprobs(model, IDS, IDS)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("family", ["mixtral", "deepseek_v3", "glm4_moe"])
def test_every_mixture_of_experts_gives_its_auxiliary_loss(family, pack):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    model, mask = families.build(family), (torch.arange(9) < torch.tensor([[9], [6]])).long()
    ids = torch.cat([IDS[:1, :3].expand(2, 3), IDS[:, 3:]], 1)
    if not (routers := getattr(model(ids, mask, output_router_logits=True), "router_logits", None)):
        pytest.skip("this release of Transformers does not return the family's router logits")
    expected, options = load_balancing_loss_func(routers, 4, 2, mask), {"pack": pack, "output_router_logits": True}
    found = hf.model_stats(model, ids, ids, mask, **options).aux_loss
    assert_values(found, expected)
    assert_gradient(*(torch.autograd.grad(x, router_of(model))[0] for x in (found, expected)))
    assert_values(hf.model_loss(model, ids, ids, torch.sum, mask, **options).aux_loss, expected)


def changing_logits(change):
    model = tiny()

    def forward(*arguments, own=model.forward, **inputs):
        output = own(*arguments, **inputs)
        output.logits = change(output.logits)
        return output

    model.forward = forward
    return model


@pytest.mark.parametrize(
    "change",
    [
        lambda z: z[..., : V - 7],
        lambda z: z.masked_fill(torch.arange(z.shape[-1]) >= V - 7, -torch.inf),
        lambda z: 2.5 * torch.tanh(z * 0.7),
        lambda z: z.mul_(4),
    ],
)
def test_transforms_are_found_from_behaviour(change):
    assert_passed(check_head(changing_logits(change))[0])


@pytest.mark.parametrize(
    "change", [torch.relu, torch.neg, lambda z: z.clamp(-50, 50), lambda z: z.flip(-1), lambda z: z + 1]
)
def test_other_transforms_are_refused(change):
    with pytest.raises(ValueError, match="cannot reproduce the head of LlamaForCausalLM"):
        hf.model_logprobs(changing_logits(change), IDS, IDS)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda m: setattr(m, "lm_head", torch.nn.Sequential(m.lm_head)), "not a Linear"),
        (lambda m: setattr(m.lm_head, "forward", lambda h: h @ m.lm_head.weight.T), "forward replaced"),
        (lambda m: m.lm_head.register_forward_hook(lambda _, h, z: z.abs()), "something other than"),
        (lambda m: setattr(m, "get_output_embeddings", lambda spare=torch.nn.Linear(1, 1): spare), "0 times"),  # noqa: B008
        (lambda m: setattr(m, "get_output_embeddings", lambda: None), "AutoModelForCausalLM"),
    ],
)
def test_other_heads_are_refused(spoil, reason):
    spoil(model := tiny())
    with pytest.raises(ValueError, match=reason):
        hf.model_logprobs(model, IDS, IDS)


def test_the_model_is_tried_once_and_left_as_it_was():
    model, calls = tiny("gpt2").train(), []
    model.transformer.register_forward_hook(lambda *unused: calls.append(1))
    before = snapshot(model)
    hf.model_logprobs(model, IDS, IDS)
    with pytest.raises(ValueError, match="logits_to_keep"):
        hf.model_logprobs(model, IDS, IDS, logits_to_keep=2)
    assert len(calls) == 3
    assert snapshot(model) == before
    assert model(IDS).logits.shape == (2, 9, V)


def test_labels_that_a_removed_hook_had_trimmed():
    model = tiny()
    with model.register_forward_hook(lambda _, x, out: type(out)(logits=out.logits[..., :1])):
        hf.model_logprobs(model, IDS, IDS * 0)
    assert_values(hf.model_logprobs(model, IDS, IDS), own_logprobs(model(IDS).logits))


@pytest.mark.parametrize("pack", [False, True])
def test_no_label_crosses_a_restart_of_the_positions(pack):
    model, ids = tiny(), IDS[:1, :5]
    found = hf.model_logprobs(model, ids, ids, position_ids=torch.tensor([[0, 1, 2, 0, 1]]), pack=pack)[0]
    first, second = (hf.model_logprobs(model, part, part)[0] for part in ids.split([3, 2], 1))
    assert_values(found, torch.cat([first, torch.zeros(1), second]))


@pytest.mark.parametrize("axes", [3, 4])
def test_m_rope_restarts_only_between_sequences(axes):
    text = COMMON | {"rope_scaling": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    model, ids = transformers.AutoModelForImageTextToText.from_config(config).eval(), IDS[:1, :7]
    count, time, height, width = (
        [0, 1, 2, 3, 4, 0, 1],
        [0, 0, 0, 0, 2, 0, 1],
        [0, 0, 1, 1, 2, 0, 1],
        [0, 1, 0, 1, 2, 0, 1],
    )
    positions = torch.tensor([count, time, height, width])[-axes:, None]
    expected = own_logprobs(model(ids, position_ids=positions, use_cache=False).logits, ids)
    assert_values(hf.model_logprobs(model, ids, ids, position_ids=positions), expected * (torch.arange(6) != 4))


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}, 256),
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}, 64),
        ({"rope_type": "linear", "factor": 2.0}, 128),
        ({"rope_type": "dynamic", "factor": 2.0}, 128),
    ],
)
def test_rope_scaling_extends_the_context(scaling, context):
    model = tiny(rope_scaling=scaling | {"rope_theta": 1e4}, num_hidden_layers=1)
    assert ModelHandle.of(model).context == context
    ids = torch.randint(2, V, (1, context))
    found = hf.group_logprobs(model, ids[:, :1], [ids[:, 1:]])
    assert_values(found, own_logprobs(model(ids).logits, ids), 1e-4)


def test_an_offloaded_head():
    import accelerate

    expected = own_logprobs((model := tiny())(IDS).logits)
    with torch.no_grad():
        assert_values(hf.model_logprobs(accelerate.cpu_offload(model, "cpu"), IDS, IDS), expected)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((IDS, IDS[:, 1:]), {}, "Do not shift"),
        ((IDS, IDS + V), {}, f"V={V}"),
        ((IDS, IDS), {"softcap": 30}, "found from the model"),
        ((IDS, IDS), {"temperature": 0}, "temperature"),
        ((IDS, IDS), {"temprature": 0.1}, "Did you mean temperature"),
        ((IDS, IDS), {"pakc": True}, "Did you mean pack"),
        ((IDS, IDS), {"positon_ids": IDS}, "nor an input of LlamaForCausalLM. Did you mean position_ids"),
        ((IDS, IDS), {"process_group": None}, "neither an option"),
        ((IDS, IDS), {"pack": True, "pixel_values": IDS}, "cannot pass pixel_values"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hf.model_logprobs(tiny(), *arguments, **options)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["lm_head"], "lora_bias": True, "use_rslora": True},
        {"modules_to_save": ["lm_head"]},
    ],
)
def test_lora_and_its_reference(options):
    base = tiny("phi")
    expected = own_logprobs(base(IDS).logits)
    model = with_lora(base, **options)
    assert_passed(check_head(model)[0])
    with model.disable_adapter():
        assert_values(hf.model_logprobs(model, IDS, IDS), expected)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize(
    ("tied", "indices"), [(False, [5, 11]), (True, [5, 11]), (False, {"embed_tokens": [5], "lm_head": [11]})]
)
def test_trainable_tokens(tied, indices):
    base = tiny(tie_word_embeddings=tied)
    expected = own_pair_logprobs(base)
    model = with_lora(base, trainable_token_indices=indices)
    weights = [weight for name, weight in model.named_parameters() if "tokens_delta" in name]
    for weight in weights:
        torch.nn.init.normal_(weight, std=0.2)
    found, own = torch.stack(hf.pair_logprobs(model, *PAIRS)), own_pair_logprobs(model)
    assert_values(found, own)
    assert_gradient(*(torch.cat(torch.autograd.grad(each.sum(), weights)) for each in (found, own)))
    with model.disable_adapter():
        assert_values(torch.stack(hf.pair_logprobs(model, *PAIRS)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_qlora(family, pack, tmp_path, device):
    """The model is in evaluation mode when it is first tried, as when a trainer is patched."""
    pytest.importorskip("bitsandbytes")
    tiny(family, hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path)
    settings, ids = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"), IDS.to(device)

    def load():
        torch.manual_seed(0)
        options = {"quantization_config": settings, "device_map": device, "attn_implementation": "eager"}
        return with_lora(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options))

    ours, stock = load(), load().train()
    handle = ModelHandle.of(ours)
    transform_of(handle), describe(handle), handle.evaluate(lambda: hf.model_logprobs(ours, ids, ids))
    found, expected = hf.model_logprobs(ours.train(), ids, ids, pack=pack), own_logprobs(stock(ids).logits, ids)
    assert_values(found, expected, 1e-4)
    (found.sum() + expected.sum()).backward()
    assert_gradient(*(torch.cat([x.grad.flatten() for x in m.parameters() if x.requires_grad]) for m in (ours, stock)))


def test_a_frozen_head_takes_its_own_schedule():
    with schedules_run() as ran:
        hf.model_logprobs(with_lora(tiny()), IDS, IDS)
    assert ran == ["frozen_head"]


@pytest.mark.slow
def test_zamba2_is_refused_where_later_tokens_change_its_logits():
    model, ids = families.build("zamba2"), torch.arange(30, 70)[None]
    whole, start = (model(x, use_cache=False).logits[:, :16] for x in (ids, ids[:, :16]))
    if torch.allclose(whole, start, atol=1e-4):
        assert_values(hf.model_logprobs(model, ids, ids)[:, :15], own_logprobs(start, ids[:, :16]), 1e-4)
    else:
        with pytest.raises(ValueError, match="Zamba2ForCausalLM results that change with the length"):
            hf.model_logprobs(model, ids, ids)


def test_dora_on_the_head_is_refused():
    with pytest.raises(ValueError, match="not plain LoRA"):
        hf.model_logprobs(with_lora(tiny(), target_modules=["lm_head"], use_dora=True), IDS, IDS)


def test_what_an_adapter_on_the_head_would_hide_is_refused():
    model = with_lora(tiny(), target_modules=["lm_head"])
    with pytest.raises(ValueError, match="given adapter_names"):
        hf.model_logprobs(model, IDS, IDS, adapter_names=["default", "__base__"])
    model.lm_head.base_layer.register_forward_hook(lambda _, h, z: z * 2)
    with pytest.raises(ValueError, match="inside its adapter"):
        hf.model_logprobs(model, IDS, IDS)


def test_prompt_tuning():
    import peft

    model = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_values(hf.model_logprobs(model, IDS, IDS), own_logprobs(model(IDS).logits))
