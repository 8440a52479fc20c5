"""A reward model among the reward functions of TRL's trainers."""

import peft
import pytest
import torch
import transformers

import fastpref
from fastpref import hf
from tests.support.models import tiny, with_lora
from tests.support.rlpr import response, scripted, with_bos

CHAT = [{"role": "user", "content": "Q"}]


def judge(base=None):
    model = hf.RewardModel(tiny(vocab_size=260, attention_dropout=0.5) if base is None else base)
    torch.nn.init.normal_(model.reward_head.weight)
    return model


def alone(model, text):
    return model.eval()(torch.tensor([with_bos().encode(text, add_special_tokens=False)])).item()


@pytest.mark.parametrize("batch_tokens", [1, 50, 8192])
def test_text_gets_one_eos_and_its_prompt_is_fed_once(batch_tokens):
    model, fed, prompts = judge().train(), [], ["Q" * 40, "R", "Q" * 40, "Q" * 40]
    reward = fastpref.trl.ModelReward(model, with_bos(), batch_tokens=batch_tokens)
    completions = ["ab", "c<eos>", "", "d"]
    reward(prompts, completions)  # a first call also tries the model out
    model.get_input_embeddings().register_forward_hook(lambda _, ids, out: fed.append(ids[0].numel()))
    found = reward(prompts, completions)
    assert model.training
    assert fed[1:] == ([42, 3, 2, 3] if batch_tokens == 1 else [50])  # after one token that finds how the model runs
    texts = [f"<bos>{'Q' * 40}ab", "<bos>Rc", f"<bos>{'Q' * 40}", f"<bos>{'Q' * 40}d"]
    assert found == pytest.approx([alone(model, f"{text}<eos>") for text in texts], rel=1e-4)


def test_a_chat_gets_the_template_with_its_row_s_options():
    model, reply = judge(), [{"role": "assistant", "content": "A"}]
    found = fastpref.trl.ModelReward(model, with_bos())([CHAT], [reply], chat_template_kwargs=[{"hint": "!"}])
    text = with_bos().apply_chat_template(CHAT + reply, tokenize=False, hint="!")
    assert found == pytest.approx([alone(model, text)], rel=1e-4)


def test_bad_input():
    with pytest.raises(TypeError, match=r"must be an hf.RewardModel, got LlamaForCausalLM"):
        fastpref.trl.ModelReward(tiny(), with_bos())
    reward = fastpref.trl.ModelReward(judge(), with_bos())
    for arguments, message in [
        ((["Q"], ["a", "b"]), "one length"),
        ((["Q"], ["a" * 99]), "64"),
        (([CHAT], ["a"]), "kind"),
    ]:
        with pytest.raises(ValueError, match=message):
            reward(*arguments)


@pytest.fixture
def base(tmp_path):
    """A stored language model whose tokenizer pads with EOS."""
    tiny(vocab_size=259, pad_token_id=1).save_pretrained(tmp_path / "base")
    (tokenizer := with_bos()).pad_token = "<eos>"
    tokenizer.save_pretrained(tmp_path / "base")
    return transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")


def assert_rewards(trainer, model, texts):
    expected = [alone(model, text) for text in texts]
    trainer.train()
    assert list(*trainer._logs["rewards"].values())[:2] == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["function", "RLOO", "module", "export", "adapter"])
def test_every_way_gives_the_trained_rewards(base, tmp_path, way):
    model, folder = judge(with_lora(base) if way == "adapter" else base), str(tmp_path / "saved")
    (model.export if way == "export" else model.save_pretrained)(folder)
    given = {"module": model, "export": folder, "adapter": folder}.get(way) or fastpref.trl.ModelReward(
        model, with_bos()
    )
    trainer = scripted(tmp_path, ["Q"] * 2, lambda *_: given, kind="RLOO" if way == "RLOO" else "GRPO")
    if way != "function":
        fastpref.trl.patch(trainer)
    assert_rewards(trainer, model, [f"<bos>Q{response(rollout, 2)}" for rollout in range(2)])


@pytest.mark.slow
def test_an_export_in_a_stock_trainer_reads_a_chat_s_final_eos(base, tmp_path):
    (
        tokenizer := transformers.AutoTokenizer.from_pretrained(base.name_or_path)
    ).chat_template = "{% for turn in messages %}{{ turn.content }}<eos>{% endfor %}"
    (model := judge(base)).export(tmp_path / "saved", tokenizer=tokenizer)
    trainer = scripted(tmp_path, [CHAT] * 2, lambda *_: str(tmp_path / "saved"))
    assert_rewards(trainer, model, [f"Q<eos>{response(rollout, 20)}" for rollout in range(2)])


@pytest.mark.slow
def test_an_adapter_whose_head_trl_would_draw_at_random_is_refused(base, tmp_path):
    peft.get_peft_model(judge(base), peft.LoraConfig()).save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="ModelReward"):
        fastpref.trl.patch(scripted(tmp_path, ["Q"] * 2, lambda *_: str(tmp_path / "saved")))
