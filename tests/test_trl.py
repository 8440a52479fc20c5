"""Patched TRL trainers against stock ones."""

import pytest
import torch
import transformers
import trl

import fastpref
from fastpref._tools.tiny import byte_tokenizer
from tests.trainers import assert_same_logs, build, logs_of


@pytest.mark.parametrize(
    ("kind", "pack", "settings"),
    [
        ("DPO", False, {}),
        ("DPO", False, {"family": "gemma2", "loss_type": ["sigmoid", "sft"], "use_weighting": True, "ld_alpha": 0.5}),
        ("DPO", False, {"precompute_ref_log_probs": True, "gradient_checkpointing": False}),
        ("DPO", False, {"lora": {}}),
        (
            "DPO",
            False,
            {"family": "mixtral", "model_changes": {"output_router_logits": True}, "router_aux_loss_coef": 0.1},
        ),
        ("DPO", True, {}),
        ("DPO", True, {"family": "gemma2", "use_weighting": True, "ld_alpha": 0.5}),
        ("DPO", True, {"lora": {}, "precompute_ref_log_probs": True}),
        ("DPO", True, {"lora": {}, "max_length": 16}),
        ("DPO", True, {"max_length": 22, "truncation_mode": "keep_end"}),
        ("KTO", False, {}),
        ("KTO", False, {"lora": {}, "precompute_ref_log_probs": True}),
        ("GRPO", False, {"family": "granite", "num_iterations": 2}),
        ("GRPO", False, {"lora": {}, "entropy_coef": 0.05}),
        ("RLOO", False, {}),
    ],
    ids=str,
)
def test_same_logs_without_trl_s_own_path(tmp_path, monkeypatch, kind, pack, settings):
    stock = logs_of(build(kind, tmp_path, **settings))
    trainer = fastpref.trl.patch(build(kind, tmp_path, **settings), pack=pack)
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", None)
    assert_same_logs(logs_of(trainer), stock)


def test_the_stock_trainer_does_use_that_path(tmp_path, monkeypatch):
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", None)
    with pytest.raises(AttributeError, match="apply"):
        build("DPO", tmp_path).train()


@pytest.mark.parametrize("pack", [False, True])
def test_mixed_precision(tmp_path, pack):
    stock = logs_of(build("DPO", tmp_path, bf16=True))
    patched = logs_of(fastpref.trl.patch(build("DPO", tmp_path, bf16=True), pack=pack))
    assert patched[0]["loss"] == pytest.approx(stock[0]["loss"], abs=1e-6)  # the reference runs under autocast too
    for name in ("grad_norm", "logps/chosen", "entropy"):
        assert [entry[name] for entry in patched[:3]] == pytest.approx([entry[name] for entry in stock[:3]], rel=0.03)


def test_generation_and_checkpoints_are_unaffected(tmp_path):
    trainer = fastpref.trl.patch(fastpref.trl.patch(build("DPO", tmp_path)), pack=True)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved").to(trainer.model.device)
    assert "fastpref" not in (tmp_path / "saved" / "config.json").read_text()
    ids = torch.tensor([[5, 6, 7]], device=loaded.device)
    assert torch.equal(*(model.eval().generate(ids, max_new_tokens=8) for model in (trainer.model, loaded)))


def test_refusals(tmp_path, monkeypatch):
    with pytest.raises(TypeError, match=r"DPOTrainer.*got object"):
        fastpref.trl.patch(object())
    with pytest.raises(ValueError, match="pack=True for KTOTrainer"):
        fastpref.trl.patch(build("KTO", tmp_path), pack=True)
    with pytest.raises(ValueError, match="cast_lm_head_to_fp32"):
        fastpref.trl.patch(build("GRPO", tmp_path, cast_lm_head_to_fp32=True))
    with pytest.raises(ValueError, match="auxiliary loss"):
        fastpref.trl.patch(build("DPO", tmp_path, "mixtral", router_aux_loss_coef=0.1), pack=True)
    trainer = build("DPO", tmp_path)
    trainer.ref_model.lm_head.register_forward_hook(lambda _, hidden, logits: logits.abs())
    before = trainer.model.forward
    with pytest.raises(ValueError, match="cannot reproduce"):
        fastpref.trl.patch(trainer)
    assert trainer.model.forward is before
    monkeypatch.setattr(trl, "__version__", "1.200.0")
    with pytest.raises(ValueError, match=r"supports TRL 1\.20, and 1\.200\.0"):
        fastpref.trl.patch(trainer)


def rlpr(model):
    return fastpref.trl.RLPRReward(fastpref.hf.RLPRScorer(model, byte_tokenizer(), mode="R1_nothink"))


def test_the_rlpr_reward_is_the_scorer_s_even_for_part_of_a_group(tmp_path):
    trainer = build("GRPO", tmp_path, reward=rlpr)
    prompts, references = ["One?", "Two?", "Two?"], ["1", "2", "2"]
    texts = ["<answer>1</answer>", "no tags", "So <answer> 3"]
    found = trainer.reward_funcs[0](prompts, byte_tokenizer()(texts)["input_ids"], reference=references)
    scorer = fastpref.hf.RLPRScorer(trainer.model, byte_tokenizer(), mode="R1_nothink")
    assert found == pytest.approx(scorer(prompts, [[text] for text in texts], references).rewards[:, 0].tolist())
    assert found[0] >= 0.1
    assert {"rewards/rlpr/mean", "rlpr/format_ok"} <= logs_of(fastpref.trl.patch(trainer))[0].keys()


def test_the_filter_takes_advantages_away_and_resumes(tmp_path):
    def run(resume=None):
        std_filter = fastpref.StdFilter(scale=100, ema_start=1, filter_start=3)
        trainer = build("GRPO", tmp_path, beta=0.0, save_strategy="steps", save_steps=2)
        fastpref.trl.filter_prompts(fastpref.trl.patch(trainer), std_filter).train(resume)
        return trainer.state.log_history[:3], std_filter

    logs, whole = run()
    assert [(entry["rlpr/kept"], entry["grad_norm"] > 0) for entry in logs] == [(1, True), (1, True), (0, False)]
    logs, resumed = run(str(tmp_path / "run" / "checkpoint-2"))
    assert logs[2]["rlpr/kept"] == 0
    assert resumed.state_dict()["step"] == whole.state_dict()["step"] == 4
