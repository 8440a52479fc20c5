"""`RewardModel`: pooling, packed pairs and checkpoints."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fastpref import hf
from fastpref.hf._reward import saving
from tests.helpers import ROOT, assert_gradient, assert_values
from tests.models import tiny, with_lora

IDS = torch.tensor([[5, 6, 7, 1], [8, 9, 1, 1]])


def reward_model(family="llama", **options):
    model = hf.RewardModel(tiny(family, **options))
    torch.nn.init.normal_(model.reward_head.weight)
    return model


@pytest.mark.parametrize("family", ["llama", "gpt2", "opt", "mamba"])
def test_padding_anywhere_and_equal_to_eos(family):
    model = reward_model(family)
    mask = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 1, 1, 0]])
    ids = torch.ones_like(mask).masked_scatter(mask == 1, torch.tensor([5, 6, 1] * 3))
    alone = model.reward_head(model.backbone(torch.tensor([[5, 6, 1]])).last_hidden_state[0, -1])
    assert_values(model(ids, mask), alone.expand(3))
    with pytest.raises(ValueError, match="all zero"):
        model(ids, mask * 0)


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
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "exported")
    assert_values(classifier(IDS).logits[:, 0], model(IDS).to(dtype))
    with pytest.raises(ValueError, match="not empty"):
        model.export(tmp_path / "own")
    with pytest.raises(ValueError, match="holds a Transformers model"):
        model.save_pretrained(tmp_path / "exported")


def test_a_checkpoint_of_format_1_still_loads():
    model = hf.RewardModel.from_pretrained(ROOT / "tests" / "stored" / "reward_model_1")
    assert_values(model(IDS), [-0.20916, -0.32061])


def test_a_sharded_classifier(tmp_path):
    classifier = transformers.LlamaForSequenceClassification(tiny(num_labels=1).config).eval()
    classifier.save_pretrained(tmp_path, max_shard_size="20KB")
    assert_values(hf.RewardModel.from_pretrained(tmp_path)(IDS), classifier(IDS).logits[:, 0])


def test_an_interrupted_save_leaves_the_earlier_one(tmp_path, monkeypatch):
    (model := reward_model()).save_pretrained(tmp_path)

    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(saving, "save_file", interrupted)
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


def test_lora_is_merged_before_saving(tmp_path):
    model = hf.RewardModel(adapted := with_lora(tiny()))
    expected = model(IDS)
    with pytest.raises(ValueError, match="merge_and_unload"):
        model.save_pretrained(tmp_path)
    adapted.merge_and_unload()
    model.save_pretrained(tmp_path)
    assert_values(hf.RewardModel.from_pretrained(tmp_path)(IDS), expected)
