"""Reward functions for TRL's trainers: a reward model's, and RLPR's."""

import math
from collections.abc import Callable, Mapping, Sequence, Sized
from itertools import groupby, islice
from typing import Any

from accelerate.utils import gather_object
from torch import nn
from transformers import Trainer

from fastpref._common.checks import check_integer
from fastpref.hf._adapter import (
    ModelHandle,
    RewardModel,
    RLPRScorer,
    as_reward_model,
    score_each,
    score_through,
    stored_tokenizer,
    tokenize_pairs,
)

Content = str | list[dict[str, Any]]
_LOGGED = ("probability", "scorable", "format_ok", "too_long")
_BASELINES_AT_ONCE = 1024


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
        if isinstance(prompts, str) or isinstance(completions, str) or len(prompts) != len(completions):
            raise ValueError("prompts and completions must be lists of one length. Repeat a prompt for each rollout.")
        names = [name for name in ("tools", "chat_template_kwargs") if name in columns]
        rows = [
            {"prompt": prompt, "chosen": text, "rejected": text} | {name: columns[name][index] for name in names}
            for index, (prompt, text) in enumerate(zip(prompts, completions, strict=True))
        ]
        ids = [(pair["prompt_ids"] + pair["chosen_ids"], list[int]()) for pair in tokenize_pairs(self._tokenizer, rows)]
        # A model that is loaded once ZeRO-3 is configured comes sharded, with nothing yet that would gather it.
        table, trainer = ModelHandle.of(self._model).embeddings, _trainer_of(columns.get("log_metric"))
        if trainer is not None and hasattr(table.weight, "ds_id") and not hasattr(table, "post_bwd_fn"):
            from trl.models.utils import prepare_deepspeed

            self._model = prepare_deepspeed(self._model, trainer.accelerator)
        return score_each(self._model, ids, lambda model, batch: model(batch), self._batch_tokens).tolist()


def adopt_reward_models(trainer: Any) -> None:
    """Put a `ModelReward` in place of each of our models among the reward functions. TRL would misread them."""
    functions = getattr(trainer, "reward_funcs", [])
    for index, function in enumerate(functions):
        if isinstance(function, nn.Module) and (model := as_reward_model(function)) is not None:
            given = trainer.reward_processing_classes[index]
            if (tokenizer := stored_tokenizer(model) if given is None else given) is None:
                raise ValueError("A reward model needs its tokenizer. Pass fastpref.trl.ModelReward(model, tokenizer).")
            functions[index] = ModelReward(model, tokenizer)


class RLPRReward:
    """A reward function for `GRPOTrainer` or `RLOOTrainer`.

    It scores after the very tokens that the trainer prompted the policy with, at the trainer's temperature. Before
    the first update it finds the baselines of the trainer's data sets. They are saved in the trainer's checkpoints,
    and a resumed run takes them from there.

    Args:
        scorer: for the model that is being trained.
        column: of the data set, with the reference answers.

    Example:
        >>> from fastpref._tools.tiny import byte_tokenizer, random_llama
        >>> from fastpref.hf import RLPRScorer
        >>> reward = RLPRReward(RLPRScorer(random_llama(), tokenizer := byte_tokenizer(), mode="R1_nothink"))
        >>> reward(["6 × 7 = "], [tokenizer.encode("<answer>42</answer>")], reference=["42"])[0] >= 0.1
        True
    """

    _saved: dict[str, Any] | None = None  # what this object last put into the trainer's state

    def __init__(self, scorer: RLPRScorer, column: str = "reference") -> None:
        self.__name__ = "rlpr"  # under which TRL logs it
        self._scorer, self._column = scorer, column

    def __call__(
        self,
        prompts: list[Any],
        completion_ids: list[list[int]],
        log_metric: Callable[[str, float], None] | None = None,
        **columns: Any,
    ) -> list[float]:
        references, trainer = self._references(columns), _trainer_of(log_metric)
        prompts = columns.get("prompt_token_ids", prompts)
        # A prompt's rollouts are adjacent, but a rank may hold only some of them.
        size = math.gcd(*(len(list(run)) for _, run in groupby(zip(prompts, references, strict=True))))
        if trainer is not None:
            has_own_prompts = getattr(trainer, "rollout_func", None) is not None
            if has_own_prompts and "prompt_token_ids" not in columns:
                raise ValueError(
                    "RLPRReward scores after the policy's own prompt tokens, and TRL does not pass on those of a "
                    "rollout_func. Have it return its prompt_ids a second time, as 'prompt_token_ids'."
                )
            self._restore(trainer)
            if self._saved is None and not has_own_prompts and not getattr(trainer, "environment_factories", None):
                self.precompute_baselines(trainer)
            prompts = prompts if "prompt_token_ids" in columns else self._as_prompted(trainer, prompts, size)
        # From the ids, because TRL may have parsed the tags out of the text.
        texts = self._scorer.tokenizer.batch_decode(completion_ids, clean_up_tokenization_spaces=False)
        groups = [texts[first : first + size] for first in range(0, len(texts), size)]
        scores = self._scorer.score(prompts[::size], groups, references[::size])
        if trainer is not None:
            self._save(trainer)
        if log_metric is not None:
            for name in _LOGGED:
                log_metric(f"rlpr/{name}", getattr(scores, name).float().mean().item())
        return scores.rewards.flatten().tolist()

    def precompute_baselines(self, trainer: Any) -> None:
        """Find the baselines of the trainer's data sets now. The first call of this function does so by itself.

        Call it before resuming a run whose checkpoint lacks some, as that of a stream does. Every process must.
        """
        self._restore(trainer)
        rank, ranks = trainer.accelerator.process_index, trainer.accelerator.num_processes
        held_out = trainer.eval_dataset
        for rows in (trainer.train_dataset, *(held_out.values() if isinstance(held_out, Mapping) else [held_out])):
            if not isinstance(rows, Sized):  # one row of a stream shows the scorer the initial weights
                rows = list(islice(rows or (), 0 if trainer.is_in_train else 1))
            # Each process takes as many rows, so that a sharded model's ranks call the scorer together.
            indices = [min(first + rank, len(rows) - 1) for first in range(0, len(rows), ranks)]
            for first in range(0, len(indices), _BASELINES_AT_ONCE):
                batch = [rows[index] for index in indices[first : first + _BASELINES_AT_ONCE]]
                prompts = self._as_prompted(trainer, [row["prompt"] for row in batch], 1)
                self._scorer.baselines(prompts, [self._references(row) for row in batch])
        self._save(trainer)

    def _references(self, columns: dict[str, Any]) -> Any:
        if self._column not in columns:
            raise ValueError(
                f"The data set has no column {self._column!r} of reference answers. Pass its name as column=."
            )
        return columns[self._column]

    def _as_prompted(self, trainer: Any, prompts: list[Any], size: int) -> list[Any]:
        """The trainer's tokens of each prompt, which comes `size` times in a row.

        Where the scorer would find the same tokens the prompt is left as it is, and so finds a baseline cached for it.
        """
        tokens, images, _ = trainer._tokenize_prompts(prompts)
        if images is not None:
            raise ValueError("RLPRReward scores text alone, and these prompts have images.")
        found = []
        for prompt, ids in zip(prompts[::size], tokens[::size], strict=True):
            found += [prompt if self._scorer.tokenize(prompt) == ids else ids] * size
        return found

    def _restore(self, trainer: Any) -> None:
        """Take the trainer's model and temperature, and the baselines of a checkpoint that it has resumed from."""
        score_through(self._scorer, trainer.model_wrapped)
        self._scorer.match_temperature((trainer.args.generation_kwargs or {}).get("temperature", trainer.temperature))
        saved = trainer.state.stateful_callbacks.get(self._key(trainer))
        if saved is not None and saved is not self._saved:
            self._add_baselines({"checksum": "of weights that are gone"} | saved)  # the last release stored none
            self._saved = saved

    def _save(self, trainer: Any) -> None:
        """Into the trainer's state. Only the first process writes that, so the others' new baselines are gathered."""
        state = self._scorer.state_dict()
        if trainer.accelerator.num_processes > 1:
            shared = self._saved["baselines"] if self._saved else {}
            new = gather_object([item for item in state["baselines"].items() if item[0] not in shared])
            if new:
                self._add_baselines(state | {"baselines": dict(new)})
                state = self._scorer.state_dict()
        self._saved = trainer.state.stateful_callbacks[self._key(trainer)] = state

    def _add_baselines(self, state: dict[str, Any]) -> None:
        own = self._scorer.state_dict()["baselines"]
        self._scorer.load_state_dict(state | {"baselines": own | state["baselines"]})

    def _key(self, trainer: Any) -> str:
        peers = [function for function in trainer.reward_funcs if isinstance(function, RLPRReward)]
        return f"fastpref.RLPRReward.{self._column}.{peers.index(self) if self in peers else 0}"


def _trainer_of(log_metric: object) -> Any:
    """TRL does not pass itself to a reward function, but `log_metric` is one of its methods."""
    owner = getattr(log_metric, "__self__", None)
    return owner if isinstance(owner, Trainer) else None
