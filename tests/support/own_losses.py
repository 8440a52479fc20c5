"""Small trainers of the kinds whose loss fastpref replaces."""

import importlib
import math
import os

import datasets
import peft
import pytest
import torch
import transformers
import trl

from fastpref._tools.tiny import byte_tokenizer
from tests.support.models import tiny
from tests.support.trainers import ROWS, varied_reward

MODULES = {"GKD": "gkd", "ORPO": "orpo", "CPO": "cpo", "OnlineDPO": "online_dpo"}
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)
PROMPTS = [{"prompt": row["prompt"]} for row in ROWS]
CHATS = [
    {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["chosen"]}]}
    for row in ROWS
]
WITH_PADDING = ("logits/", "objective/kl", "objective/entropy", "objective/non_score_reward", "objective/rlhf_reward")
OWN = {
    "Distillation": (PROMPTS, {"max_completion_length": 6, "temperature": 0.7}),
    "GKD": (CHATS, {"max_new_tokens": 6, "lmbda": 0.5}),
    "ORPO": (ROWS, {"max_length": 64, "remove_unused_columns": False}),
    "CPO": (ROWS, {"max_length": 64, "remove_unused_columns": False}),
    "OnlineDPO": (PROMPTS, {"max_new_tokens": 6, "max_length": 24}),
}


def build(kind, folder, family="llama", *, lora=False, teachers=1, base=None, **settings):
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # where Transformers 4 leaves the last trainer's bf16=True
    module = importlib.import_module(f"trl.experimental.{MODULES[kind]}") if kind in MODULES else trl
    torch.manual_seed(0)
    tokenizer, (rows, own_settings), own = byte_tokenizer(), OWN[kind], {}
    tokenizer.chat_template = TEMPLATE

    def model(family, **changes):
        tokens = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        return tiny(family, vocab_size=258, max_position_embeddings=128, **tokens, **changes)

    policy = model(family)
    likely_end = torch.zeros(258).index_fill(0, torch.tensor(tokenizer.eos_token_id), 4.0)  # so that lengths differ
    policy.get_output_embeddings().bias = torch.nn.Parameter(likely_end)
    if kind in ("Distillation", "GKD"):
        each = {f"t{i}": model("llama", hidden_size=48) for i in range(teachers)}
        own["teacher_model"] = each["t0"] if teachers == 1 else each
        rows = rows if teachers == 1 else [row | {"teacher_id": f"t{i % teachers}"} for i, row in enumerate(rows)]
    if kind == "OnlineDPO":
        own |= {"reward_funcs": varied_reward} | ({} if lora else {"ref_model": model(family)})
    if lora:
        own["peft_config"] = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    defaults = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "optim": "sgd",
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": not torch.cuda.is_available(),
        "disable_tqdm": True,
        "report_to": [],
    }
    args, data = (
        getattr(module, f"{kind}Config")(folder, **defaults | own_settings | settings),
        datasets.Dataset.from_list(rows),
    )
    trainer = getattr(module, f"{kind}Trainer")
    trainer = trainer if base is None else type("Subclass", (base, trainer), {})
    return trainer(
        model=policy, args=args, processing_class=tokenizer, train_dataset=data, eval_dataset=data.take(4), **own
    )


def logs_of(trainer):
    transformers.set_seed(0)
    trainer.train()
    if "Online" not in type(trainer).__name__:  # which has no evaluation
        trainer.evaluate()
    timed = ("runtime", "per_second", "time", "tokens_fed", "tokens_padded")  # and the counts, which are ours
    return [
        {k: math.nan if v is None else v for k, v in entry.items() if not k.endswith(timed)}
        for entry in trainer.state.log_history
    ]


def assert_same_logs(patched, stock, *, packed):
    """The stock trainers count padding in a few of their metrics."""
    assert all(entry["grad_norm"] > 0 for entry in stock[:2])
    for ours, theirs in zip(patched, stock, strict=True):
        assert ours.keys() == theirs.keys()
        names = [name for name in theirs if not (packed and name.removeprefix("eval_").startswith(WITH_PADDING))]
        ours, theirs = ({name: each[name] for name in names} for each in (ours, theirs))
        assert ours == pytest.approx(theirs, rel=2e-4, abs=2e-5, nan_ok=True), (ours, theirs)
