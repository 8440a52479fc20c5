"""RLPR's rewards, from text (Yu et al., 2025, arXiv:2506.18254)."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._losses import rlpr_rewards as rewards
from fastpref._losses.options import ProbabilityAggregation
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._rlpr.prompts import Prompt, TokenizedPrompt
from fastpref.hf._rlpr.spans import SpanScorer
from fastpref.hf._rlpr.tags import MODES, Mode, Turn, without_reasoning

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
        model: the policy, a causal language model with or without wrappers.
        tokenizer: a fast one, since the reference is found by character offsets.
        mode: `"R1"` for `<think>…</think><answer>…</answer>`, or `"R1_nothink"` for the answer tags alone. Tags that
            the prompt ends with count as the response's.
        temperature: the one that the responses were sampled at. By default it is the trainer's or a loaded state's,
            and otherwise 1.
        aggregation: over the reference's tokens, as in `probability_reward`.
        format_weight: as in `rlpr_reward`.
        max_length: a longer sequence gets probability 0, and is reported. By default, the model's context.
        batch_tokens: the most positions in one forward pass, padding included, unless a single sequence has more.
        synchronize: for a model that is sharded (FSDP2, ZeRO-3). Every rank must then call the scorer together, and
            each makes the same number of forward passes.
        chat_template_kwargs: for rendering chats, such as `{"enable_thinking": False}`.

    Example:
        >>> from fastpref._tools.tiny import byte_tokenizer, random_llama
        >>> scorer = RLPRScorer(random_llama(), byte_tokenizer(), mode="R1_nothink")
        >>> scorer.score(["6 × 7 = "], [["<answer>42</answer>", "42"]], ["42"]).scorable
        tensor([[ True, False]])
    """

    def __init__(
        self,
        model: nn.Module,
        tokenizer: Any,
        *,
        mode: Mode = "R1",
        temperature: float | None = None,
        aggregation: ProbabilityAggregation = "mean_prob",
        format_weight: float = 0.1,
        max_length: int | None = None,
        batch_tokens: int = 8192,
        synchronize: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("mode", mode, MODES)
        check_choice("aggregation", aggregation, rewards.PROBABILITY_AGGREGATIONS)
        check_integer("batch_tokens", batch_tokens, least=1)
        rewards.check_format_weight(format_weight)
        handle = ModelHandle.of(model)
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
            check_number("max_length", max_length, most=handle.context or math.inf, mend="That is the model's context.")
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("RLPRScorer needs a fast tokenizer, which gives each token's character offsets.")
        handle = handle._replace(forward=handle.probe)  # a call through DDP would wait for the other ranks
        limits = max_length or handle.context, batch_tokens
        self._spans = SpanScorer(handle, tokenizer, 1.0, aggregation, *limits, synchronize)
        self._mode, self._format_weight, self._template_kwargs = mode, format_weight, dict(chat_template_kwargs or {})
        self._baselines: dict[str, float] = {}
        self._temperature_is_set = False
        if temperature is not None:
            self.match_temperature(temperature)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_passages" in state:  # pickled by release 0.1.0
            state |= {"_spans": state.pop("_passages"), "_template_kwargs": {}, "_temperature_is_set": True}
        vars(self).update(state)

    def score(
        self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]], references: Sequence[str]
    ) -> RLPRScores:
        """Score each prompt's responses. Tokens that sequences begin with in common are fed to the model once.

        Args:
            prompts: each as `tokenize` takes it.
            responses: the same number of texts for each prompt. Decode them with their special tokens.
            references: the right answer to each prompt.
        """
        tokenized = self._tokenize(prompts, references)
        _check_responses(responses, len(prompts))
        spans, formats, shape = [], [], (len(prompts), len(responses[0]))
        for prompt, group, reference in zip(tokenized, responses, references, strict=True):
            turns = [Turn.of(prompt.ending, response) for response in group]
            spans += [(prompt, turn.with_reference(reference, self._mode, self._eos)) for turn in turns]
            formats.append([turn.has_format(self._mode) for turn in turns])
        format_ok, scorable = torch.tensor(formats), torch.tensor([span is not None for _, span in spans]).view(shape)
        if not scorable.any():
            warnings.warn(
                f"No response in this batch can be scored, so every probability is 0. Mode {self._mode!r} needs "
                f"{', '.join(MODES[self._mode][:-1])}, once and in order. Ask for the tags, as fastpref.hf.rlpr_prompt "
                "does, and let responses be long enough to reach them.",
                stacklevel=2,
            )
        baseline = self._find_baselines(tokenized, references)
        probability, too_long = (values.view(shape) for values in self._spans.probabilities(spans))
        repetitive = torch.tensor([[rewards.is_repetitive(response) for response in group] for group in responses])
        total = rewards.rlpr_reward(
            probability, baseline[:, None], format_ok=format_ok, format_weight=self._format_weight
        )
        total = rewards.repetition_penalty(total, repetitive)
        return RLPRScores(total, probability, baseline, format_ok, scorable, too_long, repetitive)

    __call__ = score

    def baselines(self, prompts: Sequence[Prompt], references: Sequence[str]) -> Tensor:
        """`[prompts]`: the reference's probability with no reasoning. Each is computed on first sight, and cached.

        The paper's come from the initial weights, so call this on the whole data set before training. One that is NaN
        or too long is not cached.
        """
        return self._find_baselines(self._tokenize(prompts, references), references)

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The tokens after which responses to `prompt` are scored. Sample from these, or give your own.

        Token ids are taken as they are. A list of chat messages goes through the chat template. Text gets the
        tokenizer's special tokens, unless it begins with BOS.
        """
        return self._tokenize([prompt], [""])[0].ids

    def match_temperature(self, temperature: float) -> None:
        """Take the sampler's temperature. It is an error if the scorer was given another, or has baselines at one."""
        check_number("temperature", temperature, above=0)
        if temperature != self._spans.temperature and (self._temperature_is_set or self._baselines):
            raise ValueError(
                f"This scorer or its baselines have temperature={self._spans.temperature}, but the responses were "
                f"sampled at {temperature}. Build it with temperature={temperature}."
            )
        self._spans, self._temperature_is_set = self._spans._replace(temperature=temperature), True

    def state_dict(self) -> dict[str, Any]:
        """The cached baselines, fit for JSON. A resumed run needs them, as it no longer has the initial weights."""
        settings = {"temperature": self._spans.temperature, "aggregation": self._spans.aggregation}
        return {"format_version": _FORMAT_VERSION, **settings, "baselines": dict(self._baselines)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the cached baselines with saved ones, except any NaN. Nothing changes if the state is refused."""
        for name, own in self.state_dict().items():
            if name not in state or (name in ("format_version", "aggregation") and state[name] != own):
                raise ValueError(f"This scorer has {name}={own!r:.40}, and the saved state has {state.get(name)!r}.")
        baselines = {key: value for key, value in state["baselines"].items() if value == value}
        for value in baselines.values():
            check_number("Each saved baseline", value, least=0, most=1)
        self.match_temperature(state["temperature"])
        self._baselines = baselines

    @property
    def tokenizer(self) -> Any:
        return self._spans.tokenizer

    @property
    def _eos(self) -> str:
        return self.tokenizer.eos_token or ""

    def _find_baselines(self, prompts: list[TokenizedPrompt], references: Sequence[str]) -> Tensor:
        keys, new = [], {}
        for prompt, reference in zip(prompts, references, strict=True):
            keys.append(key := prompt.key(reference))
            if key not in self._baselines:
                new[key] = prompt, without_reasoning(reference, self._eos)
        values, too_long = self._spans.probabilities(list(new.values()))
        found = dict(zip(new, values.tolist(), strict=True))
        is_sound = (values.isfinite() & ~too_long).tolist()
        self._baselines.update(item for item, sound in zip(found.items(), is_sound, strict=True) if sound)
        return torch.tensor([found[key] if key in found else self._baselines[key] for key in keys], dtype=torch.float32)

    def _tokenize(self, prompts: Sequence[Prompt], references: Sequence[str]) -> list[TokenizedPrompt]:
        if isinstance(prompts, str) or isinstance(references, str) or not 0 < len(prompts) == len(references):
            raise ValueError("prompts and references must be lists of one length, with at least one of each.")
        for index, (prompt, reference) in enumerate(zip(prompts, references, strict=True)):
            if not isinstance(reference, str):
                raise TypeError(f"Reference {index} must be a string, got {reference!r}. Convert it with str().")
            if prompt is None or len(prompt) == 0:
                raise ValueError(f"Prompt {index} is empty.")
        return [TokenizedPrompt.of(self.tokenizer, prompt, self._template_kwargs) for prompt in prompts]


def _check_responses(responses: Sequence[Sequence[str]], prompts: int) -> None:
    if len(responses) != prompts:
        raise ValueError(f"Got {prompts} prompts and {len(responses)} lists of responses. Give one for each.")
    for index, group in enumerate(responses):
        if isinstance(group, str) or not all(isinstance(response, str) for response in group):
            raise TypeError(f"responses[{index}] must be a list of strings: the rollouts of prompt {index}.")
        if len(group) != len(responses[0]) or not group:
            raise ValueError(
                f"Every prompt needs as many responses, at least one, and prompt {index} has {len(group)}."
            )
