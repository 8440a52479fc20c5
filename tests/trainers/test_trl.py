"""Patched TRL trainers against stock ones. These tests run on every supported release of TRL."""

import copy
import pickle
import sys

import peft
import pytest
import torch
import transformers
import trl

import fastpref
from fastpref.hf._compat import IS_VERSION_4
from tests.support.models import COMMON, tiny
from tests.support.trainers import FUSED_HEAD, assert_same_logs, build, logs_of

pytestmark = pytest.mark.slow
BALANCED = {"router_aux_loss_coef": 0.1}  # for the model too: on Transformers 4 the stock SFT loss reads only that one
MIXTURE = {"family": "mixtral", "model_changes": {"num_experts_per_tok": 2} | BALANCED, **BALANCED}
WEIGHTED = {"family": "gemma2", "loss_type": ["sigmoid", "sft"], "ld_alpha": 0.5, "use_weighting": FUSED_HEAD}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("DPO", {}),
        ("DPO", WEIGHTED),
        ("DPO", {"lora": {}, "max_length": 16}),
        ("DPO", {"precompute_ref_log_probs": True, "max_length": 22, "truncation_mode": "keep_end"}),
        ("DPO", MIXTURE),
        ("DPO", {"family": "lfm2"}),
        ("KTO", {}),
        ("KTO", {"lora": {}, "precompute_ref_log_probs": True, "gradient_checkpointing": False}),
        ("GRPO", {"num_iterations": 2}),
        ("GRPO", {"lora": {}, "entropy_coef": 0.05}),
        ("GRPO", MIXTURE),
        ("GRPO", {"cast_lm_head_to_fp32": True}),
        ("RLOO", {}),
        ("SFT", {}),
        ("SFT", MIXTURE),
        ("Reward", {}),
        ("Reward", {"lora": {}, "center_rewards_coefficient": 0.1}),
    ],
    ids=str,
)
def test_same_logs_without_trl_s_own_path(tmp_path, monkeypatch, kind, settings):
    stock = logs_of(build(kind, tmp_path, **settings))
    trainers = [build(kind, tmp_path, **settings) for _ in range(2)]
    forbid_stock_paths(monkeypatch)
    for trainer, pack in zip(trainers, (False, True), strict=True):
        assert_same_logs(logs_of(fastpref.trl.patch(trainer, pack=pack)), copy.deepcopy(stock))


def forbid_stock_paths(monkeypatch):
    names = "_ChunkedLogProbFunction", "selective_log_softmax", "selective_log_softmax_and_entropy", "_chunk"
    for module in [module for name, module in sys.modules.items() if name.startswith("trl.trainer.")]:
        for name in vars(module).keys() & names:
            monkeypatch.setattr(module, name, None)


@pytest.mark.parametrize("kind", ["DPO", "GRPO", "SFT"])
def test_the_stock_trainer_does_use_those_paths(tmp_path, monkeypatch, kind):
    trainer = build(kind, tmp_path)
    forbid_stock_paths(monkeypatch)
    with pytest.raises((AttributeError, TypeError), match="NoneType"):
        trainer.train()


def tokens_fed(trainer):
    """A list that gains the number of positions of each training pass."""
    counts = []

    def count(layer, arguments, output):
        if layer.training and torch.is_grad_enabled():
            counts.append(output.shape[:-1].numel())

    trainer.model.get_input_embeddings().register_forward_hook(count)
    return counts


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_a_packed_trainer_feeds_no_padding_and_no_prompt_twice(tmp_path, kind):
    trainer = fastpref.trl.patch(build(kind, tmp_path, max_steps=2), pack=True)
    counts = tokens_fed(trainer)
    trainer.train()
    stock = build(kind, tmp_path, max_steps=2)
    padded = tokens_fed(stock)
    stock.train()
    assert 0 < sum(counts) < 0.7 * sum(padded)


@pytest.mark.parametrize(
    ("kind", "settings", "together"),
    [
        ("GRPO", {}, True),
        ("GRPO", {"loss_type": "grpo", "num_iterations": 2, "beta": 0.0}, True),
        ("GRPO", {"loss_type": "dr_grpo", "gradient_accumulation_steps": 4, "steps_per_generation": 2}, True),
        ("GRPO", {"steps_per_generation": 3}, False),  # a group may now straddle two optimiser steps
        ("GRPO", {"loss_type": "bnpo"}, False),
        ("GRPO", {"entropy_coef": 0.1}, False),
        ("RLOO", {}, True),
    ],
    ids=str,
)
def test_groups_stay_together_where_the_update_stays_the_same(tmp_path, kind, settings, together):
    def trainer():
        ends_early = {"generation_kwargs": {"sequence_bias": [[[1], 4.0]]}}
        return build(kind, tmp_path, num_generations=4, per_device_train_batch_size=4, **ends_early, **settings)

    stock, prompts = trainer(), []
    stock_logs = logs_of(stock)
    patched = fastpref.trl.patch(trainer(), pack=True)

    def note(model, arguments, inputs):
        if inputs.get("fused_lm_head") and torch.is_grad_enabled():
            prompts.append(len(inputs["input_ids"].masked_fill(inputs["labels"] != -100, 0).unique(dim=0)))

    patched.model.register_forward_pre_hook(note, with_kwargs=True)
    assert_same_logs(logs_of(patched), stock_logs)
    assert (set(prompts) == {1}) == together
    for ours, theirs in zip(patched.model.parameters(), stock.model.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)


def test_sft_with_trl_s_own_packing(tmp_path):
    settings = {"packing": True, "max_length": 48, "per_device_train_batch_size": 1}
    stock = logs_of(build("SFT", tmp_path, **settings))
    assert_same_logs(logs_of(fastpref.trl.patch(build("SFT", tmp_path, **settings))), stock)


def test_a_reward_is_read_before_an_eos_that_is_also_the_padding(tmp_path):
    def trainer():
        built = build("Reward", tmp_path)
        built.model.config.pad_token_id = built.data_collator.pad_token_id = 1
        built.processing_class.pad_token = "<eos>"
        return built

    assert_same_logs(logs_of(fastpref.trl.patch(trainer(), pack=True)), logs_of(trainer()))


@pytest.mark.parametrize("kind", ["DPO", "Reward"])
def test_neftune_s_noise_has_the_stock_size(tmp_path, kind):
    def noise(trainer):
        table, sizes = trainer.model.get_input_embeddings(), []

        def measure(layer, arguments):
            if layer.training:  # each state's distance from the nearest embedding, which is far nearer than the rest
                sizes.append(torch.cdist(arguments[0].flatten(0, 1), table.weight).amin(1).mean().item())

        trainer.model.model.layers[0].register_forward_pre_hook(measure)
        trainer.train()
        return sizes[0]

    settings = {"neftune_noise_alpha": 1.0, "max_steps": 1, "per_device_train_batch_size": 8}
    stock = noise(build(kind, tmp_path, **settings))
    assert noise(fastpref.trl.patch(build(kind, tmp_path, **settings), pack=True)) == pytest.approx(stock, rel=0.03)


@pytest.mark.parametrize("pack", [False, True])
def test_mixed_precision(tmp_path, pack):
    stock = logs_of(build("DPO", tmp_path, bf16=True))
    patched = logs_of(fastpref.trl.patch(build("DPO", tmp_path, bf16=True), pack=pack))
    assert patched[0]["loss"] == pytest.approx(stock[0]["loss"], abs=1e-6)  # the reference runs under autocast too
    for name in ("grad_norm", "logps/chosen", "entropy"):
        assert [entry[name] for entry in patched[:3]] == pytest.approx([entry[name] for entry in stock[:3]], rel=0.03)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_copy_of_a_patched_model_is_its_own_model(tmp_path, bf16):
    trainer = fastpref.trl.patch(
        build("DPO", tmp_path, max_steps=1, bf16=bf16, gradient_checkpointing=False), pack=True
    )
    trainer.train()
    ids = torch.tensor([[5, 6, 7, 8]])

    def values(model):
        with torch.no_grad():
            return model.eval()(ids).logits, model(ids, labels=ids, fused_lm_head=True).log_probs

    for model in (trainer.model, trainer.ref_model):
        before, twin, pickled = values(model), copy.deepcopy(model), pickle.dumps(model)
        torch.nn.init.normal_(model.model.norm.weight)
        assert not any(map(torch.equal, values(model), before))
        assert all(map(torch.equal, values(twin), before))
        assert b"fastpref" not in pickled
        torch.testing.assert_close(pickle.loads(pickled)(ids).logits, before[0], rtol=0, atol=0.1 if bf16 else 0)


def test_iterative_dpo_with_a_snapshot_as_the_reference(tmp_path):
    def second_round(prepare):
        first = prepare(build("DPO", tmp_path, max_steps=1))
        first.train()
        return logs_of(prepare(build("DPO", tmp_path, models=(first.model, copy.deepcopy(first.model)))))

    stock = second_round(lambda trainer: trainer)
    assert stock[2]["loss"] != pytest.approx(stock[0]["loss"], abs=1e-3)
    assert_same_logs(second_round(lambda trainer: fastpref.trl.patch(trainer, pack=True)), stock)


def test_generation_and_checkpoints_are_unaffected(tmp_path):
    trainer = fastpref.trl.patch(fastpref.trl.patch(build("DPO", tmp_path)), pack=True)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(trainer.model.device)
    assert "fastpref" not in (tmp_path / "saved" / "config.json").read_text()
    ids = torch.tensor([[5, 6, 7]], device=loaded.device)
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=8) for model in (trainer.model, loaded)))


def test_refusals(tmp_path):
    with pytest.raises(TypeError, match=r"DPOTrainer.*got object"):
        fastpref.trl.patch(object())
    trainer = build("DPO", tmp_path)
    with pytest.raises(TypeError, match="pakc"):
        fastpref.trl.patch(trainer, pakc=True)
    with pytest.raises(ValueError, match="backend"):
        fastpref.trl.patch(trainer, backend="tirton")
    trainer.ref_model.lm_head.register_forward_hook(lambda _, hidden, logits: logits.abs())
    before = trainer.model.forward
    with pytest.raises(ValueError, match="cannot reproduce"):
        fastpref.trl.patch(trainer)
    assert trainer.model.forward == before


def test_a_release_is_judged_by_what_it_offers(tmp_path, monkeypatch):
    trainer = build("DPO", tmp_path)
    monkeypatch.setattr(trl, "__version__", "7.0.0")
    fastpref.trl.patch(trainer)
    monkeypatch.delattr(sys.modules[type(trainer).__module__], "add_fused_lm_head", raising=False)
    monkeypatch.delattr(type(trainer), "_get_per_token_logps_and_entropies", raising=False)
    with pytest.raises(ValueError, match=r"TRL 7\.0\.0 offers fastpref no place"):
        fastpref.trl.patch(trainer)


@pytest.mark.skipif(FUSED_HEAD, reason="only TRL 1.14 needs logits for these")
@pytest.mark.parametrize(("kind", "settings"), [("DPO", {"use_weighting": True}), ("SFT", {"loss_type": "dft"})])
def test_options_that_need_logits_are_refused_by_name(tmp_path, kind, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        fastpref.trl.patch(build(kind, tmp_path, **settings))


@pytest.mark.skipif(not FUSED_HEAD, reason="the stock trainer of TRL 1.14 has no auxiliary loss for this family")
def test_an_auxiliary_loss_that_the_model_itself_does_not_compute(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1, "head_dim": 8}
    changes = {"vocab_size": 258, "moe_intermediate_size": 16, "first_k_dense_replace": 1}
    config = transformers.AutoConfig.for_model("glm4_moe", **COMMON | experts | changes)
    if not hasattr(config, "output_router_logits"):
        pytest.skip("this release of Transformers returns no router logits for this family")
    model = transformers.AutoModelForCausalLM.from_config(config)

    def trainer():
        return build("DPO", tmp_path, models=(copy.deepcopy(model), copy.deepcopy(model)), router_aux_loss_coef=0.01)

    stock = logs_of(trainer())
    assert stock[0]["aux_loss"] > 1
    for pack in (False, True):
        assert_same_logs(logs_of(fastpref.trl.patch(trainer(), pack=pack)), copy.deepcopy(stock))


@pytest.mark.parametrize("kind", ["DPO", "SFT"] if FUSED_HEAD else ["SFT"])
def test_virtual_tokens(tmp_path, kind):
    def trainer():
        tuning = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        return build(kind, tmp_path, models=(peft.get_peft_model(tiny(vocab_size=258), tuning), None))

    def seeded(prepare):
        torch.manual_seed(0)
        return logs_of(prepare(trainer()))

    assert_same_logs(seeded(fastpref.trl.patch), seeded(lambda stock: stock))
    with pytest.raises(ValueError, match="virtual tokens"):
        fastpref.trl.patch(trainer(), pack=True)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("SFT", {"packing": True, "max_length": 48, "per_device_train_batch_size": 1}, "TRL's own packing"),
        ("DPO", {"lora": {"alora_invocation_tokens": [85, 99]}, "gradient_checkpointing": False}, "activated LoRA"),
        ("Reward", {"family": "bert"}, "does not score the last token"),
    ],
)
def test_what_cannot_be_packed_is_refused_or_said_at_once(tmp_path, kind, settings, reason):
    trainer = build(kind, tmp_path, max_steps=1, **settings)
    with pytest.raises(ValueError, match=reason):
        fastpref.trl.patch(trainer, pack=True)
    with pytest.warns(UserWarning, match=reason):
        fastpref.trl.patch(trainer, pack="auto")
    if not (IS_VERSION_4 and kind == "Reward"):  # there the stock trainer gives BERT keywords that it does not take
        assert trainer.train().training_loss > 0


def test_auto_packs_and_eval_packing_needs_something_to_evaluate(tmp_path):
    trainer = build("SFT", tmp_path, max_steps=1)
    trainer.args.eval_packing, trainer.eval_dataset = True, None
    fastpref.trl.patch(fastpref.trl.patch(trainer, pack=True), pack="auto")
    rows = []
    trainer.model.model.norm.register_forward_hook(lambda _, x, out: rows.append(len(out)))
    trainer.train()
    assert rows[-2:] == [1, 1]


def test_a_loss_that_never_asks_for_log_probs_is_said_at_the_first_step(tmp_path):
    trainer = fastpref.trl.patch(build("SFT", tmp_path, max_steps=1))
    trainer.compute_loss = lambda model, inputs, **others: model(inputs["input_ids"]).logits.mean()
    with pytest.warns(UserWarning, match="no effect on this SFTTrainer"):
        trainer.train()


def test_trials_run_under_the_trainer_s_autocast(tmp_path):
    """FlashAttention takes only 16 bits, and TRL loads float32 weights."""
    trainer, seen = build("DPO", tmp_path, bf16=True, max_steps=1), set()
    for model in (trainer.model, trainer.ref_model):
        model.model.layers[0].self_attn.q_proj.register_forward_hook(lambda _, x, out: seen.add(out.dtype))
    fastpref.trl.patch(trainer, pack=True).train()
    assert seen == {torch.bfloat16}
