"""`RLPRScorer` against plain passes over texts that are written out in full."""

import json

import pytest
import tokenizers
import torch
import transformers

from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from tests.helpers import assert_values
from tests.models import tiny

THOUGHT = "<think>hm</think><answer>"


@pytest.fixture
def model():
    return tiny(vocab_size=260, max_position_embeddings=256)


def plain(model, tokenizer, before, scored, temperature=1.0):
    """The mean probability of the tokens of `scored`, after those of `before`."""
    first, own = (tokenizer(text)["input_ids"] for text in (before, scored))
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


def test_a_token_merged_with_a_neighbour_counts(model):
    vocabulary = byte_tokenizer().get_vocab() | {"Ġ4": 258, "2Ġ": 259}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("Ġ", "4"), ("2", "Ġ")]))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<eos>")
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
    ],
)
def test_bad_input(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        hf.RLPRScorer(model, byte_tokenizer())(*arguments)
