"""Public objects in pickles: those of earlier releases, and the names in new ones."""

import io
import pickle
import re

import pytest
import torch
import transformers

import fastpref
from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer, random_llama
from tests.support.helpers import ROOT, assert_values, python

STORED = ROOT / "tests" / "stored" / "objects_1.pickle"


def test_they_open_and_still_work():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=258, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()
    # The file only names Transformers' objects, whose pickles change with its releases.
    outside = {"model": model, "decoder": model.model, "tokenizer": byte_tokenizer()}

    class Unpickler(pickle.Unpickler):
        persistent_load = outside.get

    stored = Unpickler(io.BytesIO(STORED.read_bytes())).load()
    model.load_state_dict(stored.pop("weights"))
    rewards = stored.pop("rewards")
    for name, value in stored.items():
        module = next(module for module in (fastpref, fastpref.hf, fastpref.trl) if name in module.__all__)
        assert type(value) is getattr(module, name)
    assert_values(stored["RewardModel"](stored["PackedBatch"]), rewards)
    assert_values(stored["RLPRScorer"](["Q"], [["<answer>1</answer>"]], ["1"]).rewards, stored["RLPRScores"].rewards)
    ids = stored["RLPRScorer"].tokenizer(["<answer>1</answer>"])["input_ids"]
    assert stored["RLPRReward"](["Q"], ids, reference=["1"]) == pytest.approx(stored["RLPRScores"].rewards[0].tolist())
    assert list(stored["TokenBudgetSampler"]) == [[0, 1], [2]]


@pytest.mark.slow
def test_they_open_before_fastpref_is_imported():
    script = r"import pickle, sys; pickle.loads(b'cfastpref.hf._batch\nPackedBatch\n.')"
    python("-c", f"{script}; assert sys.modules['fastpref._common.types'].TokenStats.__module__ == 'fastpref'")


def test_public_objects_pickle_under_public_names_alone():
    model, tokenizer, batch = random_llama(), byte_tokenizer(), hf.pack_pairs([[1, 2]], [[3]], [[4]])
    hidden, weight, labels = torch.ones(2, 1, 4), torch.ones(5, 4), torch.ones(2, 1).long()
    scorer, reward_model = hf.RLPRScorer(model, tokenizer), hf.RewardModel(random_llama())
    with torch.no_grad():
        objects = [batch, scorer, reward_model, fastpref.StdFilter(), hf.TokenBudgetSampler([], 1)]
        objects += [fastpref.trl.RLPRReward(model, tokenizer), fastpref.trl.ModelReward(reward_model, tokenizer)]
        objects += [hf.model_stats(model, batch), hf.model_loss(model, batch, torch.sum), scorer(["Q"], [["A"]], ["1"])]
        objects += [fastpref.token_stats(hidden, weight, labels), fastpref.dpo_loss(*torch.ones(4, 1))]
    named = [getattr(package, name) for package in (fastpref, hf, fastpref.trl) for name in package.__all__]
    stored = pickle.dumps([*objects, *filter(callable, named)], protocol=2)
    assert set(re.findall(rb"c(fastpref[\w.]*)\n", stored)) == {b"fastpref", b"fastpref.hf", b"fastpref.trl"}
    assert list(map(type, pickle.loads(stored)[: len(objects)])) == list(map(type, objects))
