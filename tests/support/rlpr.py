"""What the RLPR tests share."""

import json

import pytest
import tokenizers
import torch
import transformers
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import fastpref
from fastpref._tools.tiny import byte_tokenizer
from tests.support.models import tiny


def with_bos():
    """Adds BOS to text. Its chat template writes BOS itself, and ends with the option `hint`."""
    tokenizer = byte_tokenizer()
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template + "{{ hint }}"
    return tokenizer


def scripted(folder, prompts, reward, *, kind="GRPO", family="llama", stream=False, lora=False, **settings):
    """A trainer on `prompts` in order, whose two rollouts of a prompt depend on that prompt alone."""
    import datasets
    import peft
    import trl

    unset_hf_deepspeed_config()  # or the last trainer's would shard the model that is about to be saved
    torch.manual_seed(0)
    tiny(family, vocab_size=260).save_pretrained(saved := folder / "model")
    if torch.distributed.is_initialized():  # only rank 0 writes
        torch.distributed.barrier()
    model, tokenizer = transformers.AutoModelForCausalLM.from_pretrained(saved), with_bos()
    defaults = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 4, "shuffle_dataset": False}
    defaults |= {
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "optim": "sgd",
        "max_grad_norm": 1e9,
        "beta": 0.0,
    }
    defaults |= {"logging_steps": 1, "save_strategy": "no", "disable_tqdm": True, "report_to": []}
    defaults |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "max_completion_length": 1}
    config = getattr(trl, f"{kind}Config")(folder / "run", **defaults | settings)
    data = datasets.Dataset.from_list([{"prompt": prompt, "reference": "7"} for prompt in prompts])
    parts = {"train_dataset": data.to_iterable_dataset() if stream else data, "eval_dataset": data}
    parts["peft_config"] = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    trainer = getattr(trl, f"{kind}Trainer")(
        model, reward(model, tokenizer), config, processing_class=tokenizer, **parts
    )
    generate = trainer._generate_single_turn

    def answer(prompt_ids, *arguments):
        first = trainer.accelerator.process_index * len(prompt_ids)
        texts = [response(row % 2, len(ids)) for row, ids in enumerate(prompt_ids, first)]
        sampled, ids = generate(prompt_ids, *arguments), tokenizer(texts, add_special_tokens=False).input_ids
        return (ids, *sampled[1:]) if isinstance(sampled, tuple) else ids

    trainer._generate_single_turn = answer
    return trainer


def response(rollout, prompt_length):
    return f"{'ab'[rollout] * (1 + rollout + prompt_length % 5)}<answer>7</answer><eos>"


def rlpr_reward(model, tokenizer, **options):
    return fastpref.trl.RLPRReward(fastpref.hf.RLPRScorer(model, tokenizer, mode="R1_nothink", **options))


def by_prompt(model, tokenizer):
    """A prompt that says "flat" gets rewards 0.5 and 0.6, and any other gets 0 and 1."""

    def spread(prompts, completions, **others):
        seconds = [completion.startswith("b") for completion in completions]
        return [0.5 + 0.1 * b if "flat" in prompt else float(b) for prompt, b in zip(prompts, seconds, strict=True)]

    return spread


def strict_filter(threshold=0.3):
    """A filter that has started, and whose threshold stays where it is."""
    std_filter = fastpref.StdFilter(scale=1, decay=1)
    std_filter.load_state_dict(std_filter.state_dict() | {"step": 20, "average": threshold})
    return std_filter


def trained(trainer, **options):
    """The weights after training, in one vector."""
    trainer.train(**options)
    return torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()


def assert_same_update(trainer, other):
    start = torch.nn.utils.parameters_to_vector(trainer.model.parameters()).detach()
    found, expected = trained(trainer) - start, trained(other) - start
    assert expected.norm() > 1e-3
    assert (found - expected).norm() < 1e-4 * expected.norm()


def baselines_of(trainer):
    return trainer.state.stateful_callbacks["fastpref.RLPRReward.reference.0"]["baselines"]


def assert_baselines_resume(folder, **settings):
    """The second epoch's rewards need the first one's baselines, from before the weights moved."""

    def run(resume=None):
        steps = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2, "learning_rate": 1.0}
        trainer = scripted(folder, ["A", "Be", "Cee", "Deed"], rlpr_reward, **steps, **settings)
        trainer.train(resume)
        return trainer, baselines_of(trainer)

    whole, baselines = run()
    checkpoint = folder / "run" / "checkpoint-2"
    saved = json.loads((checkpoint / "trainer_state.json").read_text())["stateful_callbacks"]
    assert saved["fastpref.RLPRReward.reference.0"]["baselines"] == baselines
    assert len(baselines) == 4
    resumed, restored = run(str(checkpoint))
    assert restored == baselines
    rewards = [[entry["reward"] for entry in each.state.log_history[2:4]] for each in (resumed, whole)]
    assert rewards[0] == pytest.approx(rewards[1], abs=1e-6)
