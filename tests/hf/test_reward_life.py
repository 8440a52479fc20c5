"""A reward model in the real `Trainer`, Accelerate, PEFT and `RewardTrainer`: every step gives the same rewards."""

import copy
import importlib.util
import json

import accelerate
import datasets
import peft
import pytest
import torch
import transformers
import trl
from safetensors.torch import load_file, save_file

import fastpref
from fastpref import hf
from fastpref._tools.tiny import byte_tokenizer
from tests.support.forks import two_ranks
from tests.support.helpers import ROOT, assert_gradient, assert_values
from tests.support.models import tiny, with_lora

IDS = torch.tensor([[5, 6, 7, 1], [8, 9, 3, 1]])
PAIRS = [{"prompt_ids": [5 + i, 6], "chosen_ids": [7, 1], "rejected_ids": [8 + i, 9, 1]} for i in range(8)]
load = hf.RewardModel.from_pretrained


def lora(**options):
    return peft.LoraConfig(**{"r": 3, "lora_alpha": 7, "target_modules": "all-linear"} | options)


@pytest.fixture
def base(tmp_path):
    tiny(vocab_size=260).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def language_model(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def classifier(folder, **options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, **{"num_labels": 1} | options)


def put_on_backbone(model):
    model.backbone = peft.get_peft_model(model.backbone, lora())
    return model


ADAPTED = {
    "outside": lambda base: peft.get_peft_model(hf.RewardModel(language_model(base)), lora()),
    "outside, as a classifier": lambda base: peft.get_peft_model(
        hf.RewardModel(language_model(base)), lora(task_type="SEQ_CLS", target_modules=["q_proj"], use_dora=True)
    ),
    "inside": lambda base: hf.RewardModel(
        peft.get_peft_model(
            language_model(base), lora(task_type="CAUSAL_LM", alpha_pattern={"^model.layers.0.mlp.up_proj": 30})
        )
    ),
    "inside a classifier": lambda base: hf.RewardModel(
        peft.get_peft_model(classifier(base), lora(task_type="SEQ_CLS", modules_to_save=["norm"]))
    ),
    "on the backbone": lambda base: put_on_backbone(hf.RewardModel(language_model(base))),
}
WAYS = {"whole": lambda base: hf.RewardModel(language_model(base))} | ADAPTED


def ranking_loss(model, batch):
    return fastpref.margin_ranking_loss(*model(batch).view(-1, 2).unbind(1)).loss


class Ranker(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return ranking_loss(model, inputs["pairs"])

    @torch.no_grad()
    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        return self.compute_loss(model, inputs), None, None


def settings(folder, **changes):
    quiet = {"use_cpu": True, "bf16": False, "disable_tqdm": True, "report_to": [], "gradient_checkpointing": True}
    steps = {"max_steps": 2, "save_steps": 1, "learning_rate": 1e-2, "per_device_train_batch_size": 4}
    return {"output_dir": str(folder)} | quiet | steps | changes


def ranker(model, folder, **changes):
    arguments = transformers.TrainingArguments(**settings(folder, remove_unused_columns=False, **changes))
    return Ranker(model, arguments, lambda rows: {"pairs": hf.collate_pairs(rows)}, PAIRS, PAIRS)


def assert_merges_and_exports(model, expected, folder):
    merged = model.merge_and_unload()
    assert not any("lora" in name or "peft" in name for name in merged.state_dict())
    merged.save_pretrained(folder / "merged")
    merged.export(folder / "exported")
    for rewards in (merged(IDS), load(folder / "merged")(IDS), classifier(folder / "exported")(IDS).logits[:, 0]):
        assert_values(rewards, expected)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_under_trainer(base, tmp_path, way):
    model = WAYS[way](base)
    head, trainer = model.reward_head.weight.clone(), ranker(model, tmp_path / "run")
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert model.is_gradient_checkpointing
    assert trainer.evaluate()["eval_loss"] < before - 0.05
    assert not torch.equal(model.reward_head.weight, head)
    assert all(x.any() for name, x in model.named_parameters() if "lora_B" in name)
    expected = model(IDS)

    trainer.save_model(tmp_path / "final")
    assert_values(load(tmp_path / "final", config=base)(IDS), expected)
    assert_values(load(tmp_path / "run" / "checkpoint-2", config=model.config)(IDS), expected)
    ranker(resumed := WAYS[way](base), tmp_path / "again").train(str(tmp_path / "run" / "checkpoint-1"))
    assert_values(resumed.eval()(IDS), expected)

    model.save_pretrained(tmp_path / "own")
    assert (tmp_path / "own" / "model.safetensors").exists() == (way == "whole")
    load(tmp_path / "own").save_pretrained(tmp_path / "twice")
    assert_merges_and_exports(load(tmp_path / "twice"), expected, tmp_path / "loaded")
    assert_merges_and_exports(model, expected, tmp_path / "trained")


@pytest.mark.slow
def test_accumulated_steps_make_the_same_update(base, tmp_path):
    whole, parts = (model := WAYS["whole"](base)), copy.deepcopy(model)
    common = {"optim": "sgd", "max_grad_norm": 0, "save_strategy": "no"}
    ranker(whole, tmp_path, per_device_train_batch_size=8, **common).train()
    ranker(parts, tmp_path, gradient_accumulation_steps=2, **common).train()
    assert_values(parts(IDS), whole(IDS))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["whole", "outside", "inside"])
def test_under_accelerate(base, tmp_path, way):
    accelerator, model = accelerate.Accelerator(cpu=True), WAYS[way](base).train()
    model.gradient_checkpointing_enable()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 1e-2))
    accelerator.backward(ranking_loss(model, hf.collate_pairs(PAIRS)))
    optimizer.step()
    accelerator.save_state(tmp_path / "state")
    accelerator.save_model(model, tmp_path / "shards", max_shard_size="20KB")
    accelerator.save_model(torch.compile(model), tmp_path / "pickled", safe_serialization=False)
    for name in ("state", "shards", "pickled"):
        assert_values(load(tmp_path / name, config=base)(IDS), model(IDS))


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [None, {"task_type": "SEQ_CLS"}, {"modules_to_save": ["score"], "trainable_token_indices": [5, 7]}],
    ids=["whole", "adapter", "adapter with tokens"],
)
def test_what_reward_trainer_saves(base, tmp_path, options):
    language_model(base, dtype=torch.bfloat16).save_pretrained(tmp_path / "stored")  # and trained in float32
    rows = datasets.Dataset.from_list([{"prompt": f"{i}?", "chosen": " yes", "rejected": " no"} for i in range(8)])
    trainer = trl.RewardTrainer(
        classifier(tmp_path / "stored", dtype=torch.float32),
        trl.RewardConfig(**settings(tmp_path / "run")),
        train_dataset=rows,
        processing_class=byte_tokenizer(),
        peft_config=options and lora(target_modules=["q_proj", "down_proj"], **options),
    )
    trainer.train()
    expected = trainer.model.eval()(IDS).logits[:, 0]
    assert_values(hf.RewardModel(trainer.model)(IDS), expected)
    assert_values((loaded := load(tmp_path / "run" / "checkpoint-2"))(IDS), expected)
    assert_merges_and_exports(loaded, expected, tmp_path)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_gradients_reach_the_adapter(reentrant):
    plain = peft.get_peft_model(hf.RewardModel(tiny()), lora(init_lora_weights=False)).train()
    (checkpointed := copy.deepcopy(plain)).gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in (plain, checkpointed):
        ranking_loss(model, hf.collate_pairs(PAIRS)).backward()
    for ours, theirs in zip(checkpointed.parameters(), plain.parameters(), strict=True):
        if ours.requires_grad:
            assert_gradient(ours.grad, theirs.grad)


def test_a_trained_head_is_kept_or_refused(base, tmp_path):
    expected = (trained := classifier(base))(IDS).logits[:, 0]
    assert_values(hf.RewardModel(hf.RewardModel(trained))(IDS), expected)
    adapted = peft.get_peft_model(copy.deepcopy(trained), lora(init_lora_weights=False))  # on the head too
    assert_values(hf.RewardModel(adapted)(IDS), adapted(IDS).logits[:, 0])
    adapted.save_pretrained(tmp_path / "adapter")
    assert_values(load(tmp_path / "adapter", base=trained)(IDS), adapted(IDS).logits[:, 0])
    with pytest.raises(ValueError, match="rewards would be random"):
        load(tmp_path / "adapter")

    hf.RewardModel(untrained := classifier(base, num_labels=2))  # its checkpoint had no head to lose
    untrained.save_pretrained(tmp_path / "two")
    for make in (lambda: hf.RewardModel(classifier(tmp_path / "two", num_labels=2)), lambda: load(tmp_path / "two")):
        with pytest.raises(ValueError, match=r"one label.*out_features=2"):
            make()


def test_peft_itself_opens_the_adapters(base, tmp_path):
    expected = (inside := hf.RewardModel(with_lora(language_model(base))))(IDS)
    inside.save_pretrained(tmp_path / "inside")
    assert_values(peft.PeftModel.from_pretrained(classifier(base), tmp_path / "inside")(IDS).logits[:, 0], expected)
    (outside := ADAPTED["outside"](base)).save_pretrained(tmp_path / "outside")
    for trainable in (False, True):
        again = peft.PeftModel.from_pretrained(WAYS["whole"](base), tmp_path / "outside", is_trainable=trainable)
        assert_values(again(IDS), outside(IDS))


def test_an_adapter_on_a_saved_reward_model(tmp_path):
    hf.RewardModel(tiny("gpt2")).save_pretrained(tmp_path)
    (model := peft.get_peft_model(load(tmp_path), lora(init_lora_weights=False)).eval()).save_pretrained(tmp_path)
    assert_values(load(tmp_path)(IDS), model(IDS))


@pytest.mark.parametrize("family", ["mamba", "mixtral", "opt"])
def test_adapters_of_other_families(tmp_path, family):
    tiny(family).save_pretrained(tmp_path / "base")
    targets = ["in_proj"] if family == "mamba" else "all-linear"
    model = hf.RewardModel(with_lora(language_model(tmp_path / "base"), target_modules=targets))
    model.save_pretrained(tmp_path / "adapter")
    assert_values(load(tmp_path / "adapter").merge_and_unload()(IDS), model(IDS))
    model = hf.RewardModel(language_model(tmp_path / "base"))
    (model := peft.get_peft_model(model, lora(target_modules=targets, init_lora_weights=False))).save_pretrained(
        tmp_path
    )
    assert_values(load(tmp_path)(IDS), model(IDS))


def test_an_adapter_with_added_tokens(base, tmp_path):
    (grown := classifier(base)).resize_token_embeddings(270)
    model, ids = peft.get_peft_model(grown, lora(task_type="SEQ_CLS", init_lora_weights=False)), IDS + 260
    model.save_pretrained(tmp_path / "adapter")
    assert_values(load(tmp_path / "adapter")(ids), model(ids).logits[:, 0])


def test_a_float32_adapter_on_a_bfloat16_model(base, tmp_path):
    model = hf.RewardModel(with_lora(language_model(base, dtype=torch.bfloat16)))
    model.save_pretrained(tmp_path / "adapter")
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    for loaded in (load(tmp_path / "adapter"), load(tmp_path, config=base)):
        assert torch.equal(loaded(IDS), model(IDS))


def test_an_adapter_that_could_not_be_opened_again_is_not_saved(base, tmp_path):
    merged = hf.RewardModel(with_lora(language_model(base))).merge_and_unload()
    thawed, trained = hf.RewardModel(with_lora(language_model(base))), WAYS["whole"](base)
    thawed.backbone.norm.weight.data += 1e-6
    trained.backbone.layers[1].mlp.up_proj.weight.data[3, 5] += 1e-6
    for model in (hf.RewardModel(with_lora(tiny())), put_on_backbone(merged), thawed, put_on_backbone(trained)):
        expected = model(IDS)
        for write in (model.save_pretrained, model.export):
            with pytest.raises(ValueError, match=r"merge_and_unload\(\)"):
                write(tmp_path / "out")
        model.merge_and_unload().save_pretrained(tmp_path / "merged")
        assert_values(load(tmp_path / "merged")(IDS), expected)


def test_peft_s_own_save_refuses_a_base_that_was_trained(base, tmp_path):
    (trained := WAYS["whole"](base)).backbone.norm.weight.data *= 2
    model = peft.get_peft_model(copy.deepcopy(trained), lora(init_lora_weights=False))
    with pytest.raises(ValueError, match=r"norm.weight is no longer the one in.*merge_and_unload"):
        model.save_pretrained(folder := tmp_path / "adapter")
    for given, message in ((None, "Pass base="), (base, "other weights")):
        with pytest.raises(ValueError, match=message):
            load(folder, base=given)
    assert_values(load(folder, base=trained)(IDS), model(IDS))


@pytest.mark.parametrize("way", ["outside", "inside"])
def test_an_adapter_is_refused_on_a_base_that_has_changed(base, tmp_path, way):
    ADAPTED[way](base).save_pretrained(folder := tmp_path / "adapter")
    for other in (language_model(base, rms_norm_eps=0.1), tiny(vocab_size=260)):
        other.save_pretrained(tmp_path / "other")
        for given in (tmp_path / "other", language_model(tmp_path / "other")):
            with pytest.raises(ValueError, match=r"trained on one with (rms_norm_eps=1e-06 in place|other weights)"):
                load(folder, base=given)
    stored = json.loads((path := folder / "adapter_config.json").read_text())
    stored["auto_mapping"]["fastpref"]["format_version"] = 3
    path.write_text(json.dumps(stored))
    with pytest.raises(ValueError, match="format version 3"):
        load(folder)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda base: language_model(base, rms_norm_eps=0.1, attn_implementation="eager"),
        lambda base: language_model(base, dtype=torch.bfloat16).float(),
        lambda base: language_model(base).bfloat16(),
    ],
    ids=["settings", "widened", "rounded frequencies"],
)
def test_an_adapter_comes_back_on_its_base_as_that_was_loaded(base, tmp_path, prepare):
    model, ids = hf.RewardModel(with_lora(prepare(base))), torch.randint(200, (2, 60))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(load(tmp_path / "adapter")(ids), model(ids))


@pytest.mark.parametrize(
    ("name", "expected"),
    [("inside", [-0.206826, 0.059909]), ("state", [-0.206826, 0.059909]), ("outside", [0.041546, -0.781269])],
)
def test_adapters_of_version_1_still_open(monkeypatch, name, expected):
    monkeypatch.chdir(ROOT / "tests" / "stored" / "reward_adapter_1")  # they name their base from there
    assert_values(load(name, config="base" if name == "state" else None)(IDS), expected)


def test_a_damaged_or_orphaned_adapter_is_refused(base, tmp_path):
    (model := ADAPTED["outside"](base)).save_pretrained(folder := tmp_path / "adapter")
    stored = json.loads((path := folder / "adapter_config.json").read_text())
    path.write_text(json.dumps(stored | {"base_model_name_or_path": None}))
    with pytest.raises(ValueError, match="Pass base="):
        load(folder)
    assert_values(load(folder, base=base)(IDS), model(IDS))
    with pytest.raises(ValueError, match="does not fit its base"):
        load(folder, base=tiny(intermediate_size=40))
    tensors = load_file(path := folder / "adapter_model.safetensors")
    save_file({name: x.clone() for name, x in tensors.items() if "1.mlp.up_proj" not in name}, path)
    with pytest.raises(ValueError, match=r"missing .*layers.1.mlp.up_proj.lora_A"):
        load(folder, base=base)


def test_an_adapter_is_not_lost_in_offloaded_layers(base, tmp_path):
    def offloaded(part):
        places = dict.fromkeys(["embed_tokens", "rotary_emb", "norm", "layers.0", "layers.1"], "cpu") | {part: "disk"}
        places = {f"model.{name}": place for name, place in places.items()} | {"lm_head": "cpu"}
        return language_model(base, device_map=places, offload_folder=tmp_path / "off")

    (model := hf.RewardModel(with_lora(language_model(base)))).save_pretrained(folder := tmp_path / "adapter")
    assert_values(load(folder, base=offloaded("norm")).merge_and_unload()(IDS), model(IDS))
    with pytest.raises(ValueError, match="offloaded layers"):
        load(folder, base=offloaded("layers.1"))
    with pytest.raises(ValueError, match="offloaded layers"):
        hf.RewardModel(with_lora(offloaded("layers.1"))).merge_and_unload()


def test_a_state_dict_without_the_adapter_s_settings_still_loads():
    source, target = (hf.RewardModel(with_lora(tiny())) for _ in range(2))
    target.load_state_dict(dict(source.named_parameters()))
    assert_values(target(IDS), source(IDS))


def test_what_cannot_be_served_is_refused():
    with pytest.raises(ValueError, match="task_type='SEQ_CLS'"):
        peft.get_peft_model(hf.RewardModel(tiny()), lora(task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="aLoRA"):
        hf.RewardModel(with_lora(tiny(), alora_invocation_tokens=[7]))
    for keyword in ({"labels": IDS}, {"pakc": None}):
        with pytest.raises(TypeError, match=f"but got {next(iter(keyword))}"):
            hf.RewardModel(tiny())(IDS, **keyword)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["outside", "inside"])
def test_qlora(base, tmp_path, way):
    pytest.importorskip("bitsandbytes")

    def quantized():
        options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        return language_model(base, quantization_config=options, device_map="cpu")

    tiny(hidden_size=64, intermediate_size=128).save_pretrained(base)
    steps = [hf.RewardModel, lambda model: peft.get_peft_model(model, lora(init_lora_weights=False))]
    first, second = steps if way == "outside" else steps[::-1]
    (expected := (model := second(first(quantized())).train())(IDS)).sum().backward()
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    for given in (None, quantized()):
        assert_values(load(tmp_path / "adapter", base=given).train()(IDS), expected)
    load(tmp_path / "adapter", base=language_model(base)).merge_and_unload().export(tmp_path / "exported")
    (merged := model.merge_and_unload()).save_pretrained(tmp_path / "merged")
    assert_values(load(tmp_path / "merged").train()(IDS), merged(IDS))
    with pytest.raises(ValueError, match="quantized backbone cannot be exported"):
        merged.export(tmp_path / "refused")
    again = hf.RewardModel(with_lora(with_lora(quantized()).merge_and_unload()))
    with pytest.raises(ValueError, match="no longer the one in"):
        again.save_pretrained(tmp_path / "refused")


@pytest.mark.slow
def test_in_two_processes(base):
    strategies = ["fsdp2", *(["zero3"] if importlib.util.find_spec("deepspeed") else [])]
    assert two_ranks("tests/ranks/reward.py", base, *strategies).count("passed") == 2
