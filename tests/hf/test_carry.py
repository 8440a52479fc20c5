"""Prefixes that are carried across micro-batches, against one-by-one passes."""

import gc
import weakref

import numpy as np
import pytest
import torch

from fastpref import hf
from fastpref.hf._adapter import TALLY
from fastpref.hf._tree import carry
from fastpref.hf._tree.stretches import openings, shared_stretches
from tests.support.helpers import assert_gradient, assert_values
from tests.support.models import V, with_lora
from tests.support.packing import build, distinct_prefixes

pytestmark = pytest.mark.filterwarnings("ignore:.*without shared prompts")
SYSTEM = list(range(100, 160))
PROMPTS = [[*SYSTEM, *range(first, first + 50)] for first in (10, 20)]
GROUPS = [[[token, 3, 4, 5][: 2 + token % 3] for token in range(60, 64)]] * 2


def long(family="llama", **changes):
    return build(family, max_position_embeddings=512, **changes).train()


def agent_tree(seed):
    """Each turn continues an earlier one, mostly from its end. Every token after the first is scored."""
    random, rows = np.random.default_rng(seed), [SYSTEM]
    for _ in range(8):
        parent = rows[random.integers(len(rows))]
        kept = len(parent) if random.random() < 0.7 else random.integers(1, len(parent))
        rows.append(parent[:kept] + random.integers(V, size=random.integers(0, 45)).tolist())
    return [SYSTEM[:1]], [[row[1:] for row in rows]]


def flat_gradient(model):
    found = torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])
    model.zero_grad()
    return found


def loss_of(logprobs, indices):
    return (logprobs.cos().sum(1) * (indices + 1.0).sin().to(logprobs)).sum()


def expected(model, prompts, groups):
    rows = [(prompt, completion) for prompt, own in zip(prompts, groups, strict=True) for completion in own]
    for index, (prompt, completion) in enumerate(rows):
        ids = torch.tensor([prompt + completion], device=model.device)
        logprobs = (
            model(input_ids=ids, use_cache=False).logits[0, :-1].float().log_softmax(1).gather(1, ids[0, 1:, None])
        )
        loss_of(logprobs[len(prompt) - 1 :].T, torch.tensor([index])).backward()
    return flat_gradient(model)


def carried(model, prompts=PROMPTS, groups=GROUPS, **options):
    """The gradient, and the tokens that were fed."""
    budget, before = max(len(p) + len(c) for p, own in zip(prompts, groups, strict=True) for c in own), TALLY.fed
    with hf.MicroBatches(model, prompts, groups, **{"max_tokens": budget} | options) as step:
        for batch in step:
            loss_of(hf.group_logprobs(model, batch), batch.indices).backward()
    return flat_gradient(model), TALLY.fed - before


TWICE = 2 * 160 + 2 * sum(map(len, GROUPS[0]))


@pytest.mark.parametrize("how", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("family", ["llama", *(pytest.param(x, marks=pytest.mark.slow) for x in ("gemma2", "gpt_oss"))])
def test_nested_prefixes_are_fed_twice_and_get_their_gradient(family, how, device):
    model = long(family, device=device)
    true = expected(model, PROMPTS, GROUPS)
    if how:
        model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
    found, fed = carried(model)
    assert_gradient(found, true, 1e-4)
    assert fed == TWICE


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))])
def test_an_agent_s_branching_turns(seed):
    model, (prompts, groups) = long("mistral", sliding_window=70), agent_tree(seed)
    found, fed = carried(model, prompts, groups)
    assert_gradient(found, expected(model, prompts, groups), 1e-4)
    assert fed <= carried(model, prompts, groups, carry_mib=0)[1]
    assert fed >= distinct_prefixes(groups[0])


@pytest.mark.parametrize("targets", [["q_proj"], "all-linear", ["v_proj", "lm_head"]], ids=str)
def test_lora_beside_its_reference(targets):
    model = with_lora(long(), target_modules=targets).train()
    with model.disable_adapter(), torch.no_grad():
        reference = hf.group_logprobs(model, PROMPTS, GROUPS)
    before = TALLY.fed
    with hf.MicroBatches(model, PROMPTS, GROUPS, max_tokens=114) as step:
        for batch in step:
            with model.disable_adapter(), torch.no_grad():
                found = hf.group_logprobs(model, batch)
            assert_values(found, reference[batch.indices, : found.shape[1]], 1e-4)
            hf.model_loss(model, batch, lambda x, rows=batch.indices: loss_of(x, rows)).loss.backward()
    assert TALLY.fed - before == 2 * TWICE - 160  # without gradients, once
    assert_gradient(flat_gradient(model), expected(model, PROMPTS, GROUPS), 1e-4)


def test_pairs_stay_together_and_a_reward_model_carries():
    model, pairs = hf.RewardModel(long()), hf.pack_pairs(PROMPTS * 2, [[1], [2], [3], [4]], [[5, 6]] * 4)
    torch.nn.init.normal_(model.reward_head.weight)
    step = hf.MicroBatches(model, pairs, max_tokens=113)
    margins = torch.sub(*model.pair_rewards(pairs))
    margins.sin().sum().backward()
    true, before = flat_gradient(model), TALLY.fed
    with step:
        for batch in step:
            assert_values(found := torch.sub(*model.pair_rewards(batch)), margins[batch.indices], 1e-4)
            found.sin().sum().backward()
    assert_gradient(flat_gradient(model), true, 1e-4)
    assert (len(step), TALLY.fed - before) == (4, 2 * 160 + 4 * 3)


def test_past_the_cap_a_prefix_is_fed_again():
    model = long()
    true, system = expected(model, PROMPTS, GROUPS), 60 * (2 * 2 * 16 + 32) * 8 / 2**20
    found, fed = carried(model, carry_mib=system)
    assert_gradient(found, true, 1e-4)
    assert TWICE < fed < carried(model, carry_mib=0.99 * system)[1] == carried(model, carry_mib=0)[1]


def test_what_waits_on_the_host_is_still_repaid(monkeypatch):
    def spill(step, device, needed, fed):
        for held in needed:
            held.home = torch.device("cpu")

    monkeypatch.setattr(carry.Step, "make_room", spill)
    assert_gradient(carried(model := long())[0], expected(model, PROMPTS, GROUPS), 1e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_dropout": 0.1}),
        ("bloom", {}),
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}}),
    ],
)
def test_where_carrying_would_not_be_exact_the_prefix_is_fed_again(family, changes):
    model = long(family, original_max_position_embeddings=113, **changes)
    carried(model)  # which finds any noise
    assert carried(model)[1] == carried(model, carry_mib=0)[1]
    assert_gradient(carried(model.eval())[0], expected(model, PROMPTS, GROUPS), 1e-4)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_prefix_has_the_same_dropout_when_it_is_stored_and_when_it_is_repaid(checkpointed):
    model, states = with_lora(long(), target_modules="all-linear", lora_dropout=0.3).train(), []
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.model.norm.register_forward_hook(lambda module, inputs, output: states.append(output[0, :110].detach()))
    gradients, stored = [], []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        found, fed = carried(model, PROMPTS[:1], GROUPS[:1])
        assert fed == 2 * 110 + sum(map(len, GROUPS[0]))
        first, last = (each for each in states[-len(GROUPS[0]) - 1 :] if len(each) == 110)
        assert_values(last, first, 1e-5)
        gradients.append(found), stored.append(first)
    assert torch.equal(*gradients[:2])
    assert not torch.allclose(*stored[1:], atol=1e-2)


def test_a_hook_that_acts_on_the_embeddings():
    model = long()
    model.get_input_embeddings().register_forward_hook(lambda module, inputs, output: output.cumsum(1) / 9)
    assert_gradient(carried(model)[0], expected(model, PROMPTS, GROUPS), 1e-4)


def test_a_last_micro_batch_with_no_gradient_of_its_own_still_pays():
    model = long()
    hf.group_logprobs(model, PROMPTS[:1], [GROUPS[0][:3]]).sum().backward()
    true = flat_gradient(model)
    with hf.MicroBatches(model, PROMPTS[:1], GROUPS[:1], max_tokens=114) as step:
        for batch in step:
            (hf.group_logprobs(model, batch).sum() * (not batch.is_last)).backward()
    assert_gradient(flat_gradient(model), true, 1e-4)


def leave_early(model, step):
    hf.group_logprobs(model, next(iter(step))).sum().backward()


def list_first(model, step):
    for batch in list(step):
        hf.group_logprobs(model, batch).sum().backward()


def one_backward(model, step):
    sum(hf.group_logprobs(model, batch).sum() for batch in step).backward()


def each(action):
    def run(model, step):
        for batch in step:
            action(model, batch, hf.group_logprobs(model, batch).sum())

    return run


def twice(model, batch, loss):
    torch.autograd.grad(loss, list(model.parameters()), retain_graph=True)
    loss.backward()


def updating(model, batch, loss):
    loss.backward()
    torch.optim.AdamW(model.parameters(), fused=True).step()


def decaying(model, batch, loss):
    loss.backward()
    model.lm_head.weight.detach().mul_(0.9)


def changing(model, batch, loss):
    loss.backward()
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: 2 * output)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (leave_early, "left after 1 of its"),
        (list_first, "out of its turn"),
        (one_backward, "before the next one"),
        (each(twice), "once, before the next one"),
        (each(lambda model, batch, loss: batch.is_last or loss.backward()), "backward.. was not called"),
        (each(updating), "optimiser was called in the middle"),
        (each(decaying), "weights changed in the middle"),
        (each(changing), "model was changed in the middle"),
    ],
)
def test_a_step_that_is_misused_is_an_error_and_leaves_nothing(misuse, message):
    model = long(num_hidden_layers=1)
    with pytest.raises(RuntimeError, match=message), hf.MicroBatches(model, PROMPTS, GROUPS, max_tokens=114) as step:
        misuse(model, step)
    model.zero_grad()
    model.model.layers[0].mlp._forward_hooks.clear()
    assert_gradient(carried(model)[0], expected(model, PROMPTS, GROUPS), 1e-4)


def test_an_interrupt_frees_what_was_carried():
    def interrupted():
        with hf.MicroBatches(model, PROMPTS, GROUPS, max_tokens=114) as step:
            (loss := hf.group_logprobs(model, next(iter(step))).sum()).backward()
            (store,) = carry.Step.running().stores.values()
            held.extend(weakref.ref(x) for each in store._held.values() for x in each.owed.values())
            kept.append(loss)
            raise KeyboardInterrupt

    model, held, kept = long(), [], []
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    gc.collect()
    assert held
    assert [each() for each in held] == [None] * len(held)
    assert carry.Step.running() is None


def test_bad_steps():
    with pytest.raises(ValueError, match="group 0 needs 114 tokens"):
        hf.MicroBatches(long(), PROMPTS, GROUPS, max_tokens=113)
    with pytest.raises(RuntimeError, match="inside `with"):
        next(iter(hf.MicroBatches(long(), PROMPTS, GROUPS, max_tokens=200)))


def test_a_chat_template_s_header_is_not_worth_a_pass():
    batches = [[np.r_[np.arange(30), np.full(900, 50 + index)]] for index in range(4)]
    assert len(stretches := shared_stretches(batches)) == 1
    assert not any(openings(batches, stretches, [1], 9))
