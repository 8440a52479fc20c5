"""Divergences, the top k and K given ids through models, against each model's own logits."""

import copy
import importlib.util

import pytest
import torch

import fastpref
from fastpref import hf
from fastpref._tools.verify.cases import schedules_run
from tests.hf.test_model_loss import PAIR_OF_ROW, ROWS, assert_same_gradients, at_labels, batch, one_by_one
from tests.support.forks import two_ranks
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import V, snapshot, tiny, with_lora

IDS, LABELS, MASK = batch(left=(0, 2, 1, 0))


def expected_values(log_p, log_q, labels=LABELS):
    kl = (log_p.exp() * (log_p - log_q.detach())).sum(-1) * (labels[:, 1:] != -100)
    logprobs, entropy = at_labels(log_p, labels)
    return fastpref.TokenDivergence(kl, logprobs, at_labels(log_q.detach(), labels)[0], entropy)


def dpo_with_kl(t):
    return fastpref.dpo_loss(*t.logprobs.sum(1).chunk(2), *t.ref_logprobs.sum(1).chunk(2)).loss + t.divergence.mean()


@pytest.mark.filterwarnings("ignore:.*share")
@pytest.mark.parametrize(
    ("student", "teacher", "pack"),
    [
        ("granite", "gemma2", False),
        ("phi", "llama", True),
        pytest.param("llama", "mamba", True, marks=pytest.mark.slow),  # which runs in buckets
        pytest.param("mamba", "llama", True, marks=pytest.mark.slow),
    ],
)
def test_models_of_different_families_and_widths(student, teacher, pack):
    model, ref = tiny(student), tiny(teacher, hidden_size=48)
    expected = expected_values(*(one_by_one(each, IDS, MASK, 0.8) for each in (model, ref)))
    options = {"pack": pack, "temperature": 0.8, "units": PAIR_OF_ROW, "workspace_mib": 0.02}
    with schedules_run() as ran:
        found = hf.model_divergence_loss(model, ref, IDS, LABELS, dpo_with_kl, MASK, **options)
    assert ran == ["single_pass"] or student == "mamba"
    assert_values(torch.stack(found[1:5]), torch.stack(expected))
    found.loss.backward(retain_graph=True)
    assert all(weight.grad is None for weight in ref.parameters())
    assert_same_gradients(found.loss, dpo_with_kl(expected), *model.parameters())


@pytest.mark.parametrize("adapted", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_the_model_without_its_adapter_is_the_reference(adapted):
    model = with_lora(copy.deepcopy(base := tiny()), **adapted)
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data += 0.05 * torch.randn_like(weight)
    expected = expected_values(one_by_one(model, IDS, MASK), one_by_one(base, IDS, MASK))
    found = hf.model_divergence(model, None, IDS, LABELS, MASK, pack=True)
    assert expected.divergence.max() > 0.01
    assert_values(torch.stack(found[:4]), torch.stack(expected))
    assert_same_gradients(found.divergence.sum(), expected.divergence.sum(), *model.parameters())

    passes = []
    model.get_input_embeddings().register_forward_hook(lambda *unused: passes.append(1))
    hf.model_divergence(model, None, IDS, LABELS, MASK, pack=True)
    before, _ = snapshot(model), passes.clear()
    hf.model_divergence(model, None, IDS, LABELS, MASK, pack=True)
    assert (len(passes), snapshot(model)) == (2, before)


def test_micro_batches_carry_the_prefix_of_each_model_apart():
    model, rows = with_lora(tiny(max_position_embeddings=128)), ([[7, 8] * 50], [[[2, 3], [4, 5], [6, 7]]])
    whole = hf.model_divergence(model, None, hf.pack_groups(*rows)).divergence
    leaves = [weight for weight in model.parameters() if weight.requires_grad]
    with hf.MicroBatches(model, *rows, max_tokens=102) as step:
        for part in step:
            found = hf.model_divergence_loss(model, None, part, lambda t: t.divergence.sum())
            assert_values(found.divergence, whole[part.indices])
            found.loss.backward()
    for leaf, expected in zip(leaves, torch.autograd.grad(whole.sum(), leaves), strict=True):
        assert_gradient(leaf.grad, expected, 1e-4)


def test_autocast_keeps_no_cast_from_the_reference_s_pass():
    model = tiny()
    with torch.autocast("cpu", torch.bfloat16):
        hf.model_divergence(model, model, IDS, LABELS, MASK).logprobs.sum().backward()
    assert all(weight.grad.any() for weight in model.parameters())


def test_a_packed_batch():
    model, ref, packed = tiny(), tiny(), hf.pack_groups([ROWS[0][:2]], [[ROWS[0][2:], ROWS[2][2:]]])
    ids, labels, mask = batch(ROWS[::2], width=7)
    expected = expected_values(*(one_by_one(each, ids, mask) for each in (model, ref)), labels).divergence[:, 1:]
    assert_values(hf.model_divergence_loss(model, ref, packed, lambda t: t.divergence.sum()).divergence, expected)
    top = hf.model_topk_logprobs(ref, packed, k=3)
    assert torch.equal(top.ids >= 0, packed.mask[..., None].expand(-1, -1, 3))
    assert_values(hf.model_gather_logprobs(ref, packed, top.ids), top.logprobs)


@pytest.mark.parametrize("pack", [False, True])
def test_top_k_distillation(pack):
    model, teacher, ignored = tiny(), tiny("granite"), LABELS[:, 1:, None] == -100
    top, expected = (
        hf.model_topk_logprobs(teacher, IDS, LABELS, MASK, k=4, pack=pack),
        one_by_one(teacher, IDS, MASK).topk(4),
    )
    assert torch.equal(top.ids, expected.indices.masked_fill(ignored, -1))
    assert_values(top.logprobs, expected.values * ~ignored)
    ids = top.ids.clone()
    ids[0, :, 1] = -1
    ids[2, 2, 2] = 7  # rows that share a state need not share their ids
    found = hf.model_gather_logprobs(model, IDS, ids, MASK, pack=pack)
    own = one_by_one(model, IDS, MASK).gather(2, ids.clamp(min=0)) * (ids >= 0)
    assert_values(found, own)
    assert_same_gradients(found.exp().sum(), own.exp().sum(), *model.parameters())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: hf.model_divergence(m, tiny(vocab_size=256), IDS, LABELS), f"V={V} and the reference V=256"),
        (lambda m: hf.model_divergence(m, None, IDS, LABELS), "has none in its layers"),
        (lambda m: hf.model_divergence(with_lora(m, bias="all"), None, IDS, LABELS), "own biases"),
        (lambda m: hf.model_gather_logprobs(m, IDS, IDS[..., None]), r"must be \[4, 7, K\]"),
        (lambda m: hf.model_gather_logprobs(m, IDS, torch.tensor([3, -5]).expand(4, 7, 2)), "Id -5"),
        (lambda m: hf.model_gather_logprobs(m, IDS, torch.full((4, 7, 2), -5)), "Id -5"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(tiny())


@pytest.mark.slow
def test_two_ranks(tmp_path):
    strategies = ["ddp", "fsdp2", *(["zero3"] if importlib.util.find_spec("deepspeed") else [])]
    assert two_ranks("tests/ranks/two_models.py", tmp_path, *strategies).count("passed") == 2 * len(strategies)
