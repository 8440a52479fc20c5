"""Packed pairs against one-by-one passes."""

import pickle
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastpref import hf
from fastpref._tools.verify.models import check_packing
from fastpref.hf._compat import IS_VERSION_4
from tests.support.helpers import assert_passed, assert_values
from tests.support.models import V, snapshot, tiny, tiny_llava, with_lora
from tests.support.packing import assert_exact, build, distinct_prefixes, fed, padded

PAIRS = [[5, 6, 7], [8]], [[9, 10], [11, 12, 13]], [[14, 15, 16, 17], []]
cached = cache(tiny)


def assert_shares(model, **options):
    findings, note = check_packing(model, **options)
    assert_passed(findings)
    assert note == "prompts are shared"


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text", "gpt2", "opt", "bert", "mixtral", "recurrent_gemma"])
def test_family(family, device):
    findings, note = check_packing(build(family, device=device))
    assert_passed(findings)
    assert ("runs padded" if IS_VERSION_4 and family in ("opt", "bert") else "prompts are shared") in note


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss", "lfm2"])
def test_bfloat16(family, device):
    assert_shares(tiny(family, torch.bfloat16, device))


def test_a_vision_language_model_on_text():
    assert_shares(tiny_llava()[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_positions_that_cannot_be_set_are_noticed_however_little_they_matter(dtype):
    model = tiny(dtype=dtype, initializer_range=0.01)
    model.model.register_forward_pre_hook(
        lambda _, args, inputs: (args, inputs | dict.fromkeys({"position_ids", "cache_position"} & {*inputs})),
        with_kwargs=True,
    )
    assert "position_ids" in check_packing(model)[1]


@pytest.mark.slow
@given(
    st.sampled_from(["llama", "gemma2"]),
    st.lists(st.tuples(st.integers(1, 9), st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=4),
)
def test_any_lengths(family, lengths):
    assert_shares(cached(family), lengths=lengths)


@pytest.mark.slow
@given(
    st.lists(st.tuples(st.integers(1, 6), st.lists(st.integers(0, 6), min_size=1, max_size=5)), min_size=1, max_size=3)
)
def test_groups_of_any_size(lengths):
    model = cached("mistral")
    prompts = [torch.randint(3, (size,)) for size, _ in lengths]
    groups = [[torch.randint(3, (size,)) for size in sizes] for _, sizes in lengths]
    batch = hf.pack_groups(prompts, groups)
    stats = hf.group_stats(model, batch, temperature=0.8)
    assert batch.num_tokens == distinct_prefixes(
        [p.tolist() + c.tolist() for p, own in zip(prompts, groups, strict=True) for c in own]
    )
    sequences = [
        (len(prompt), torch.cat([prompt, c])[None])
        for prompt, group in zip(prompts, groups, strict=True)
        for c in group
    ]
    for row, (start, ids) in enumerate(sequences):
        alone = hf.model_stats(model, ids, ids, temperature=0.8)
        for found, expected in zip(stats[:2], alone[:2], strict=True):
            assert_values(found[row, batch.mask[row]], expected[0, start - 1 :], 1e-4)
            assert not found[row, ~batch.mask[row]].any()


def test_the_backbone_sees_each_token_once():
    model, seen = tiny(), []
    hf.pair_logprobs(model, *PAIRS)
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: seen.append(ids[0].tolist()))
    hf.pair_logprobs(model, *PAIRS)
    assert seen == [[[5, 6, 7, 9, 10, 14, 15, 16, 17, 8, 11, 12, 13]]]


def test_a_system_prompt_is_fed_once():
    model, system = tiny(max_position_embeddings=128), list(range(100))
    prompts = [[*system, *range(first, first + 4)] for first in range(4)]
    assert fed(model, lambda: hf.pair_logprobs(model, prompts, [[5] * 4] * 4, [[6] * 3] * 4)) == [(1, 144)]


def test_a_completion_changes_no_other(device):
    model, (prompts, chosen, rejected) = tiny(device=device), PAIRS
    before = torch.stack(hf.pair_logprobs(model, *PAIRS))
    after = torch.stack(hf.pair_logprobs(model, prompts, [[99, 98], chosen[1]], rejected))
    assert (before != after).tolist() == [[True, False], [False, False]]
    assert before[1, 1] == 0


def test_one_batch_serves_policy_and_reference():
    model, batch = with_lora(tiny()), pickle.loads(pickle.dumps(hf.pack_pairs(*PAIRS)))
    with torch.inference_mode(), model.disable_adapter():
        reference = hf.pair_logprobs(model, batch)
    policy = hf.pair_logprobs(model, batch)
    policy[0].sum().backward()
    assert not torch.equal(policy[0], reference[0])
    assert_shares(model)


def test_the_model_is_restored_after_an_exception():
    hf.pair_logprobs(model := tiny(), *PAIRS)
    model.model.norm.register_forward_hook(lambda *unused: 1 / 0)
    before = snapshot(model)
    with pytest.raises(ZeroDivisionError):
        hf.pair_logprobs(model, *PAIRS)
    assert (snapshot(model), model.config._attn_implementation) == (before, "sdpa")


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (([[1], []], [[2], [2]], [[3], [3]]), "prompt of pair 1 is empty"),
        (([[1], [1]], [[2]], [[3], [3]]), "pair 1 is incomplete"),
        (([[1], [1]], [[2], [2]], [[3], [V]]), f"Token {V} in pair 1 .*V={V}"),
        (([[1], [-100]], [[2], [2]], [[3], [3]]), "Token -100 in pair 1"),
        (([[1], [1] * 60], [[2], [2] * 5], [[3], [3]]), "pair 1 have 65 tokens.*context is 64"),
        (([[1], "text"], [[2], [2]], [[3], [3]]), "pair 1 must be a flat list of integer"),
        (([], [], []), "one or more prompts"),
        (([[1]], [[2]]), "Give either"),
        ((hf.pack_groups([[1]], [[[2], [3], [4], [5]]]),), "two completions"),
    ],
)
def test_bad_pairs(pairs, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hf.pair_logprobs(cached("llama"), *pairs)


@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_frequencies_that_follow_the_length_keep_rows_apart(kind):
    if kind == "longrope":
        rope = {"type": kind, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
        model = tiny("phi3", rope_scaling=rope, original_max_position_embeddings=16)
    else:
        model = tiny(rope_scaling={"rope_type": kind, "factor": 4.0}, max_position_embeddings=16)
    rows = [[1] * 3, [1] * 16, [1] * 15 + [2] * 2, [2] * 20, [1] * 24]
    assert_exact(model, rows)
    assert len(fed(model, lambda: hf.model_logprobs(model, *padded(rows), pack=True))) == (
        2 if kind == "longrope" else 4
    )


EXAMPLES = [{"prompt_ids": [1] * n, "chosen_ids": [2], "rejected_ids": [3, 4]} for n in (5, 1, 9, 2, 2, 7, 3)]


def test_a_loader_keeps_to_its_budget():
    sampler = hf.TokenBudgetSampler(EXAMPLES, 12, shuffle=True)
    batches = list(torch.utils.data.DataLoader(EXAMPLES, batch_sampler=sampler, collate_fn=hf.collate_pairs))
    assert len(batches) == len(sampler)
    assert max(batch.num_tokens for batch in batches) <= 12
    first = list(sampler)
    assert sorted(index for batch in first for index in batch) == list(range(7))
    sampler.set_epoch(1)
    assert list(sampler) != first
    with pytest.raises(ValueError, match="Pair 2 has 12 tokens"):
        hf.TokenBudgetSampler(EXAMPLES, 11)
    with pytest.raises(ValueError, match="Pair 0 has no prompt_ids"):
        hf.collate_pairs([{"prompt": "text"}])


def test_every_rank_gets_as_many_batches():
    ranks = [list(hf.TokenBudgetSampler(EXAMPLES, 12, rank=rank, world_size=2)) for rank in range(2)]
    assert ranks == [[[0, 1], [3, 4], [6]], [[2], [5], [0, 1]]]


def test_a_new_order_each_epoch_behind_accelerate():
    sharding = pytest.importorskip("accelerate.data_loader")
    sampler, orders = hf.TokenBudgetSampler(EXAMPLES * 4, 12, shuffle=True), set()
    loader = torch.utils.data.DataLoader(range(28), batch_sampler=sampler, collate_fn=tuple)
    loader = sharding.prepare_data_loader(loader, num_processes=2, process_index=1)
    for epoch in range(3):
        loader.set_epoch(epoch)
        orders.add(tuple(loader))
    assert len(orders) == 3


def test_a_data_set_whose_indexing_never_raises():
    class Cyclic(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            assert index < 3
            return EXAMPLES[index]

    assert list(hf.TokenBudgetSampler(Cyclic(), 12)) == [[0, 1], [2]]
