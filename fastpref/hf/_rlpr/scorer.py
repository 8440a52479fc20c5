"""RLPR's rewards, from text (Yu et al., 2025, arXiv:2506.18254)."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._losses import rlpr_rewards as rewards
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._rlpr import tags as text
from fastpref.hf._rlpr.spans import SpanScorer

Prompt = str | Sequence[Mapping[str, Any]]
_FORMAT_VERSION = 1


class RLPRScores(NamedTuple):
    """Each is `[prompts, rollouts]` on the host, except `baseline`, which is `[prompts]`."""

    rewards: Tensor
    """Debiased and clipped, with the format score and the repetition penalty."""
    probability: Tensor
    """Of the reference answer after the response's reasoning. 0 if that was not scorable or too long."""
    baseline: Tensor
    format_ok: Tensor
    scorable: Tensor
    too_long: Tensor
    repetitive: Tensor


class RLPRScorer:
    """Rewards a response by the probability that the model gives the reference answer after its reasoning.

    Args:
        tokenizer: a fast one, since the reference is found by character offsets.
        mode: `"R1"` for `<think>…</think><answer>…</answer>`, or `"R1_nothink"` for the answer tags alone.
        temperature: the one that the responses were sampled at.
        max_length: a longer sequence gets probability 0, and is reported. By default, the model's context.
        batch_tokens: the most tokens in one forward pass, unless a single sequence has more.
        synchronize: for a model that is sharded (FSDP2, ZeRO-3). Every rank must then call the scorer together, and
            each makes the same number of forward passes.
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        mode: str = "R1",
        temperature: float = 1.0,
        aggregation: str = "mean_prob",
        format_weight: float = 0.1,
        max_length: int | None = None,
        batch_tokens: int = 8192,
        synchronize: bool = False,
    ) -> None:
        check_choice("mode", mode, text.MODES)
        check_choice("aggregation", aggregation, rewards.PROBABILITY_AGGREGATIONS)
        check_number("temperature", temperature, above=0)
        check_integer("batch_tokens", batch_tokens, least=1)
        rewards.check_format_weight(format_weight)
        handle = ModelHandle.of(model)
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
            check_number(
                "max_length", max_length, most=handle.context or torch.inf, mend="That is the model's context."
            )
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("RLPRScorer needs a fast tokenizer, which gives each token's character offsets.")
        handle = handle._replace(forward=handle.probe)  # a call through DDP would wait for the other ranks
        limits = max_length or handle.context, batch_tokens
        self._passages = SpanScorer(handle, tokenizer, temperature, aggregation, *limits, synchronize)
        self._mode, self._format_weight = mode, format_weight
        self._baselines: dict[str, float] = {}

    def score(
        self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]], references: Sequence[str]
    ) -> RLPRScores:
        """Score the same number of responses to each prompt. They share its tokens in the forward pass.

        A prompt is a list of chat messages, or text that already ends with the assistant's header.
        """
        rendered = self._render(prompts, references)
        if len(responses) != len(prompts):
            raise ValueError(f"Got {len(prompts)} prompts and {len(responses)} lists of responses. Give one for each.")
        for index, group in enumerate(responses):
            if isinstance(group, str) or not all(isinstance(response, str) for response in group):
                raise TypeError(f"responses[{index}] must be a list of strings: the rollouts of prompt {index}.")
            if len(group) != len(responses[0]) or not group:
                raise ValueError(
                    f"Every prompt needs as many responses, at least one, and prompt {index} has {len(group)}."
                )
        passages = [
            [text.with_reference(prompt, response, reference, self._mode, self._eos) for response in group]
            for prompt, group, reference in zip(rendered, responses, references, strict=True)
        ]
        baseline = self.baselines(rendered, references)
        probability, too_long = self._passages.probabilities(passages)
        format_ok = torch.tensor([[text.has_format(response, self._mode) for response in group] for group in responses])
        repetitive = torch.tensor([[rewards.is_repetitive(response) for response in group] for group in responses])
        scorable = torch.tensor([[passage is not None for passage in group] for group in passages])
        total = rewards.rlpr_reward(
            probability, baseline[:, None], format_ok=format_ok, format_weight=self._format_weight
        )
        total = rewards.repetition_penalty(total, repetitive)
        return RLPRScores(total, probability, baseline, format_ok, scorable, too_long, repetitive)

    __call__ = score

    def baselines(self, prompts: Sequence[Prompt], references: Sequence[str]) -> Tensor:
        """`[prompts]`: the reference's probability with no reasoning. Each is computed once, on first sight.

        The paper's come from the initial weights, so call this on the whole data set before training.
        """
        pairs = list(zip(self._render(prompts, references), references, strict=True))
        keys = [hashlib.sha256(json.dumps(pair).encode()).hexdigest() for pair in pairs]
        new = {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in self._baselines}
        found, _ = self._passages.probabilities([[text.without_reasoning(*pair, self._eos)] for pair in new.values()])
        self._baselines.update(zip(new, found.flatten().tolist(), strict=True))
        return torch.tensor([self._baselines[key] for key in keys])

    def state_dict(self) -> dict[str, Any]:
        """The cached baselines, fit for JSON. A resumed run needs them, as it no longer has the initial weights."""
        settings = {"temperature": self._passages.temperature, "aggregation": self._passages.aggregation}
        return {"format_version": _FORMAT_VERSION, **settings, "baselines": dict(self._baselines)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, own in self.state_dict().items():
            if name not in state or (name != "baselines" and state[name] != own):
                raise ValueError(f"This scorer has {name}={own!r:.40}, and the saved state has {state.get(name)!r}.")
        for value in state["baselines"].values():
            check_number("Each saved baseline", value, least=0, most=1)
        self._baselines = dict(state["baselines"])

    @property
    def tokenizer(self) -> Any:
        return self._passages.tokenizer

    @property
    def _eos(self) -> str:
        return self.tokenizer.eos_token or ""

    def _render(self, prompts: Sequence[Prompt], references: Sequence[str]) -> list[str]:
        if (
            isinstance(prompts, str)
            or isinstance(references, str)
            or len(prompts) != len(references)
            or not len(prompts)
        ):
            raise ValueError("prompts and references must be lists of one length, with at least one of each.")
        for index, (prompt, reference) in enumerate(zip(prompts, references, strict=True)):
            if not isinstance(reference, str):
                raise TypeError(f"Reference {index} must be a string, got {reference!r}. Convert it with str().")
            if not prompt:
                raise ValueError(f"Prompt {index} is empty.")
        template = self.tokenizer.apply_chat_template
        return [p if isinstance(p, str) else template(p, add_generation_prompt=True, tokenize=False) for p in prompts]
