"""Small TRL trainers, built the same way each time."""

import os

import datasets
import peft
import pytest
import torch
import transformers
import trl
import trl.trainer.utils

from fastpref._tools.tiny import byte_tokenizer
from tests.support.models import tiny

WORDS = ["red", "a green leaf", "sky", "the deep blue sea", "no", "yes, it is", "x", "seven or eight"]
ROWS = [
    {"prompt": f"{'Q' * i}Say {word}:", "chosen": f" {word}", "rejected": f" {WORDS[i - 3]}?"}
    for i, word in enumerate(WORDS)
]
DATA = {
    "DPO": ROWS,
    "KTO": [{"prompt": row["prompt"], "completion": row["chosen"], "label": i % 3 > 0} for i, row in enumerate(ROWS)],
    "GRPO": [{"prompt": row["prompt"], "reference": word} for row, word in zip(ROWS, WORDS, strict=True)],
}
DATA["RLOO"] = DATA["GRPO"]
DATA["Reward"] = [row | {"margin": i / 10} for i, row in enumerate(ROWS)]
DATA["SFT"] = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in ROWS]
LONG = {"max_position_embeddings": 256}
FUSED_HEAD = hasattr(trl.trainer.utils, "add_fused_lm_head")  # since TRL 1.15


def with_system_prompt(kind):
    """The rows after a long common beginning. A model needs `LONG` for them."""
    system = "Answer in as few words as you can, and then stop. "
    return datasets.Dataset.from_list([row | {"prompt": system + row["prompt"]} for row in DATA[kind]])


def varied_reward(completion_ids, **others):
    return [sum(ids) % 97 / 97 for ids in completion_ids]


def build(
    kind,
    folder,
    family="llama",
    lora=None,
    reward=lambda model: varied_reward,
    model_changes=(),
    dtype=torch.float32,
    rows=None,
    models=None,
    **settings,
):
    """`models` are a policy and a reference, in place of new ones of `family`."""
    torch.manual_seed(0)
    tiny(family, **{"vocab_size": 258} | dict(model_changes)).save_pretrained(saved := folder / "model")
    if torch.distributed.is_initialized():  # only rank 0 writes
        torch.distributed.barrier()
    defaults = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "optim": "sgd",  # Adam would turn rounding in a gradient near 0 into a whole step
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
        "report_to": [],
    }
    data, own = datasets.Dataset.from_list(DATA[kind]) if rows is None else rows, {}
    loading = {"attn_implementation": "eager" if family == "gemma2" else None, "dtype": dtype}
    if kind == "Reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(saved, num_labels=1, **loading)
    elif models is None:
        model = transformers.AutoModelForCausalLM.from_pretrained(saved, **loading)
    else:
        model, reference = models
        own |= {} if reference is None else {"ref_model": reference}
    if kind in ("GRPO", "RLOO"):
        defaults |= {"num_generations": 2, "max_completion_length": 6, "temperature": 0.7, "beta": 0.1}
        own["reward_funcs"] = reward(model)
    if lora is not None:
        task = "SEQ_CLS" if kind == "Reward" else "CAUSAL_LM"
        own["peft_config"] = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type=task, **lora)
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # where Transformers 4 leaves the last trainer's bf16=True
    args = getattr(trl, f"{kind}Config")(folder / "run", **defaults | settings)
    data = {"train_dataset": data, "eval_dataset": data.take(4)}
    return getattr(trl, f"{kind}Trainer")(model, args=args, processing_class=byte_tokenizer(), **data, **own)


def logs_of(trainer, resume=None):
    transformers.set_seed(0)
    trainer.train(resume)
    trainer.evaluate()
    timed = ("runtime", "per_second", "time", "tokens_fed", "tokens_padded")  # and the counts, which are ours
    return [{k: v for k, v in entry.items() if not k.endswith(timed)} for entry in trainer.state.log_history]


def assert_same_logs(patched, stock, tolerance=2e-4, steps=3):
    assert len(stock) == steps + 2
    assert all(entry["grad_norm"] > 0 for entry in stock[:steps])
    # In the first step the policy still equals the reference, so its accuracy counts signs of rounding errors.
    for entry in (patched[0], stock[0]):
        entry.pop("rewards/accuracies", None)
    for ours, theirs in zip(patched, stock, strict=True):
        assert ours == pytest.approx(theirs, rel=tolerance, abs=tolerance / 10, nan_ok=True)
