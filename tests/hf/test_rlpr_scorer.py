"""`RLPRScorer` against plain passes over texts that are written out in full."""

import copy
import itertools
import json
import math
import pickle
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import fastpref
from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from tests.support.helpers import assert_values
from tests.support.models import tiny
from tests.support.rlpr import with_bos

THOUGHT = "<think>hm</think><answer>"
pytestmark = pytest.mark.filterwarnings("ignore:No response in this batch")


@pytest.fixture
def model():
    return tiny(vocab_size=260, max_position_embeddings=256)


def plain(model, tokenizer, before, scored, temperature=1.0):
    """The mean probability of the tokens of `scored`, after those of `before`."""
    first = tokenizer(before)["input_ids"] if isinstance(before, str) else before
    own = tokenizer(scored, add_special_tokens=False)["input_ids"]
    with torch.no_grad():
        probabilities = (model(torch.tensor([first + own])).logits[0, len(first) - 1 : -1] / temperature).softmax(-1)
    return probabilities[range(len(own)), own].mean().item()


@pytest.mark.parametrize("reference", ["42", "Is 42", "naïve 東京 🙂", "a</answer>b"])
@pytest.mark.parametrize("batch_tokens", [1, 70, 8192])
def test_probability_baseline_and_reward(model, reference, batch_tokens):
    tokenizer, prompt = byte_tokenizer(), "Is 42 in <answer> tags? "
    responses = [f"{THOUGHT}7</answer>", f"{THOUGHT}\n\n42", f" <think>42?</think> <answer> {reference} </answer>"]
    before = [f"{THOUGHT} ", f"{THOUGHT}\n\n", " <think>42?</think> <answer> "]
    scores = hf.RLPRScorer(model, tokenizer, temperature=0.6, batch_tokens=batch_tokens)(
        [prompt], [responses], [reference]
    )
    expected = torch.tensor([[plain(model, tokenizer, prompt + text, reference, 0.6) for text in before]])
    baseline = plain(model, tokenizer, f"{prompt} ", reference, 0.6)
    assert_values(scores.probability, expected, 1e-6)
    assert_values(scores.baseline, [baseline], 1e-6)
    assert_values(scores.rewards, 0.9 * (expected - baseline).clamp(min=0) + torch.tensor([0.1, 0, 0]), 1e-6)


def merging(*merges):
    vocabulary = byte_tokenizer().get_vocab() | {a + b: 258 + index for index, (a, b) in enumerate(merges)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, list(merges)))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")


def test_a_token_merged_with_a_neighbour_counts(model):
    tokenizer = merging(("Ġ", "4"), ("2", "Ġ"))
    assert tokenizer(" 42 ")["input_ids"] == [258, 259]
    scores = hf.RLPRScorer(model, tokenizer)(["Q"], [[THOUGHT]], ["42"])
    assert_values(scores.probability, [[plain(model, tokenizer, f"Q{THOUGHT}", " 42 ")]], 1e-6)


@pytest.mark.parametrize(
    ("mode", "response", "scorable", "format_ok"),
    [
        ("R1", f"{THOUGHT}1</answer>", True, True),
        ("R1", f"{THOUGHT}1</answer></answer>", True, False),
        ("R1", f"{THOUGHT}1<answer>2</answer>", False, False),
        ("R1", f"<think>{THOUGHT}1</answer>", False, False),
        ("R1", "</think><think><answer>1</answer>", False, False),
        ("R1", "<answer>1</answer>", False, False),
        ("R1", "", False, False),
        ("R1_nothink", "So <answer>1</answer>", True, True),
        ("R1_nothink", "</answer><answer>1", True, False),
        ("R1_nothink", "1", False, False),
    ],
)
def test_tags(model, mode, response, scorable, format_ok):
    scores = hf.RLPRScorer(model, byte_tokenizer(), mode=mode)(["Q"], [[response]], ["1"])
    assert (scores.scorable.item(), scores.probability.item() > 0, scores.format_ok.item()) == (
        scorable,
        scorable,
        format_ok,
    )


def test_an_empty_reference_and_a_repetitive_response(model):
    responses = [f"{THOUGHT}1</answer>", f"{THOUGHT}{'a ' * 20}</answer>", "a " * 20]
    assert_values(hf.RLPRScorer(model, byte_tokenizer())(["Q"], [responses], [""]).rewards, [[0.1, -0.9, 0]])


def test_an_overlong_sequence_affects_only_itself(model):
    scorer = hf.RLPRScorer(model, byte_tokenizer(), max_length=60)
    with pytest.warns(UserWarning, match="1 of the sequences exceed max_length=60"):
        scores = scorer(["Q", "R"], [[THOUGHT, "x" * 60 + THOUGHT], [THOUGHT, THOUGHT]], ["1", "2"])
    assert scores.too_long.tolist() == [[False, True], [False, False]]
    alone = scorer(["Q", "R"], [[THOUGHT]] * 2, ["1", "2"]).probability
    assert_values(scores.probability, alone * ~scores.too_long, 1e-7)


def test_a_group_shares_its_prompt_and_baselines_are_kept(model):
    scorer, seen = hf.RLPRScorer(model.train(), byte_tokenizer(), mode="R1_nothink"), []
    chat = [{"role": "user", "content": "Q" * 100}]
    baseline = scorer.baselines([chat], ["1"])
    model.lm_head.weight.data *= 2
    model.model.embed_tokens.register_forward_hook(lambda _, ids, out: seen.append(ids[0].numel()))
    resumed = hf.RLPRScorer(model, byte_tokenizer(), mode="R1_nothink")
    resumed.load_state_dict(json.loads(json.dumps(scorer.state_dict())))
    assert resumed([chat], [[f"{letter}<answer>" for letter in "abcd"]], ["1"]).baseline == baseline
    assert seen == [len(f"user: {'Q' * 100}\nassistant: ") + 4 * len("a<answer> 1")]
    assert model.training
    with pytest.raises(ValueError, match=r"temperature=0.5"):
        hf.RLPRScorer(model, byte_tokenizer(), temperature=0.5).load_state_dict(scorer.state_dict())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["Q"], ["text"], ["1"]), "list of strings"),
        ((["Q"], [["a"]], [1]), "Reference 0 must be a string"),
        ((["Q", "R"], [["a"], ["a", "b"]], ["1", "2"]), "prompt 1 has 2"),
        ((["Q"], [["a"]], ["1", "2"]), "one length"),
        (([""], [["a"]], ["1"]), "Prompt 0 is empty"),
        (([[5, -100]], [["a"]], ["1"]), "token ids must be in"),
        (([["Q", "R"]], [["a"]], ["1"]), "text, a list of chat messages or a list of token ids"),
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hf.RLPRScorer(model, byte_tokenizer())(*arguments)


@pytest.mark.parametrize("last", ["Q", "\n"])
def test_a_response_never_merges_with_the_prompt(model, last):
    tokenizer = merging(("Q", "<"), ("Ċ", "<"))
    scores = hf.RLPRScorer(model, tokenizer)([f"A{last}"], [[THOUGHT]], ["1"])
    before = tokenizer.encode(f"A{last}") + tokenizer.encode(f"{THOUGHT} ")
    assert_values(scores.probability, [[plain(model, tokenizer, before, "1")]], 1e-6)


def test_a_response_gains_no_leading_space(model):
    """SentencePiece tokenizers put one before every text."""
    letters = ["<eos>", "▁", *sorted(set(f"Q1/{THOUGHT}"))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
    with torch.no_grad():
        ids = torch.tensor([tokenizer.encode(f"Q{THOUGHT} 1")])
        expected = model(ids).logits[0, -2].softmax(0)[ids[0, -1]]
    assert_values(hf.RLPRScorer(model, tokenizer)(["Q"], [[THOUGHT]], ["1"]).probability[0, 0], expected, 1e-6)


@pytest.mark.parametrize(
    ("prompt", "options", "seen"),
    [
        ("Q: ", {}, "<bos>Q: "),
        ("<bos>Q: ", {}, "<bos>Q: "),
        ([{"role": "user", "content": "Q"}], {}, "<bos>user: Q\nassistant: "),
        ([{"role": "user", "content": "Q"}], {"chat_template_kwargs": {"hint": "!"}}, "<bos>user: Q\nassistant: !"),
        ([50, 27], {}, "Q:"),
        (torch.tensor([258, 258, 50]), {}, "<bos><bos>Q"),
    ],
    ids=str,
)
def test_the_prompt_has_the_policy_s_tokens(model, prompt, options, seen):
    scorer = hf.RLPRScorer(model, tokenizer := with_bos(), **options)
    scores, ids = scorer([prompt], [[THOUGHT]], ["7"]), tokenizer.encode(seen, add_special_tokens=False)
    assert scorer.tokenize(prompt) == ids
    for found, text in ((scores.probability[0], f"{THOUGHT} "), (scores.baseline, " ")):
        before = ids + tokenizer.encode(text, add_special_tokens=False)
        assert_values(found, [plain(model, tokenizer, before, "7")], 1e-6)


@pytest.mark.parametrize(
    ("prompt", "response", "before", "format_ok"),
    [
        ("Q<think>\n", "hm</think><answer>1</answer>", "hm</think><answer> ", True),
        ("Q<think>", f"{THOUGHT}1</answer>", None, False),
        ("Q<think>", "hm <answer>1</answer>", None, False),
        ("Q<think>\n\n</think>\n\n", "So <answer>1</answer>", "So <answer> ", True),
        ("Q</think>", "So <answer>1</answer>", "So <answer> ", True),
        ("Q<think></think>", f"{THOUGHT}1</answer>", f"{THOUGHT} ", True),
        ("Q<think></think><answer>", "1</answer>", " ", True),
        ("Q<think></think><answer> ", "1", "", False),
        ("Use <think> tags. Q", "hm</think><answer>1</answer>", None, False),
        ("Use <think></think><answer></answer>", f"{THOUGHT}1</answer>", f"{THOUGHT} ", True),
    ],
)
def test_tags_that_the_prompt_ends_with(model, prompt, response, before, format_ok):
    scores = hf.RLPRScorer(model, byte_tokenizer())([prompt], [[response]], ["7"])
    expected = 0.0 if before is None else plain(model, byte_tokenizer(), prompt + before, "7")
    assert_values(scores.probability, [[expected]], 1e-6)
    assert (scores.scorable.item(), scores.format_ok.item()) == (before is not None, format_ok)


@pytest.mark.slow
def test_every_way_that_trl_s_chat_templates_begin_a_reply():
    templates = sorted((Path(pytest.importorskip("trl").__file__).parent / "chat_templates").glob("*.jinja"))
    model, tokenizer = tiny(vocab_size=260, max_position_embeddings=4096, num_hidden_layers=1), with_bos()
    chat, starts = hf.rlpr_prompt("Legs on two cats?"), {}
    switches = {}, {"enable_thinking": False}, {"enable_thinking": True, "thinking": True}
    for template, switch in itertools.product(templates, switches):
        tokenizer.chat_template = template.read_text(encoding="utf-8")
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False, **switch)
        if (header := text.rpartition("cats?")[2][-60:]) in starts:
            continue
        after = {"<think>": "hm</think><answer>", "</think>": "So <answer>"}
        starts[header] = start = next((after[tag] for tag in after if header.rstrip().endswith(tag)), THOUGHT)
        scores = hf.RLPRScorer(model, tokenizer, chat_template_kwargs=switch)([chat], [[f"{start}8</answer>"]], ["8"])
        before = tokenizer.encode(f"{text}{start} ", add_special_tokens=False)
        assert scores.format_ok.item(), template.name
        assert scores.probability.item() == pytest.approx(plain(model, tokenizer, before, "8"), rel=1e-3), template.name
    assert len(set(starts.values())) == 3


def test_synchronize_needs_no_process_group(model):
    scorer = hf.RLPRScorer(model, byte_tokenizer(), synchronize=True)
    assert_values(scorer.baselines(["R"], ["1"]), [plain(model, byte_tokenizer(), "R ", "1")], 1e-6)


def test_a_batch_with_nothing_to_score_is_reported(model):
    with pytest.warns(UserWarning, match="No response in this batch can be scored.*<think>, </think>, <answer>"):
        hf.RLPRScorer(model, byte_tokenizer())(["Q"], [["1", "<answer>1</answer>"]], ["1"])


def test_a_baseline_that_is_nan_or_too_long_is_not_cached(model):
    scorer, weight = hf.RLPRScorer(model, byte_tokenizer(), max_length=20), model.model.embed_tokens.weight.data
    (spoiled,) = byte_tokenizer().encode("R")
    weight[spoiled] = math.nan
    assert scorer.baselines(["R"], ["1"]).isnan()
    with pytest.warns(UserWarning, match="exceed max_length"):
        assert scorer.baselines(["Q" * 20], ["1"]) == 0
    assert scorer.state_dict()["baselines"] == {}
    weight[spoiled] = 1
    assert_values(scorer.baselines(["R"], ["1"]), [plain(model, byte_tokenizer(), "R ", "1")], 1e-6)


def test_a_late_prompt_gets_its_baseline_from_the_initial_weights(model):
    initial, scorer = copy.deepcopy(model), hf.RLPRScorer(model, byte_tokenizer())
    scorer(["Q"], [[THOUGHT]], ["1"])
    model.lm_head.weight.data *= 2
    expected = plain(initial, byte_tokenizer(), "R ", "1"), plain(model, byte_tokenizer(), f"R{THOUGHT} ", "1")
    resumed, helped = (hf.RLPRScorer(model, byte_tokenizer(), initial_model=each) for each in (None, initial))
    for each in (resumed, helped):
        each.load_state_dict(scorer.state_dict())
    for each in (pickle.loads(pickle.dumps(scorer)), scorer, helped):
        scores = each(["R"], [[THOUGHT]], ["1"])
        assert (scores.baseline.item(), scores.probability.item()) == pytest.approx(expected, rel=1e-5)
    resumed(["Q"], [[THOUGHT]], ["1"])
    with pytest.raises(ValueError, match="initial weights"):
        resumed(["R"], [[THOUGHT]], ["1"])


STORED = {"format_version": 1, "temperature": 0.6, "aggregation": "mean_prob"}
STORED["baselines"] = {
    "6dcf1aa99ac1b3b32f68afc4f516bcc08b9e5c919e0d9abbfba62ee3af765477": 0.25,
    "ab43330b8c79189f5a17d9c08bac21fe8435963bc60773f4a03ea60ed5c06d12": math.nan,
}


def test_a_stored_state_opens_without_its_nan_and_sets_the_temperature(model):
    (scorer := hf.RLPRScorer(model, byte_tokenizer())).load_state_dict(STORED)
    chat, text = [{"role": "user", "content": "Q"}], "user: Q\nassistant: "
    assert scorer.baselines([chat, text, byte_tokenizer().encode(text)], ["1"] * 3).tolist() == [0.25] * 3
    assert_values(scorer.baselines(["R"], ["2"]), [plain(model, byte_tokenizer(), "R ", "2", 0.6)], 1e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_the_default_dtype_changes_nothing(model, dtype):
    def rewards():
        scores = hf.RLPRScorer(model, byte_tokenizer())(
            ["Q", "R"], [[THOUGHT, f"{THOUGHT}\n</answer>"]] * 2, ["1", "2"]
        )
        return [*scores, fastpref.group_advantages(scores.rewards), fastpref.StdFilter().keep(scores.rewards)]

    torch.set_default_dtype(dtype)
    try:
        found = rewards()
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(found, rewards(), rtol=0, atol=0)


LONG_ROPE = {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 1e4}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bloom", "lfm2", "longrope"])
def test_no_pass_exceeds_the_budget(family):
    if family == "longrope":
        factors = {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
        model = tiny(vocab_size=260, max_position_embeddings=256, head_dim=8, rope_scaling=LONG_ROPE | factors)
    else:
        model = tiny(family, vocab_size=260, max_position_embeddings=256)
    scorer, sizes = hf.RLPRScorer(model, byte_tokenizer(), mode="R1_nothink", batch_tokens=120), []
    responses = [
        f"{letter * length}<answer>" for letter, length in zip("abcdefgh", [1, 2, 70, 3, 1, 9, 2, 4], strict=True)
    ]
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: sizes.append(ids[0].numel()))
    scorer(["Q" * 20], [responses], ["1"])  # a first call also tries the model out
    sizes.clear()
    found = scorer(["Q" * 20], [responses], ["1"]).probability
    assert max(sizes) <= 120
    assert_values(found, [[plain(model, byte_tokenizer(), f"{'Q' * 20}{text} ", "1") for text in responses]], 1e-6)
