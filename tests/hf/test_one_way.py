"""Every way into a model takes every option, gives each row its own values, and leaves no trace."""

import abc
import gc
import random

import numpy as np
import pytest
import torch
import transformers

from fastpref import hf
from fastpref.hf._adapter import TALLY
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._tree import known
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import COMMON, IDS, MIXED, PAIRS, own_pair_logprobs, tiny, tiny_llava
from tests.support.packing import assert_exact, build, fed, gradient, one_by_one, padded, random_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*without shared prompts")
ROWS = random_rows(4, count=8)


@pytest.mark.parametrize("pack", [False, True, "auto"])
def test_lists_and_a_packed_batch_take_every_option(pack):
    model, batch = tiny(), hf.pack_pairs(*PAIRS)
    tokens = torch.tensor([[9, 10, 0, 0], [14, 15, 16, 17], [11, 12, 13, 0], [18, 0, 0, 0]])
    support = torch.stack([tokens, tokens + 50], 2)
    rows = [PAIRS[0][pair] + PAIRS[side][pair] for pair in range(2) for side in (1, 2)]
    expected = torch.zeros(4, 4)
    for row, (ids, count) in enumerate(zip(rows, batch.lengths.tolist(), strict=True)):
        logits = model(torch.tensor([ids])).logits[0, -count - 1 : -1] / 0.5
        expected[row, :count] = logits.gather(1, support[row, :count]).log_softmax(1)[:, 0]
    options = {"pack": pack, "support": support, "temperature": 0.5}
    assert_values(torch.stack(hf.pair_logprobs(model, *PAIRS, **options), 1).flatten(), expected.sum(1))
    assert_values(hf.group_stats(model, batch, entropy_grad=True, **options).logprobs, expected)
    assert_values(hf.model_logprobs(model, batch, ignore_index=15, **options), expected * (tokens != 15))
    found = hf.model_loss(model, batch, lambda x: x.sum(1).sin().sum(), **options)
    assert_values(found.logprobs, expected)
    assert_gradient(gradient(model, found.loss), gradient(model, expected.sum(1).sin().sum()), 1e-3)


@pytest.mark.parametrize("pack", [False, True])
def test_a_padded_row_must_fit_the_context(pack):
    model, ids = tiny(), torch.full((2, 70), 5)
    mask = (torch.arange(70) < torch.tensor([[3], [64]])).long()
    assert hf.model_logprobs(model, ids, ids, mask, pack=pack).isfinite().all()
    mask[1, 64] = 1
    with pytest.raises(ValueError, match=r"row 1 have 65 tokens.*context is 64"):
        hf.model_logprobs(model, ids, ids, mask, pack=pack)


@pytest.mark.parametrize("family", ["gpt2", "bert", "mamba"])
def test_unpacked_rows_get_their_own_values_wherever_the_padding_is(family):
    model, (ids, labels, mask) = build(family), padded(ROWS)
    mask[0, mask[0].argmax() + 1] = 0
    labels = labels.masked_fill(mask == 0, -100)
    found, expected = hf.model_logprobs(model, ids, labels, mask), one_by_one(model, ids, labels, mask)
    assert_values(found, expected, 1e-4)
    assert_gradient(gradient(model, found), gradient(model, expected), 1e-3)


def test_auto_packs_text_and_says_why_it_does_not_pack_images():
    model, inputs = tiny_llava()
    ids, text = inputs.pop("input_ids"), padded(ROWS)
    assert torch.equal(*(hf.model_logprobs(model, ids, ids, pack=pack, **inputs) for pack in (False, "auto")))
    assert "pixel_values" in TALLY.unshared
    ((rows, width),), before = fed(model, lambda: hf.model_logprobs(model, *text, pack="auto")), TALLY.fed
    hf.model_logprobs(model, *text, pack="auto")
    assert (rows, TALLY.fed - before, TALLY.unshared) == (1, width, None)


def test_token_types_of_zeros_are_text():
    model, (ids, labels, mask) = tiny("gpt2"), padded(ROWS)
    found = [hf.model_logprobs(model, ids, labels, mask, pack=x, token_type_ids=0 * ids) for x in (True, False)]
    assert_values(*found, 1e-4)
    assert not torch.allclose(found[0], hf.model_logprobs(model, ids, labels, mask, pack=True), atol=1e-2)


def test_gemma_3_keeps_its_window_beside_token_types():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text, vision = COMMON | MIXED, vision | {"image_size": 16, "patch_size": 8}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    model, (ids, labels, mask) = transformers.Gemma3ForConditionalGeneration(config).eval(), padded(ROWS)
    found = hf.model_logprobs(model, ids, labels, mask, pack=True, token_type_ids=0 * ids)
    assert_values(found, one_by_one(model, ids, labels, mask), 1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["norm", "layers.0", "layers.1.mlp", "layers.0.mlp.up_proj"])
def test_a_slight_dependence_on_the_index_is_found(name, dtype):
    model = tiny(dtype=dtype)
    assert known.describe(ModelHandle.of(model)) == "prompts are shared"

    def by_index(module, inputs, output):
        states = output[0] if isinstance(output, tuple) else output
        states.mul_((1 + 1e-4 * torch.arange(states.shape[1])[:, None]).to(dtype))

    model.model.get_submodule(name).register_forward_hook(by_index)
    assert "unshared" in known.describe(ModelHandle.of(model))


@pytest.mark.parametrize("family", ["gpt2", "lfm2", "bloom"])
def test_no_class_is_changed_and_every_module_gets_its_own_back(family):
    model = build(family).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    parts = [model.config, *model.modules()]
    classes = {cls: dict(vars(cls)) for part in parts for cls in type(part).__mro__}
    before = list(map(type, parts))
    hf.model_logprobs(model, *padded(ROWS), pack=True).sum().backward()
    gc.collect()  # PyTorch's first checkpoint imports modules, which keep its frame
    gc.disable()
    try:
        hf.model_logprobs(model, *padded(ROWS), pack=True).sum().backward()
    finally:
        gc.enable()
    assert list(map(type, parts)) == before
    assert [cls for cls, members in classes.items() if members != dict(vars(cls))] == []


@pytest.mark.slow
def test_a_linear_layer_and_the_model_itself_still_compile():
    hf.pair_logprobs(model := tiny().train(), *PAIRS)
    torch.compiler.reset()
    graphs = []
    for module, given in (torch.nn.Linear(8, 8), torch.ones(8)), (model.lm_head, torch.ones(32)), (model, IDS):
        torch.compile(module, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)(given)
    assert len(graphs) == 3


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_trial_feeds_finite_values_and_leaves_buffers_and_random_states(family):
    class Observer(abc.ABC, torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.total = 0, torch.nn.Buffer(torch.zeros(()))
            self.last = torch.nn.Buffer(torch.zeros(0))

        def forward(self, states):
            assert states.isfinite().all()
            self.calls += bool(random.random() + np.random.rand())
            self.total += states.sum()
            self.last = states
            return states

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    model = build(family)
    layer = model.model.layers[1].self_attn
    layer.v_proj = torch.nn.Sequential(layer.v_proj, observer := Observer())
    model.train()
    before = states()
    known.transform_of(handle := ModelHandle.of(model))
    assert known.describe(handle) == "prompts are shared"
    assert (observer.calls, observer.total, len(observer.last), states()) == (0, 0, 0, before)


def test_a_trial_leaves_nothing_in_autocast_s_cache():
    def casts(model):
        with torch.autocast("cpu"), torch.profiler.profile() as profile:
            known.describe(ModelHandle.of(model))
            with torch.profiler.record_function("ours"):
                model(IDS)
        (start,) = (event.time_range.start for event in profile.events() if event.name == "ours")
        return sum(event.name == "aten::_to_copy" and event.time_range.start > start for event in profile.events())

    model = tiny(num_hidden_layers=1)
    assert casts(model) == casts(model)  # only the first makes a trial


def test_a_change_is_noticed_although_a_pass_starts_before_the_check():
    model = tiny()
    for _ in range(2):
        hf.pair_logprobs(model, *PAIRS)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(1))
    assert_values(torch.stack(hf.pair_logprobs(model, *PAIRS)), own_pair_logprobs(model))
    assert_exact(model, ROWS)


@pytest.mark.slow
def test_4_bit_layers_that_pass_no_gradient_are_an_error(tmp_path):
    pytest.importorskip("bitsandbytes")

    tiny(hidden_size=64, intermediate_size=128, head_dim=16).save_pretrained(tmp_path)
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")
    with torch.no_grad():
        model.eval()(IDS)
    if not getattr(model.model.layers[0].mlp.up_proj.weight.quant_state, "packing_format_for_cpu", False):
        pytest.skip("bitsandbytes does not repack on this processor")
    with pytest.raises(ValueError, match="pass no gradient"):
        hf.model_logprobs(model.train(), IDS, IDS)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_that_only_later_begins_to_act(in_place, mode):
    def steer(module, inputs, output):
        if switches:
            steered = output if in_place else output.clone()
            steered[:, 2:3] += 1
            return steered

    model, switches = tiny(), []
    model.model.layers[0].mlp.register_forward_hook(steer)
    with mode():
        assert fed(model, lambda: hf.pair_logprobs(model, *PAIRS)) == [(1, 14)]
        switches.append(True)
        assert_values(torch.stack(hf.pair_logprobs(model, *PAIRS)), own_pair_logprobs(model))


def test_a_hook_that_acts_only_where_no_trial_can_see_it_is_an_error():
    model = tiny().train()
    model.model.norm.register_forward_hook(lambda module, inputs, x: x.cumsum(1) if module.training else None)
    with pytest.raises(ValueError, match=r"a hook on model\.norm acts on it"):
        hf.pair_logprobs(model, *PAIRS)
