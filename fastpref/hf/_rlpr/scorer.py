"""RLPR's rewards, from text (Yu et al., 2025, arXiv:2506.18254)."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastpref._common.checks import check_choice, check_integer, check_number
from fastpref._common.dtensor import is_distributed
from fastpref._losses import rlpr_rewards as rewards
from fastpref._losses.options import ProbabilityAggregation
from fastpref.hf._model.handle import ModelHandle
from fastpref.hf._model.ranks import gathers_weights
from fastpref.hf._rlpr.text import MODES, Mode, Prompt, TokenizedPrompt
from fastpref.hf._scoring.batch import PackedBatch
from fastpref.hf._scoring.batching import score_each, unwrapped
from fastpref.hf._scoring.functions import group_logprobs

_FORMAT_VERSION = 1
_SPANS_FIELDS = "_model", "tokenizer", "_temperature", "_aggregation", "_max_length", "_batch_tokens", "_synchronize"
_Case = tuple[TokenizedPrompt, str | None, str]  # a prompt, the text between if it can be scored, and the reference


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

    _initial_model: nn.Module | None = None
    _checksum: str | None = None  # of the initial trainable weights
    _copies: dict[Tensor, Tensor] | None = None  # their values: None before they are seen, and empty if they are gone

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
        context = ModelHandle.of(model).context
        if max_length is not None:
            check_integer("max_length", max_length, least=1)
            check_number("max_length", max_length, most=context or math.inf, mend="That is the model's context.")
        if not getattr(tokenizer, "is_fast", False):
            raise ValueError("RLPRScorer needs a fast tokenizer, which gives each token's character offsets.")
        self._model, self._initial_model, self.tokenizer = unwrapped(model), initial_model, tokenizer
        self._mode, self._format_weight, self._template_kwargs = mode, format_weight, dict(chat_template_kwargs or {})
        self._max_length, self._batch_tokens, self._synchronize = max_length or context, batch_tokens, synchronize
        self._aggregation, self._temperature, self._temperature_is_set = aggregation, 1.0, False
        self._baselines: dict[str, float] = {}
        if temperature is not None:
            self.match_temperature(temperature)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier pickles hold some attributes in tuples, and may lack others."""
        if fields := state.pop("_passages", None) or state.pop("_spans", None):
            state |= zip(_SPANS_FIELDS, fields, strict=True)
            state["_model"] = fields[0][2] if isinstance(fields[0], tuple) else fields[0]
            state["_checksum"], state["_copies"] = state.pop("_initial", (None, None))
        vars(self).update({"_template_kwargs": {}, "_temperature_is_set": True} | state)

    def score(
        self, prompts: Sequence[Prompt], responses: Sequence[Sequence[str]], references: Sequence[str]
    ) -> RLPRScores:
        """Score each prompt's responses. Tokens that sequences begin with in common are fed to the model once.

        Each prompt is as `tokenize` takes it, and has one reference answer and as many responses as the others. Decode
        those with their special tokens.
        """
        tokenized = self._tokenize(prompts, references)
        _check_responses(responses, len(prompts))
        cases, formats, shape = list[_Case](), [], (len(prompts), len(responses[0]))
        for prompt, group, reference in zip(tokenized, responses, references, strict=True):
            for response in group:
                reasoning, is_ok = prompt.read(response, self._mode)
                cases.append((prompt, reasoning, reference))
                formats.append(is_ok)
        format_ok = torch.tensor(formats).view(shape)
        scorable = torch.tensor([reasoning is not None for _, reasoning, _ in cases]).view(shape)
        if not scorable.any():
            warnings.warn(
                f"No response in this batch can be scored, so every probability is 0. Mode {self._mode!r} needs "
                f"{', '.join(MODES[self._mode][:-1])}, once and in order. Ask for the tags, as fastpref.hf.rlpr_prompt "
                "does, and let responses be long enough to reach them.",
                stacklevel=2,
            )
        baseline = self._find_baselines(tokenized, references)
        probability, too_long = (x.view(shape) for x in self._probabilities(self._model, cases, " </answer>"))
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
        if temperature != self._temperature and (self._temperature_is_set or self._baselines):
            raise ValueError(
                f"This scorer or its baselines have temperature={self._temperature}, but the responses were "
                f"sampled at {temperature}. Build it with temperature={temperature}."
            )
        self._temperature, self._temperature_is_set = temperature, True

    def state_dict(self) -> dict[str, Any]:
        """The cached baselines, fit for JSON. A resumed run needs them, as it no longer has the initial weights."""
        settings = {"temperature": self._temperature, "aggregation": self._aggregation}
        found = {"baselines": dict(self._baselines), "checksum": self._checksum}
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
        self._baselines, self._checksum = baselines, self._checksum or state.get("checksum")

    def _probabilities(self, model: nn.Module, cases: list[_Case], tag: str, **how: Any) -> tuple[Tensor, Tensor]:
        """Each reference's probability, and whether its sequence was too long. One that is not scored gets 0."""

        def score(model: nn.Module, batch: PackedBatch) -> Tensor:
            logprobs = group_logprobs(model, batch, temperature=self._temperature).float().cpu()
            return rewards.probability_reward(logprobs, batch.mask, aggregation=self._aggregation)

        probability, too_long = torch.zeros(len(cases), dtype=torch.float32), torch.zeros(len(cases), dtype=torch.bool)
        rows, ending = {}, tag + (self.tokenizer.eos_token or "")
        for place, (prompt, before, reference) in enumerate(cases):
            if before is None or not reference:
                continue
            tokens, inside = prompt.followed_by(self.tokenizer, before, reference, ending)
            if self._max_length is not None and len(tokens) > self._max_length:
                too_long[place] = True
            elif inside:
                rows[place] = tokens[: inside[0]], tokens[inside[0] : inside[-1] + 1]  # later tokens change nothing
        if count := int(too_long.sum()):
            warnings.warn(
                f"{count} of the sequences exceed max_length={self._max_length}, and get probability 0.", stacklevel=3
            )
        found = score_each(model, [*rows.values()], score, self._batch_tokens, synchronize=self._synchronize, **how)
        probability[list(rows)] = found.float()
        return probability, too_long

    def _find_baselines(self, prompts: list[TokenizedPrompt], references: Sequence[str]) -> Tensor:
        cases: list[_Case] = [(prompt, " ", reference) for prompt, reference in zip(prompts, references, strict=True)]
        keys = [prompt.key(reference) for prompt, _, reference in cases]
        new = {key: case for key, case in zip(keys, cases, strict=True) if key not in self._baselines}
        if self._initial_model is None:
            values, too_long = self._probabilities(self._model, [*new.values()], " ", around=self._initial_weights)
        else:
            values, too_long = self._probabilities(self._initial_model, [*new.values()], " ")
        found = dict(zip(new, values.tolist(), strict=True))
        self._baselines.update(compress(found.items(), (values.isfinite() & ~too_long).tolist()))
        # Weights that have given no baseline may yet be mended. But shards must all act alike.
        if self._initial_model is None and (self._baselines or gathers_weights(self._model)):
            self._keep_initial_weights()
        return torch.tensor([found[key] if key in found else self._baselines[key] for key in keys], dtype=torch.float32)

    def _keep_initial_weights(self) -> None:
        """Before each update. A weight that is seen for the first time, such as a new adapter's, is an initial one."""
        are_initial = bool(self._copies)
        if self._copies is None:
            present, self._copies = _checksum(self._model), {}
            self._checksum = self._checksum or present
            are_initial = present == self._checksum  # they are not in a resumed run
        if gathers_weights(self._model):
            self._copies = {}
        elif are_initial:
            new = (weight for weight in _trainable(self._model) if weight not in self._copies)
            self._copies |= {weight: weight.detach().to("cpu", copy=True) for weight in new}

    @contextmanager
    def _initial_weights(self) -> Iterator[None]:
        copies = {} if self._checksum in (None, _checksum(self._model)) else self._copies or None
        if copies is None:
            raise ValueError(
                "A prompt has no baseline yet, and the initial weights that it must come from are gone: the model is "
                "sharded, or the run was resumed. Before training or resuming, call scorer.baselines on all prompts, "
                "or reward.precompute_baselines(trainer) in TRL. Or give the scorer initial_model=."
            )
        trained = {weight: weight.data for weight in copies}
        try:
            for weight, initial in copies.items():
                weight.data = initial.to(weight.device, weight.dtype)
            yield
        finally:
            for weight, data in trained.items():
                weight.data = data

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
    if ModelHandle.of(scorer._model).core in wrapper.modules():
        scorer._model = unwrapped(wrapper)


def _trainable(model: nn.Module) -> list[Any]:
    return [weight for weight in model.parameters() if weight.requires_grad and not weight.is_meta]


def _checksum(model: nn.Module) -> str:
    """Of this rank's part of the trainable weights. Their bits are added as integers, alike on every device."""
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP2 keeps some weights gathered after a pass
            module.reshard()  # type: ignore[operator]
    parts = (x.to_local() if is_distributed(x) else getattr(x, "ds_tensor", x) for x in _trainable(model))
    sums = [chunk.sum() for x in parts for chunk in x.detach().flatten().view(torch.int16).split(2**24)]
    return f"{sum(map(int, sums)) % 2**64:x}"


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
