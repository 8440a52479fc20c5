"""A DPO step in plain PyTorch and Transformers, for a machine without TRL."""

from typing import Any

import torch
from torch import Tensor

import fastpref
from fastpref._tools.bench.step_work import Example, Step, lora_config, model_for, padded
from fastpref.hf._adapter import ModelHandle, score_padded


class PlainLoop:
    """With TRL's defaults: gradient checkpointing and AdamW. The baseline takes the log-softmax of full logits."""

    contenders = ("transformers", "fastpref head", "fastpref unpadded", "fastpref packed")

    def __init__(self, work: Step, device: torch.device) -> None:
        self._work, self._device, self._contender = work, device, self.contenders[0]
        self.model = model_for(work, device).train()
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.reference = None if work.training == "lora" else model_for(work, device).eval()
        if work.training == "lora":
            import peft

            self.model = peft.get_peft_model(self.model, lora_config(work))
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], 0.0, fused=True)

    def use(self, contender: str) -> None:
        self._contender = contender

    def collate(self, examples: list[Example]) -> list[dict[str, Tensor]]:
        batches = []
        for first in range(0, len(examples), self._work.rows):
            pairs = examples[first : first + self._work.rows]
            rows = [(pair["prompt_ids"], pair[side]) for side in ("chosen_ids", "rejected_ids") for pair in pairs]
            ids, mask = padded([prompt + own for prompt, own in rows])
            labels, _ = padded([[-100] * len(prompt) + own for prompt, own in rows], value=-100)
            batches.append({"input_ids": ids, "attention_mask": mask, "labels": labels})
        return batches

    def backward(self, batches: list[dict[str, Tensor]]) -> Tensor:
        return torch.stack([self._backward(batch, 1 / len(batches)) for batch in batches]).sum()

    def _backward(self, batch: dict[str, Tensor], share: float) -> Tensor:
        batch = {name: value.to(self._device) for name, value in batch.items()}
        with torch.no_grad():
            if self.reference is None:
                with self.model.disable_adapter():
                    reference = self._sums(self.model, **batch)
            else:
                reference = self._sums(self.reference, **batch)
        loss: Tensor = share * fastpref.dpo_loss(*self._sums(self.model, **batch), *reference).loss
        loss.backward()
        return loss.detach()

    def _sums(self, model: Any, labels: Tensor, **inputs: Any) -> tuple[Tensor, ...]:
        if self._contender == "transformers":
            logits = model(**inputs, use_cache=False).logits[:, :-1]
            targets = labels[:, 1:]
            rows = [
                -torch.nn.functional.cross_entropy(x.float(), y, reduction="sum")
                for x, y in zip(logits, targets, strict=True)
            ]
            return torch.stack(rows).chunk(2)
        pack, share = self._contender != "fastpref head", self._contender == "fastpref packed"
        scored = score_padded(ModelHandle.of(model), inputs, labels, stats=False, pack=pack, share=share)
        return scored.values[0].sum(1).chunk(2)
