"""Padded batches with `pack=True`, against one-by-one passes."""

import warnings
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

from fastpref import hf
from fastpref.hf._compat import IS_VERSION_4
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._scoring.batching import batches_within
from fastpref.hf._scoring.heads import backbone_states
from fastpref.hf._tree.known import describe
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import V, snapshot, tiny_llava, with_lora
from tests.support.packing import (
    HYBRIDS,
    assert_exact,
    build,
    distinct_prefixes,
    fed,
    gradient,
    one_by_one,
    padded,
    random_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*without shared prompts")
cached = cache(partial(build, max_position_embeddings=512))
ROWS = random_rows(4, count=8)
ROLLOUTS = [[*range(10, 50), rollout, 7, 8] for rollout in range(60, 66)]


def packed(model, rows):
    batch = padded(rows)
    return lambda: hf.model_logprobs(model, *batch, pack=True)


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 12))])
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "lfm2", "bloom"])
def test_random_trees(family, seed):
    model, rows = (
        cached(family),
        random_rows(seed, count=3 + seed, longest=4 + 3 * seed, vocabulary=V if seed % 2 else 3),
    )
    assert_exact(model, rows, seed)
    if family != "bloom":
        assert fed(model, packed(model, rows)) == [(1, distinct_prefixes(rows))]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [ROWS, ROLLOUTS], ids=["tree", "rollouts"])
@pytest.mark.parametrize("family", HYBRIDS)
def test_a_hybrid_shares_all_but_its_mixers(family, rows, device):
    model, widths = build(family, device=device), set()
    model.base_model.layers[0].register_forward_pre_hook(lambda _, inputs: widths.add(inputs[0].shape[:2]))
    assert_exact(model, rows)
    builds_its_own_mask = IS_VERSION_4 and family == "granitemoehybrid"
    assert ((1, distinct_prefixes(rows)) in widths) != builds_its_own_mask


def test_chunks_and_a_query_scale_follow_positions():
    model = build("llama4_text", attention_chunk_size=16, no_rope_layers=[1, 0], floor_scale=36, attn_scale=1.0)
    assert_exact(model, ROLLOUTS)
    assert fed(model, packed(model, ROLLOUTS)) == [(1, distinct_prefixes(ROLLOUTS))]


@pytest.mark.parametrize("family", ["llama", "lfm2", "gpt_oss", "bloom"])
def test_no_row_changes_another(family):
    model, (ids, labels, mask) = cached(family), padded(ROLLOUTS)
    before = hf.model_logprobs(model, ids, labels, mask, pack=True)
    after = hf.model_logprobs(model, ids.masked_fill(ids == 62, 99), labels.where(ids != 62, 99), mask, pack=True)
    assert (before != after).any(1).tolist() == [False, False, True, False, False, False]


def test_gaps_empty_rows_and_labels_that_are_not_the_input():
    model, (ids, _, mask) = cached("llama"), padded(ROLLOUTS)
    mask[0, 10:14], mask[1] = 0, 0
    labels = torch.randint(V, ids.shape).masked_fill(mask == 0, -100)
    assert_values(hf.model_logprobs(model, ids, labels, mask, pack=True), one_by_one(model, ids, labels, mask), 1e-4)
    nothing = hf.model_logprobs(model, ids, labels, 0 * mask, pack=True)
    assert not nothing.any()
    assert not gradient(model, nothing).any()


def test_positions_may_restart_but_not_jump():
    model, ids = cached("llama"), torch.tensor([[3, 4, 5, 3, 4, 6]])
    apart = hf.model_logprobs(model, ids.view(2, 3), ids.view(2, 3))
    found = hf.model_logprobs(model, ids, ids, pack=True, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))
    assert_values(found[0], torch.cat([apart[0], torch.zeros(1), apart[1]]), 1e-5)
    with pytest.raises(ValueError, match="position_ids must count"):
        hf.model_logprobs(model, ids, ids, pack=True, position_ids=torch.arange(6)[None] * 2)


def test_bad_batches():
    model, (ids, labels, mask) = cached("llama"), padded(ROLLOUTS)
    with pytest.raises(ValueError, match=f"Token {V} in row 2"):
        hf.model_logprobs(model, ids.masked_fill(ids == 62, V), labels, mask, pack=True)
    with pytest.raises(ValueError, match=r"as \[B, T\]"):
        hf.model_logprobs(model, ids, labels, mask[:, None, None], pack=True)
    with pytest.raises(ValueError, match="cannot pass token_type_ids"):
        hf.model_logprobs(cached("bert"), ids, labels, mask, pack=True, token_type_ids=mask)
    assert hf.model_logprobs(model, ids.masked_fill(mask == 0, -1), labels, mask, pack=True).isfinite().all()


def test_the_head_scores_each_distinct_target_once():
    class Rows(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "fastpref":
                scored.append(len(args[0]))
            return operator(*args, **kwargs or {})

    model, ids, scored = cached("llama"), torch.tensor(ROLLOUTS * 2), []
    with Rows():
        hf.model_logprobs(model, ids, ids.masked_fill(ids < 40, -100), pack=True)
        hf.group_logprobs(model, [[1, 2]], [[[3, 4], [3, 5], [3, 4]]])
    assert scored == [10 + 6, 3]


def test_equal_rows_with_nothing_to_share_run_as_they_are():
    model, ids = cached("llama"), torch.arange(120).view(2, 60)
    ids[:, 0] = 1
    assert fed(model, lambda: hf.model_logprobs(model, ids, ids, pack=True)) == [(2, 60)]
    assert torch.equal(hf.model_logprobs(model, ids, ids, pack=True), hf.model_logprobs(model, ids, ids))


def saved_bytes(model, rows):
    run, storages = packed(model, rows), {}
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def save(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(save, lambda tensor: tensor):
        run()
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss", "lfm2"])
def test_what_is_saved_grows_with_the_trees_tokens_alone(family):
    model, prompt = build(family, max_position_embeddings=512), [7] * 200
    bushy = [[*prompt, rollout, 3] for rollout in range(10, 60)]
    assert saved_bytes(model, bushy) < 1.15 * saved_bytes(model, [[*prompt, *range(10, 110)]])


@pytest.mark.parametrize("family", ["mamba", "bloom"])
def test_a_model_that_cannot_share_runs_in_buckets_and_is_warned_of_once(family):
    model, rows = build(family), [[row] * length for row, length in enumerate([3, 40, 4, 20, 39, 3, 19])]
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert fed(model, packed(model, rows)) == [(2, 40), (2, 20), (3, 4)]
    assert sum("without shared prompts" in str(warning.message) for warning in caught) == 1
    assert_exact(model, rows)


def test_a_model_that_padding_changes_is_refused():
    model = build("bloom")
    model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: output + output.mean(1, keepdim=True))
    with pytest.raises(ValueError, match="Padding changes the results of BloomForCausalLM"):
        packed(model, ROWS)()


def test_a_bidirectional_backbone_shares_nothing():
    backbone, rows = build("bert", is_decoder=False).base_model, [*ROLLOUTS[:2], [10, 11]]
    ids, _, mask = padded(rows)
    found = backbone_states(ModelHandle.of(backbone), ids, mask, last=False)
    assert_values(found[mask == 1], torch.cat([backbone(torch.tensor([row]))[0][0] for row in rows]), 1e-4)


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "wrapper"])
@pytest.mark.parametrize(
    "family", ["gemma2", "lfm2", "llama4_text", pytest.param("qwen3_next", marks=pytest.mark.slow)]
)
def test_gradient_checkpointing_beside_other_passes(family, how, device):
    changes = {"no_rope_layers": [1, 0], "floor_scale": 8} if family == "llama4_text" else {}
    model = build(family, device=device, **changes).train()
    batches = [padded(rows, device=device) for rows in (ROWS[:3], ROLLOUTS)]

    def run():
        values = [hf.model_logprobs(model, *batch, pack=True) for batch in batches]
        return gradient(model, torch.cat([x.flatten() for x in (*values, hf.model_logprobs(model, *batches[0]))]))

    expected = run()
    if how == "wrapper":
        apply_activation_checkpointing(model, check_fn=lambda module: "DecoderLayer" in type(module).__name__)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    assert_gradient(run(), expected)


@pytest.mark.parametrize("family", ["mistral", "lfm2", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_lora(family):
    model = with_lora(build(family), target_modules="all-linear").train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_exact(model, ROLLOUTS)
    assert fed(model, packed(model, ROLLOUTS)) == [(1, distinct_prefixes(ROLLOUTS))]


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss", pytest.param("qwen3_next", marks=pytest.mark.slow)])
def test_an_auxiliary_loss_is_the_padded_batchs(family):
    model, (ids, labels, mask) = build(family, num_experts_per_tok=1), padded(ROWS + ROLLOUTS)

    def run():
        return hf.model_stats(model, ids, labels, mask, pack=True, output_router_logits=True).aux_loss

    expected = model(input_ids=ids, attention_mask=mask, output_router_logits=True, use_cache=False).aux_loss
    assert_values(run(), expected, 1e-5)
    assert_gradient(gradient(model, run()), gradient(model, expected), 1e-3)
    assert fed(model, run) == [(1, distinct_prefixes(ROWS + ROLLOUTS))]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_neftune_has_the_size_that_it_has_when_padded(family):
    hooks = pytest.importorskip("transformers.integrations.neftune")
    model, noise = build(family).train(), []
    table = model.get_input_embeddings()
    torch.nn.init.zeros_(table.weight)
    table.neftune_noise_alpha = 5.0
    table.register_forward_hook(hooks.neftune_post_forward_hook)
    after = model.base_model.layers[0] if family == "llama" else model.base_model.word_embeddings_layernorm
    after.register_forward_pre_hook(lambda module, inputs: noise.append(inputs[0].abs().max().item()))
    run, size = packed(model, [[row] * length for row, length in enumerate([30, 30, 30, 4, 4])]), 5 / (32 * 32) ** 0.5
    run()
    noise.clear()
    run()
    assert noise == pytest.approx([size] * len(noise), rel=0.05)
    assert table.neftune_noise_alpha == 5.0
    model.eval()
    run()
    assert noise[-1] == 0


@pytest.mark.parametrize("seed", range(4))
def test_experts_that_flip_in_bfloat16_do_not_stop_sharing(seed):
    torch.manual_seed(seed)
    model = build("gpt_oss", torch.bfloat16, num_experts_per_tok=1, num_local_experts=16, initializer_range=0.3)
    assert describe(ModelHandle.of(model)) == "prompts are shared"
    model.model.norm.register_forward_hook(by_index)
    assert "depends on where a row stands" in describe(ModelHandle.of(model))


def by_index(module, inputs, output):
    return output * (1 + torch.arange(output.shape[1])[:, None] / 8).to(output)


def running_mean(module, inputs, output):
    return output.cumsum(1) / torch.arange(1, 1 + output.shape[1])[:, None]


@pytest.mark.parametrize("hook", [by_index, running_mean])
@pytest.mark.parametrize("name", ["embed_tokens", "layers.0.mlp", "layers.1.self_attn.v_proj"])
def test_a_hook_that_comes_and_goes(name, hook):
    model, shared = build("llama"), [(1, distinct_prefixes(ROWS))]
    module = model.model.get_submodule(name)
    with module.register_forward_hook(lambda *unused: None):
        assert fed(model, packed(model, ROWS)) == shared
    with module.register_forward_hook(hook):
        assert_exact(model, ROWS)
    assert fed(model, packed(model, ROWS)) == shared


def test_toggled_checkpointing_brings_no_new_trial():
    model = tiny_llava()[0].train()

    def step():
        model.gradient_checkpointing_enable()
        packed(model, ROLLOUTS)()
        model.gradient_checkpointing_disable()

    assert fed(model, step) == [(1, distinct_prefixes(ROLLOUTS))]


@pytest.mark.slow
def test_a_switch_a_module_and_a_wrapper_that_change_later():
    model = build("llama4_text", no_rope_layers=[1, 0], floor_scale=36, attn_scale=1.0, attn_temperature_tuning=False)
    assert_exact(model, ROLLOUTS)
    model.model.layers[1].self_attn.attn_temperature_tuning = True
    assert_exact(model, ROLLOUTS)
    hybrid = build("lfm2")
    assert_exact(hybrid, ROWS)
    hybrid.model.layers[0].conv = build("lfm2").model.layers[0].conv
    assert_exact(hybrid, ROWS)


@pytest.mark.parametrize("family", ["gpt2", "lfm2", "bloom"])
def test_the_trial_changes_nothing(family):
    model = build(family).train()
    before, weights = snapshot(model), {name: x.clone() for name, x in model.state_dict().items()}
    state = torch.get_rng_state()
    batches_within(ModelHandle.of(model), [], 1)
    assert snapshot(model) == before
    assert all(torch.equal(x, weights[name]) for name, x in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_batches_within_a_budget(family):
    handle, rows = ModelHandle.of(cached(family)), [row for row in ROWS + ROLLOUTS if len(row) > 1]
    batches = batches_within(handle, rows, 50)
    assert sorted(row for batch in batches for row in batch) == list(range(len(rows)))
    assert len(batches) <= (4 if family == "llama" else 9)
    for batch in batches:
        own = hf.pack_groups([rows[row][:1] for row in batch], [[rows[row][1:]] for row in batch])
        shapes = fed(handle.core, lambda own=own: hf.group_logprobs(handle.core, own))
        assert np.prod(shapes, 1).sum() <= 50
