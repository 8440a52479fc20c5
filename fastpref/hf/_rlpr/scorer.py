"""RLPR's rewards, from text (Yu et al., 2025, arXiv:2506.18254)."""

import math
import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._losses import rlpr_rewards as rewards
from fastpref._losses.options import ProbabilityAggregation
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._rlpr.initial import InitialWeights
from fastpref.hf._rlpr.spans import SpanScorer
from fastpref.hf._rlpr.text import MODES, Mode, Prompt, TokenizedPrompt, Turn, without_reasoning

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

    Baselines come from the weights that the scorer first sees, so it keeps a copy of the trainable ones on the host.
    If the model is sharded, every rank must call the scorer together, and there is no copy.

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
        synchronize: have all ranks make as many forward passes, as is done anyway under FSDP and ZeRO-3.
        initial_model: a frozen model to take the baselines from, in place of that copy.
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
        initial_model: nn.Module | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        check_choice("mode", mode, MODES)
        check_choice("aggregation", aggregation, rewards.PROBABILITY_AGGREGATIONS)
        check_integer("batch_tokens", batch_tokens, least=1)
        rewards.check_format_weight(format_weight)
        handle = _unwrapped(model)
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
            check_number("max_length", max_length, most=handle.context or math.inf, mend="That is the model's context.")
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("RLPRScorer needs a fast tokenizer, which gives each token's character offsets.")
        limits = max_length or handle.context, batch_tokens
        self._spans = SpanScorer(handle, tokenizer, 1.0, aggregation, *limits, synchronize)
        self._mode, self._format_weight, self._template_kwargs = mode, format_weight, dict(chat_template_kwargs or {})
        self._baselines: dict[str, float] = {}
        self._initial, self._initial_model, self._temperature_is_set = InitialWeights(), initial_model, False
        if temperature is not None:
            self.match_temperature(temperature)

    def __getstate__(self) -> dict[str, Any]:
        """With none of our private classes."""
        spans = self._spans.handle.probe, *self._spans[1:]
        return vars(self) | {"_spans": spans, "_initial": (self._initial.checksum, self._initial.copies)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        model, *settings = state.pop("_passages", None) or state["_spans"]
        model = model[2] if isinstance(model, tuple) else model  # earlier releases stored a handle, and less else
        vars(self).update({"_template_kwargs": {}, "_temperature_is_set": True, "_initial_model": None} | state)
        self._initial = InitialWeights(*state.get("_initial", ()))
        self._spans = SpanScorer(_unwrapped(model), *settings)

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
        """`[prompts]`: the reference's probability with no reasoning, under the initial weights.

        Each is computed on first sight, and cached unless it is NaN or too long. If the model is sharded or the run
        may be resumed, call this on all prompts before training, since the initial weights will be gone.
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
        found = {"baselines": dict(self._baselines), "checksum": self._initial.checksum}
        return {"format_version": _FORMAT_VERSION, **settings, **found}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the cached baselines with saved ones, except any NaN. Nothing changes if the state is refused."""
        for name, own in self.state_dict().items():
            must_agree = name in ("format_version", "aggregation")
            if name != "checksum" and (name not in state or (must_agree and state[name] != own)):
                raise ValueError(f"This scorer has {name}={own!r:.40}, and the saved state has {state.get(name)!r}.")
        baselines = {key: value for key, value in state["baselines"].items() if value == value}
        for value in baselines.values():
            check_number("Each saved baseline", value, least=0, most=1)
        self.match_temperature(state["temperature"])
        self._baselines, self._initial.checksum = baselines, self._initial.checksum or state.get("checksum")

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
        model, spans = self._spans.handle.root or self._spans.handle.core, list(new.values())
        if self._initial_model is None:
            values, too_long = self._spans.probabilities(spans, partial(self._initial.restored, model))
        else:
            values, too_long = self._spans._replace(handle=_unwrapped(self._initial_model)).probabilities(spans)
        found = dict(zip(new, values.tolist(), strict=True))
        is_sound = (values.isfinite() & ~too_long).tolist()
        self._baselines.update(item for item, sound in zip(found.items(), is_sound, strict=True) if sound)
        if self._initial_model is None:
            self._initial.note(model, is_sound=bool(self._baselines))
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


def score_through(scorer: RLPRScorer, wrapper: nn.Module) -> None:
    """If a trainer has put the scorer's model into `wrapper`, call that: its hooks may be what gathers the weights."""
    if any(module is scorer._spans.handle.core for module in wrapper.modules()):
        scorer._spans = scorer._spans._replace(handle=_unwrapped(wrapper))


def _unwrapped(model: nn.Module) -> ModelHandle:
    handle = ModelHandle.of(model)
    return handle._replace(forward=handle.probe)  # a call through DDP would wait for the other ranks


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
