"""`model_logprobs` against each model's own logits."""

import pytest
import torch

from fastpref import hf
from fastpref._autograd import ops
from fastpref._tools.verify.models import check_head
from tests.helpers import assert_gradient, assert_passed, assert_values
from tests.models import FAMILIES, V, snapshot, tiny, tiny_llava, with_lora

IDS = torch.randint(2, V, (2, 9), generator=torch.Generator().manual_seed(0))


def own_logprobs(logits, ids=IDS):
    return logits[:, -ids.shape[1] : -1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, dtype, device):
    assert_passed(check_head(tiny(family, dtype, device))[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vision_language_model(dtype):
    model, inputs = tiny_llava(dtype)
    assert_passed(check_head(model, **inputs)[0])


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


def test_the_auxiliary_loss_survives():
    model = tiny("mixtral", output_router_logits=True, num_experts_per_tok=2)
    ours, own = hf.model_stats(model, IDS, IDS).aux_loss, model(IDS).aux_loss
    assert_values(ours, own)
    assert_gradient(*(torch.autograd.grad(x, model.model.layers[0].mlp.gate.weight)[0] for x in (ours, own)))
    with pytest.warns(UserWarning, match="auxiliary loss"):
        hf.model_logprobs(model, IDS, IDS)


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


def test_a_resized_head_is_tried_again():
    hf.model_logprobs(model := tiny(), IDS, IDS)
    model.resize_token_embeddings(V + 9, mean_resizing=False)
    assert_values(hf.model_logprobs(model, IDS, IDS), own_logprobs(model(IDS).logits))


def test_no_label_crosses_a_packed_boundary():
    model, ids = tiny(), IDS[:1, :5]
    found = hf.model_logprobs(model, ids, ids, position_ids=torch.tensor([[0, 1, 2, 0, 1]]))[0]
    first, second = (hf.model_logprobs(model, part, part)[0] for part in ids.split([3, 2], 1))
    assert_values(found, torch.cat([first, torch.zeros(1), second]))


def test_an_offloaded_head():
    import accelerate

    expected = own_logprobs((model := tiny())(IDS).logits)
    with torch.no_grad():
        assert_values(hf.model_logprobs(accelerate.cpu_offload(model, "cpu"), IDS, IDS), expected)


def test_a_compiled_model():
    torch.compiler.reset()
    model, graphs = tiny(), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    counts = []
    for _ in range(3):
        assert_values(hf.model_logprobs(compiled, IDS, IDS), own_logprobs(model(IDS).logits))
        counts.append(len(graphs))
    assert counts[0] == counts[2] > 0


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((IDS, IDS[:, 1:]), {}, "Do not shift"),
        ((IDS, IDS + V), {}, f"V={V}"),
        ((IDS, IDS), {"softcap": 30}, "found from the model"),
        ((IDS, IDS), {"temperature": 0}, "temperature"),
    ],
)
def test_bad_arguments(arguments, options, message):
    with pytest.raises(ValueError, match=message):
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


def test_a_frozen_head_takes_its_own_schedule(monkeypatch):
    jacobians, original = [], ops.logprobs
    monkeypatch.setattr(ops, "logprobs", lambda *arguments: jacobians.append(arguments[6]) or original(*arguments))
    hf.model_logprobs(with_lora(tiny()), IDS, IDS)
    assert jacobians == [True]


def test_dora_on_the_head_is_refused():
    with pytest.raises(ValueError, match="not plain LoRA"):
        hf.model_logprobs(with_lora(tiny(), target_modules=["lm_head"], use_dora=True), IDS, IDS)


def test_prompt_tuning():
    import peft

    model = peft.get_peft_model(tiny(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))
    assert_values(hf.model_logprobs(model, IDS, IDS), own_logprobs(model(IDS).logits))
