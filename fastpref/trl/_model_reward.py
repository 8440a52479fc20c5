"""A reward model, as a reward function of TRL's trainers."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from fastpref._common.checks import check_integer
from fastpref.hf._adapter import (
    ModelHandle,
    PackedBatch,
    RewardModel,
    as_reward_model,
    in_batches,
    stored_tokenizer,
    tokenize_pairs,
)

Content = str | list[dict[str, Any]]


class ModelReward:
    """A reward function for `GRPOTrainer` or `RLOOTrainer`, which scores on the prefix tree: a prompt is fed once.

    A prompt and its completion get the tokens that a `RewardModel` is trained on, those of `hf.tokenize_pairs`: for
    text, the two joined and one final EOS; for chats, the template, with a row's `tools` and `chat_template_kwargs`.

    Args:
        reward_model: an `hf.RewardModel`, with or without wrappers. It stays on its device, and runs as in evaluation
            mode. If it is sharded, every rank must call this function together, as the trainers do.
        tokenizer: the reward model's, which need not be the policy's.
        batch_tokens: the most positions in one forward pass, unless a single sequence has more.
        name: under which TRL logs the rewards.

    Example:
        >>> from fastpref._tools.tiny import byte_tokenizer, random_llama
        >>> from fastpref.hf import RewardModel
        >>> reward = ModelReward(RewardModel(random_llama()), byte_tokenizer())
        >>> len(reward(["Ice is"] * 2, [" cold.", " warm."]))
        2
    """

    def __init__(
        self, reward_model: nn.Module, tokenizer: Any, *, batch_tokens: int = 8192, name: str = "reward_model"
    ) -> None:
        parts = reward_model.modules() if isinstance(reward_model, nn.Module) else ()
        if not any(isinstance(part, RewardModel) for part in parts):
            raise TypeError(
                f"reward_model must be an hf.RewardModel, got {type(reward_model).__name__}. Open a folder with "
                "hf.RewardModel.from_pretrained, or wrap a classifier in hf.RewardModel."
            )
        if not hasattr(tokenizer, "apply_chat_template"):
            raise TypeError(f"tokenizer must be a Transformers tokenizer, got {type(tokenizer).__name__}.")
        check_integer("batch_tokens", batch_tokens, least=1)
        self._model, self._tokenizer, self._batch_tokens, self.__name__ = reward_model, tokenizer, batch_tokens, name

    def __call__(self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any) -> list[float]:
        """The reward of each completion after its prompt. A sequence beyond the model's context is an error."""
        sequences, handle = self._tokenize(prompts, completions, columns), self._handle(columns.get("log_metric"))
        rewards = torch.zeros(len(sequences), dtype=torch.float64)

        def score(batch: list[int]) -> None:
            rows = [sequences[index] for index in batch] or [[0]]
            found = handle.evaluate(partial(handle.probe, PackedBatch(rows, [[[]]] * len(rows), "rollout")))
            rewards[batch] = found[: len(batch)].cpu().double()

        in_batches(handle, sequences, self._batch_tokens, score)
        return rewards.tolist()

    def _tokenize(
        self, prompts: Sequence[Content], completions: Sequence[Content], columns: Mapping[str, Any]
    ) -> list[list[int]]:
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise ValueError("prompts and completions must be lists of one length. Repeat a prompt for each rollout.")
        names = [name for name in ("tools", "chat_template_kwargs") if name in columns]
        rows = [
            {"prompt": prompt, "chosen": text, "rejected": text} | {name: columns[name][index] for name in names}
            for index, (prompt, text) in enumerate(zip(prompts, completions, strict=True))
        ]
        return [pair["prompt_ids"] + pair["chosen_ids"] for pair in tokenize_pairs(self._tokenizer, rows)]

    def _handle(self, log_metric: Any) -> ModelHandle:
        """A model that is loaded once ZeRO-3 is configured comes sharded, with nothing yet that would gather it."""
        handle, trainer = ModelHandle.of(self._model), getattr(log_metric, "__self__", None)
        is_bare = hasattr(handle.embeddings.weight, "ds_id") and not hasattr(handle.embeddings, "post_bwd_fn")
        if is_bare and trainer is not None:
            from trl.models.utils import prepare_deepspeed

            self._model = prepare_deepspeed(self._model, trainer.accelerator)
        return ModelHandle.of(self._model)


def adopt_reward_models(trainer: Any) -> None:
    """Put a `ModelReward` in place of each of our models among the reward functions. TRL would misread them."""
    functions = getattr(trainer, "reward_funcs", [])
    for index, function in enumerate(functions):
        if isinstance(function, nn.Module) and (model := as_reward_model(function)) is not None:
            given = trainer.reward_processing_classes[index]
            if (tokenizer := stored_tokenizer(model) if given is None else given) is None:
                raise ValueError("A reward model needs its tokenizer. Pass fastpref.trl.ModelReward(model, tokenizer).")
            functions[index] = ModelReward(model, tokenizer)
