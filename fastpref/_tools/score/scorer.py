"""A language model or a reward model, as a function from pairs to two numbers each."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from fastpref.hf._data.pairs import tokenize_pair
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._packing.batch import pack_groups
from fastpref.hf._packing.logprobs import group_logprobs
from fastpref.hf._reward.files import ADAPTER_CONFIG, find
from fastpref.hf._reward.loading import holds_reward_model
from fastpref.hf._reward.model import RewardModel

Pair = tuple[np.ndarray, np.ndarray, np.ndarray]  # the ids of the prompt, the chosen and the rejected completion


class Scorer:
    def __init__(self, name: str, tokenizer: str | None, config: str | None, dtype: torch.dtype | None) -> None:
        self.gives_rewards = holds_reward_model(name)
        self.tokenizer = _tokenizer(tokenizer or name)
        self.model: Any = (
            RewardModel.from_pretrained(name, config=config, dtype=dtype)
            if self.gives_rewards
            else _language_model(name, dtype)
        )
        handle = ModelHandle.of(self.model)
        self.context, self.vocab_size, self.dtype = handle.context, handle.embeddings.num_embeddings, handle.core.dtype

    def weights_digest(self) -> str:
        """A name does not identify a model: a folder can be trained on, and a repository updated."""
        digest = hashlib.sha256()
        for parameter in self.model.parameters():
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()[:16]

    def tokenize(self, row: Mapping[str, Any]) -> Pair:
        """As `DPOTrainer` does, or for rewards as `RewardTrainer`, which looks for no prompt in text."""
        ids = tokenize_pair(self.tokenizer, row)
        if self.gives_rewards and "prompt" not in row and isinstance(row.get("chosen"), str):
            ids = tokenize_pair(self.tokenizer, {**row, "prompt": ""})
        if row.get("prompt", "") == row.get("chosen") == row.get("rejected") == "":
            raise ValueError("has no text in prompt, chosen or rejected.")
        if outside := [token for part in ids.values() for token in part if not 0 <= token < self.vocab_size]:
            raise ValueError(f"has the token {outside[0]}, outside the model's {self.vocab_size}. Check the tokenizer.")
        if not ids["prompt_ids"] and not (ids["chosen_ids"] and ids["rejected_ids"]):
            raise ValueError("has a sequence with no tokens.")
        prompt, chosen, rejected = (np.array(part, np.int32) for part in ids.values())
        return prompt, chosen, rejected

    @torch.no_grad()
    def __call__(self, pairs: list[Pair]) -> Tensor:
        """`[pairs, 2]`, on the host."""
        prompts, completions = [], list[list[np.ndarray]]()
        for prompt, *sides in pairs:
            # Nothing predicts a sequence's first token. Without a prompt it counts as given, as it does in TRL.
            prompts += [prompt] if len(prompt) else [side[:1] for side in sides]
            completions += [sides] if len(prompt) else [[side[1:]] for side in sides]
        batch = pack_groups(prompts, completions)
        values: Tensor = self.model(batch) if self.gives_rewards else group_logprobs(self.model, batch).sum(1)
        return values.view(-1, 2).cpu()


def _language_model(name: str, dtype: torch.dtype | None) -> Any:
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, report = load(name, dtype=dtype or "auto", output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        kind = "adapter" if find(name, ADAPTER_CONFIG) else "language model"
        raise ValueError(f"{name} is not a whole {kind}: {', '.join(missing[:5])} would be random.")
    return model.eval()


def _tokenizer(name: str) -> Any:
    """Given only a model's configuration, Transformers may make up a tokenizer with no vocabulary."""
    if not any(find(name, file) for file in ("tokenizer_config.json", "tokenizer.json", "vocab.json")):
        raise ValueError(f"{name} holds no tokenizer. Name one with --tokenizer.")
    return transformers.AutoTokenizer.from_pretrained(name)
