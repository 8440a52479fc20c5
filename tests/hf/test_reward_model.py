"""`RewardModel`: pooling, packed pairs and checkpoints."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from fastpref.hf._reward import checkpoints
from tests.support import families, sweep
from tests.support.helpers import ROOT, assert_gradient, assert_values
from tests.support.models import COMMON, tiny

IDS = torch.tensor([[5, 6, 7, 1], [8, 9, 1, 1]])
STORED_REWARDS = {
    "mamba2": [3.12677, 0.821],
    "bert": [3.43517, 3.69426],
    "compiled": [1.00714, -0.39966],
    "llama4": [1.56289, 2.4253],
}


def reward_model(family="llama", **options):
    model = hf.RewardModel(tiny(family, **options))
    torch.nn.init.normal_(model.reward_head.weight)
    return model


@pytest.mark.filterwarnings("ignore:.*runs padded")
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mamba"])
def test_padding_anywhere_and_equal_to_eos(family):
    model = reward_model(family)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 0]])
    ids = torch.ones_like(mask).masked_scatter(mask == 1, torch.tensor([5, 6, 1] * 3))
    alone = model.reward_head(model.backbone(torch.tensor([[5, 6, 1]])).last_hidden_state[0, -1])
    for pack in (False, True):
        assert_values(model(ids, mask, pack=pack), alone.expand(3))
        with pytest.raises(ValueError, match="all zero"):
            model(ids, mask * 0, pack=pack)


def test_a_padded_batch_is_packed_into_its_tree():
    model, fed = reward_model(), []
    ids = torch.cat([torch.arange(10, 50).expand(3, -1), torch.tensor([[5, 6, 7], [8, 9, 0], [0, 0, 0]])], 1)
    packed = model(ids, ids != 0, pack=True)
    with model.get_input_embeddings().register_forward_hook(lambda layer, inputs, out: fed.append(inputs[0].numel())):
        model(ids, ids != 0, pack=True)
    assert fed[-1] == 40 + 3 + 2
    assert_values(packed, padded := model(ids, ids != 0), 1e-4)
    assert_gradient(*(torch.autograd.grad(x.prod(), model.get_input_embeddings().weight)[0] for x in (packed, padded)))


@pytest.mark.filterwarnings("ignore:.*without shared prompts")
@pytest.mark.parametrize("family", ["mistral", "mamba"])
def test_packed_pairs(family):
    model, prompts, chosen, rejected = reward_model(family), [[5, 6, 7], [8]], [[9, 10], []], [[11], [12, 13, 14]]
    packed = torch.cat(model.pair_rewards(prompts, chosen, rejected))
    alone = torch.cat([model(torch.tensor([p + c])) for p, c in zip(prompts * 2, chosen + rejected, strict=True)])
    assert_values(packed, alone, 1e-4)
    assert_gradient(
        *(torch.autograd.grad(x.prod(), model.backbone.get_input_embeddings().weight)[0] for x in (packed, alone))
    )


@pytest.mark.parametrize(
    ("family", "dtype"), [("llama", torch.bfloat16), ("gpt2", torch.float32), ("mixtral", torch.float32)]
)
def test_save_load_and_export(tmp_path, family, dtype):
    model = reward_model(family, dtype=dtype)
    model.save_pretrained(tmp_path / "own")
    model.export(tmp_path / "exported", pad_token_id=0)
    for name in ("own", "exported"):
        assert torch.equal(hf.RewardModel.from_pretrained(tmp_path / name)(IDS), model(IDS))
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported", dtype="auto")
    assert_values(classifier(IDS).logits[:, 0], model(IDS).to(dtype))
    with pytest.raises(ValueError, match="not empty"):
        model.export(tmp_path / "own")
    with pytest.raises(ValueError, match="holds a Transformers model"):
        model.save_pretrained(tmp_path / "exported")


def test_a_checkpoint_of_format_1_still_loads():
    model = hf.RewardModel.from_pretrained(ROOT / "tests" / "stored" / "reward_model_1")
    assert_values(model(IDS), [-0.20916, -0.32061])


@pytest.mark.parametrize(("pad", "size"), [(1, 258), (None, 260)], ids=["pad is EOS, full table", "no pad"])
def test_an_export_pads_with_a_token_that_ends_no_sequence(tmp_path, pad, size):
    model, tokenizer = reward_model(vocab_size=size, pad_token_id=pad), byte_tokenizer()
    tokenizer.pad_token = pad and tokenizer.eos_token
    for options in ({"pad_token_id": 1}, {"tokenizer": tokenizer, "pad_token_id": 1}, {})[: 3 if pad else 2]:
        with pytest.raises(ValueError, match="one token early"):
            model.export(tmp_path, **options)
    model.export(tmp_path, tokenizer=tokenizer)
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    texts, stored = ["Ice.<eos>", "A longer text.<eos>"], transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert classifier.config.pad_token_id == stored.pad_token_id != tokenizer.pad_token_id
    batch = stored(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
    expected = torch.cat([model(torch.tensor([tokenizer.encode(text)])) for text in texts])
    assert_values(classifier(**batch).logits[:, 0], expected)


def test_pickles_of_the_last_release_open_and_new_ones_name_nothing_private():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=258, tie_word_embeddings=True, **sizes))
    modules = set()

    class Unpickler(pickle.Unpickler):  # the file only names Transformers' objects, whose pickles change
        persistent_load = {"model": model.eval(), "decoder": model.model, "tokenizer": byte_tokenizer()}.get

        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    stored = Unpickler(io.BytesIO((ROOT / "tests" / "stored" / "reward_objects_1.pickle").read_bytes())).load()
    model.load_state_dict(stored["weights"])
    modules.clear()
    for each in (stored, Unpickler(io.BytesIO(pickle.dumps(stored))).load()):
        assert_values(each["RewardModel"](torch.tensor([[5, 6, 7, 1], [8, 9, 3, 1]])), stored["rewards"])
        assert_values(each["RLPRScorer"](["Q"], [["<answer>1</answer>"]], ["1"]).rewards, stored["scores"])
    public = {type(stored[name]).__module__ for name in ("RewardModel", "RLPRScorer", "RLPRReward")}
    assert {name for name in modules if name.startswith("fastpref")} <= {"fastpref.hf", *public}


def test_a_sharded_classifier(tmp_path):
    classifier = transformers.LlamaForSequenceClassification(tiny(num_labels=1).config).eval()
    classifier.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_values(hf.RewardModel.from_pretrained(tmp_path)(IDS), classifier(IDS).logits[:, 0])


def test_an_interrupted_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    (model := reward_model()).save_pretrained(tmp_path)

    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoints, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        reward_model("gpt2").save_pretrained(tmp_path)
    assert torch.equal(hf.RewardModel.from_pretrained(tmp_path)(IDS), model(IDS))
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


@pytest.fixture
def published():
    """A language model, and a reward model made from it in the published key layout."""
    model = tiny()
    tensors = {f"backbone.{name}": tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    return model, tensors | {"reward_head.weight": torch.randn(1, 32)}


def test_the_published_layout(tmp_path, published):
    model, tensors = published
    assert len(tensors) == 9 * 2 + 3
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="Pass config="):
        hf.RewardModel.from_pretrained(tmp_path)
    expected = model.model(IDS).last_hidden_state[:, -1] @ tensors["reward_head.weight"][0]
    assert_values(hf.RewardModel.from_pretrained(tmp_path, config=model.config)(IDS), expected)
    model.config.save_pretrained(tmp_path)
    assert_values(hf.RewardModel.from_pretrained(tmp_path)(IDS), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"backbone.model.norm.weight": None}, "missing backbone.model.norm.weight"),
        ({"reward_head.weight": None}, "missing reward_head.weight"),
        ({"backbone.model.norm.weight": torch.ones(5)}, r"misshapen backbone.model.norm.weight \(\[5\], not \[32\]\)"),
        ({"reward_head.weight": torch.ones(2, 32)}, "misshapen reward_head.weight"),
        ({"reward_head.bias": torch.ones(1)}, "unexpected reward_head.bias"),
        ({"backbone.model.layers.2.mlp.up_proj.weight": torch.ones(1)}, "unexpected backbone.model.layers.2"),
    ],
)
def test_bad_keys_are_named(tmp_path, published, change, message):
    model, tensors = published
    save_file({name: x for name, x in (tensors | change).items() if x is not None}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        hf.RewardModel.from_pretrained(tmp_path, config=model.config)


def test_other_files_are_refused(tmp_path):
    tiny().save_pretrained(tmp_path / "language")
    with pytest.raises(ValueError, match=r"missing score.weight"):
        hf.RewardModel.from_pretrained(tmp_path / "language")
    reward_model().save_pretrained(tmp_path)
    path = tmp_path / "model.safetensors"
    save_file({name: x.clone() for name, x in load_file(path).items()}, path, {"fastpref_format_version": "2"})
    with pytest.raises(ValueError, match="format version 2"):
        hf.RewardModel.from_pretrained(tmp_path)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(ValueError, match="not a whole safetensors file"):
        hf.RewardModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", STORED_REWARDS)
def test_what_the_first_release_saved_but_could_not_load(name):
    if name != "compiled" and not transformers.__version__.startswith("5"):
        pytest.skip("saved by Transformers 5")
    assert_values(
        hf.RewardModel.from_pretrained(ROOT / "tests" / "stored" / f"reward_model_1_{name}")(IDS), STORED_REWARDS[name]
    )


def mllama():
    config = transformers.models.mllama.configuration_mllama.MllamaTextConfig(
        **COMMON, cross_attention_layers=[1], rope_scaling={"rope_type": "default"}
    )
    return transformers.MllamaForCausalLM(config).eval()


@pytest.mark.parametrize("make", [lambda: tiny("llama4_text"), mllama], ids=["llama4", "mllama"])
def test_a_language_model_that_is_its_own_base_model(tmp_path, make):
    model = hf.RewardModel(language := make())
    expected = language.model(IDS).last_hidden_state[:, -1] @ model.reward_head.weight[0]
    model.save_pretrained(tmp_path)
    for each in (model, hf.RewardModel.from_pretrained(tmp_path)):
        assert_values(each(IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["bart", "big_bird", "falcon_h1", "reformer", "roberta", "trocr"])
def test_families_whose_decoder_is_not_auto_model_s(tmp_path, family):
    (model := hf.RewardModel(families.build(family))).save_pretrained(tmp_path)
    assert torch.equal(hf.RewardModel.from_pretrained(tmp_path)(IDS), model(IDS))


def test_a_family_that_ignores_the_mask_takes_no_padding():
    with pytest.raises(ValueError, match="CpmAntModel ignores attention_mask"):
        hf.RewardModel(families.build("cpmant"))(IDS, IDS != 1)


@pytest.mark.slow
def test_a_family_without_a_cache():
    assert sweep.reward(families.build("openai-gpt")) == "yes"


@pytest.mark.slow
def test_doge_is_refused_where_its_attention_sees_later_tokens():
    model, ids = families.build("doge"), torch.arange(30, 39)[None]
    if not torch.allclose(model(ids).logits[:, :5], model(ids[:, :5]).logits, atol=1e-4):
        with pytest.raises(ValueError, match=r"DogeModel.*eager"):
            hf.RewardModel(model)(ids)
        model.config._attn_implementation = "eager"
    assert sweep.reward(model) == "yes"


def test_a_classifier_whose_configuration_has_no_label_count(tmp_path):
    (classifier := transformers.LlamaForSequenceClassification(tiny(num_labels=1).config)).save_pretrained(tmp_path)
    tiny().config.save_pretrained(tmp_path)
    assert_values(hf.RewardModel.from_pretrained(tmp_path)(IDS), classifier(IDS).logits[:, 0])


@pytest.mark.parametrize("kind", [transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification])
def test_offloaded_weights(tmp_path, kind):
    (plain := kind.from_config(tiny(num_labels=1).config)).save_pretrained(tmp_path / "plain")
    places = {"model.layers": "cpu", "model.rotary_emb": "cpu", "model.norm": "disk", "model.embed_tokens": "disk"}
    places["score" if hasattr(plain, "score") else "lm_head"] = "disk"
    model = hf.RewardModel(kind.from_pretrained(tmp_path / "plain", device_map=places, offload_folder=tmp_path / "off"))
    head = getattr(plain, "score", model.reward_head)
    expected = head(plain.model(IDS).last_hidden_state[:, -1])[:, 0]
    model.save_pretrained(tmp_path / "saved")
    for each in (model, hf.RewardModel.from_pretrained(tmp_path / "saved")):
        assert_values(each(IDS), expected)


def test_each_tensor_keeps_its_dtype(tmp_path):
    (model := reward_model()).backbone.embed_tokens.bfloat16()
    model.save_pretrained(tmp_path / "own"), model.export(tmp_path / "exported")
    for name in ("own", "exported"):
        torch.testing.assert_close(
            hf.RewardModel.from_pretrained(tmp_path / name).state_dict(), model.state_dict(), rtol=0, atol=0
        )
        widened = hf.RewardModel.from_pretrained(tmp_path / name, dtype=torch.float64)
        assert {tensor.dtype for tensor in widened.parameters()} == {torch.float64}


@pytest.mark.parametrize(
    "make",
    [lambda: reward_model().bfloat16(), lambda: reward_model("gemma2")],
    ids=["rounded frequencies", "eager attention"],
)
def test_what_no_tensor_holds_is_kept_too(tmp_path, make):
    (model := make()).save_pretrained(tmp_path)
    ids = torch.randint(200, (2, 60))
    assert torch.equal(hf.RewardModel.from_pretrained(tmp_path)(ids), model(ids))


def test_the_next_save_removes_what_a_killed_one_left(tmp_path):
    (tmp_path / ".saving-abc").mkdir()
    (tmp_path / ".saving-abc" / "model.safetensors").write_bytes(b"half")
    (tmp_path / ".saving.lock").touch()
    reward_model().save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]


def test_saves_to_one_folder_take_turns(tmp_path):
    model = reward_model()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.save_pretrained, [tmp_path] * 12))
    assert torch.equal(hf.RewardModel.from_pretrained(tmp_path)(IDS), model(IDS))
