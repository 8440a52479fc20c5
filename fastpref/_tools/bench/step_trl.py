"""A step of one of TRL's trainers, which is stock or patched as each contender takes its turn."""

import io
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import datasets
import torch
import trl
from torch import Tensor

from fastpref._tools.bench.step_work import GROUP, Example, Step, lora_config, model_for, padded, tokenizer_for
from fastpref.hf._adapter import ModelHandle
from fastpref.trl._patch import install
from fastpref.trl._settings import Settings

_PATCHES = {
    "fastpref head": Settings(),
    "fastpref unpadded": Settings(pack=True, share=False),
    "fastpref packed": Settings(pack=True),
}


class TrainerLoop:
    """TRL's defaults, gradient checkpointing among them. The learning rate is 0, so every turn is the same work."""

    def __init__(self, work: Step, device: torch.device) -> None:
        self._work, self._device = work, device
        with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            self._trainer = trainer = self._build(folder)
            trainer.train()  # wraps the model and builds the optimiser, as a real run does
        self.model, self.optimizer = trainer.model, trainer.optimizer
        self.reference = getattr(trainer, "ref_model", None)

        # What each patch changes is noted, as attributes of the trainer and of its models, and then undone.
        owners = [trainer, *(ModelHandle.of(each).core for each in (self.model, self.reference) if each is not None)]
        self._stock, self._changes = [(owner, dict(vars(owner))) for owner in owners], {"trl": list[Any]()}
        self._applied = "trl"
        for name, settings in _PATCHES.items():
            if settings.pack or work.trainer != "reward":  # a classifier has no head to fuse
                install(trainer, settings)
                self._applied, self._changes[name] = (
                    name,
                    [
                        (owner, before, key, value)
                        for owner, before in self._stock
                        for key, value in vars(owner).items()
                        if key not in before or before[key] is not value
                    ],
                )
                self.use("trl")
        self.contenders = tuple(self._changes)

    def use(self, contender: str) -> None:
        for owner, before, key, _ in self._changes[self._applied]:
            del vars(owner)[key]
            if key in before:
                vars(owner)[key] = before[key]
        for owner, _, key, value in self._changes[contender]:
            vars(owner)[key] = value
        self._applied = contender

    def collate(self, examples: list[Example]) -> list[dict[str, Any]]:
        """The micro-batches of a step. GRPO is given all its rollouts each time, and splits them itself."""
        firsts = range(0, len(examples), self._work.rows)
        if self._work.trainer == "grpo":
            return [self._rollouts(examples)] * len(firsts)
        if self._work.trainer == "reward":
            examples = [{side: x["prompt_ids"] + x[side] for side in ("chosen_ids", "rejected_ids")} for x in examples]
        return [dict(self._trainer.data_collator(examples[first : first + self._work.rows])) for first in firsts]

    def backward(self, batches: list[dict[str, Any]]) -> Tensor:
        """The calls that `train` makes for one optimiser step."""
        trainer, self._generated, losses = self._trainer, batches[0], []
        batches, items = trainer.get_batch_samples(map(dict, batches), len(batches), self._device)
        for batch in batches:
            trainer.accelerator.gradient_state._set_sync_gradients(batch is batches[-1])
            losses.append(trainer.training_step(trainer.model_wrapped, batch, items))
        trainer.state.global_step += 1
        return torch.stack(losses).sum()

    def _rollouts(self, examples: list[Example]) -> dict[str, Any]:
        """What generation and the reward functions would have given."""
        batch = {"advantages": torch.linspace(-1, 1, GROUP).repeat(len(examples) // GROUP)}
        for part, side in (("prompt", "left"), ("completion", "right")):
            batch[f"{part}_ids"], batch[f"{part}_mask"] = padded([x[f"{part}_ids"] for x in examples], side)
        batch["num_items_in_batch"] = batch["completion_mask"].sum()
        return {name: value.to(self._device) for name, value in batch.items()}

    def _build(self, folder: str) -> Any:
        work = self._work
        settings: dict[str, Any] = {"bf16": work.dtype == "bfloat16", "use_cpu": self._device.type == "cpu"}
        settings |= {"learning_rate": 0.0, "max_steps": 1, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        settings |= {"per_device_train_batch_size": work.rows, "gradient_accumulation_steps": work.pairs // work.rows}
        rows = datasets.Dataset.from_list([{"prompt": "a", "chosen": "b", "rejected": "c"}] * work.pairs)
        common = {
            "model": model_for(work, self._device),
            "train_dataset": rows,
            "processing_class": tokenizer_for(work),
        }
        if work.training == "lora":
            common["peft_config"] = lora_config(work)
        if work.trainer == "reward":
            return trl.RewardTrainer(args=trl.RewardConfig(folder, **settings), **common)
        if work.trainer == "dpo":
            reference = model_for(work, self._device) if work.training == "full" else None
            return trl.DPOTrainer(ref_model=reference, args=trl.DPOConfig(folder, **settings), **common)
        config = trl.GRPOConfig(folder, num_generations=GROUP, entropy_coef=work.entropy_coef, **settings)
        trainer = trl.GRPOTrainer(reward_funcs=lambda **unused: None, args=config, **common)
        self._generated = self._rollouts([{"prompt_ids": [2], "completion_ids": [3]}] * work.pairs)
        trainer._generate_and_score_completions = lambda prompts: dict(self._generated)
        return trainer
