"""A DPO loss with everything but the policy's log-probs fixed and checked, so that it is cheap to evaluate again."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from fastpref._common.checks import check_choice, check_number
from fastpref._losses.common import (
    PreferenceOutput,
    beside,
    check_alike,
    check_reduction,
    divisor,
    reduce_pairs,
    widened,
)
from fastpref._losses.divergences import divergence_losses
from fastpref._losses.dpo_formulas import FORMULAS, PLAIN_SIGMOID, Terms, loss_names, reads
from fastpref._losses.options import FDivergence, LossType, PairReduction

_DIVERGENCES = get_args(FDivergence)


@dataclass(eq=False)
class DPOObjective:
    """The options are `dpo_loss`'s. Log-probs are `[2B]` sums: B chosen completions, then their B rejected ones."""

    ref_logps: Tensor | None
    _: KW_ONLY
    beta: float = 0.1
    loss_type: LossType | Sequence[LossType] = "sigmoid"
    label_smoothing: float = 0.0
    f_divergence: FDivergence = "reverse_kl"
    f_alpha: float = 0.5
    discopop_tau: float = 0.05
    chosen_lengths: Tensor | None = None
    rejected_lengths: Tensor | None = None
    weights: Tensor | None = None
    reduction: PairReduction = "mean"
    loss_weights: Sequence[float] | None = None
    simpo_gamma: float = 0.5
    sft_logps: Tensor | None = None
    num_tokens: float | Tensor | None = None
    num_pairs: float | Tensor | None = None

    def __post_init__(self) -> None:
        self.names = loss_names(self.loss_type)
        self._check_ranges()
        self._check_all_are_used()
        self._check_counts()

    def loss(self, logps: Tensor, sft_logps: Tensor | None = None) -> Tensor:
        """The loss alone. It never waits for the device, so an f-divergence that overflows is infinite here."""
        return self._loss(self._terms(logps, sft_logps), check_range=False)

    def output(self, logps: Tensor, sft_logps: Tensor | None = None) -> PreferenceOutput:
        terms = self._terms(logps, sft_logps)
        rewards = terms.rewards.detach()
        if terms.lengths is not None and all(name in ("simpo", "orpo") for name in self.names):
            rewards = rewards / terms.lengths
        return PreferenceOutput(self._loss(terms, check_range=True), rewards[0], rewards[1])

    def _terms(self, logps: Tensor, sft_logps: Tensor | None) -> Terms:
        ratios = policy = widened(logps).view(2, logps.shape[0] // 2)
        for name in ("ref_logps", "chosen_lengths", "rejected_lengths", "weights"):
            setattr(self, name, beside(logps, getattr(self, name)))
        check_alike(
            "[B]",
            chosen_logps=policy[0],
            chosen_lengths=self.chosen_lengths,
            rejected_lengths=self.rejected_lengths,
            weights=self.weights,
            sft_logps=self.sft_logps,
        )
        reference = lengths = nll = None
        if self.ref_logps is not None:
            reference = widened(self.ref_logps).reshape(policy.shape)
            ratios = policy - reference
        if reads(self.names, "lengths"):
            if self.chosen_lengths is None or self.rejected_lengths is None:
                raise ValueError(f"{self._named} averages over tokens: pass chosen_lengths and rejected_lengths.")
            lengths = torch.stack([self.chosen_lengths, self.rejected_lengths]).clamp(min=1)
        if reads(self.names, "nll"):
            given = sft_logps if self.sft_logps is None else self.sft_logps
            nll = self._nll(policy[0] if given is None else widened(given))
        settings = self.beta, self.label_smoothing, self.discopop_tau, self.simpo_gamma
        return Terms(policy, ratios, self.beta * ratios, reference, lengths, nll, *settings)

    def _nll(self, chosen_logps: Tensor) -> Tensor:
        if self.chosen_lengths is None:
            raise ValueError(f"{self._named} averages over the chosen tokens: pass chosen_lengths.")
        if self.num_tokens is None:
            return -chosen_logps.sum() / widened(self.chosen_lengths).sum().clamp(min=1)
        nll = -chosen_logps.sum() / divisor("num_tokens", self.num_tokens)
        if self.num_pairs is None:
            return nll
        # Each of the step's pairs carries this part of the NLL, and this micro-batch's pairs carry it for them all.
        return nll * divisor("num_pairs", self.num_pairs) / max(chosen_logps.shape[0], 1)

    def _loss(self, terms: Terms, *, check_range: bool) -> Tensor:
        parts = []
        for name, share in zip(self.names, self.loss_weights or [1] * len(self.names), strict=True):
            is_plain = (name, self.f_divergence, self.label_smoothing) == ("sigmoid", "reverse_kl", 0)
            formula = PLAIN_SIGMOID if is_plain else FORMULAS[name]
            if "f" in formula.reads:
                lengths = terms.lengths if "lengths" in formula.reads else None
                divergence = terms.ratios, lengths, self.f_divergence, self.f_alpha
                part = divergence_losses(partial(formula.of, t=terms), *divergence, check_range=check_range)
            else:
                part = formula.of(terms)
            parts.append(part if share == 1 else share * part)
        losses = sum(parts[1:], parts[0])
        return reduce_pairs(losses if self.weights is None else losses * self.weights, self.reduction, self.num_pairs)

    @property
    def _named(self) -> str:
        return f"loss_type={self.loss_type!r}"

    def _check_ranges(self) -> None:
        check_number("beta", self.beta, above=0)
        flipped = "It is the chance that a label is flipped."
        check_number("label_smoothing", self.label_smoothing, least=0, below=0.5, mend=flipped)
        check_number("f_alpha", self.f_alpha)
        check_number("discopop_tau", self.discopop_tau, above=0)
        check_number("simpo_gamma", self.simpo_gamma, least=0)
        check_choice("f_divergence", self.f_divergence, _DIVERGENCES)
        check_reduction(self.reduction, self.num_pairs)
        if "exo_pair" in self.names and self.label_smoothing == 0:
            raise ValueError("loss_type='exo_pair' takes the log of label_smoothing, so set it above 0, such as 1e-3.")
        if (shares := self.loss_weights) is not None:
            if not isinstance(shares, list | tuple) or len(shares) != len(self.names):
                raise ValueError(f"loss_weights must be a list of one number for each of {self.names}, got {shares!r}.")
            for share in shares:
                check_number("loss_weights", share, least=0)

    def _check_all_are_used(self) -> None:
        given = {
            "label_smoothing": ("epsilon", self.label_smoothing != 0),
            "discopop_tau": ("tau", self.discopop_tau != 0.05),
            "simpo_gamma": ("gamma", self.simpo_gamma != 0.5),
            "sft_logps": ("nll", self.sft_logps is not None),
            "num_tokens": ("nll", self.num_tokens is not None and self.num_pairs is None),
            "a reference": ("reference", self.ref_logps is not None),
        }
        for option, (term, is_set) in given.items():
            if is_set and not reads(self.names, term):
                raise ValueError(f"{self._named} would ignore {option}. Leave it out, or use: {_readers(term)}.")
        if self.f_alpha != 0.5 and self.f_divergence != "alpha_divergence":
            raise ValueError(
                f"f_divergence={self.f_divergence!r} would ignore f_alpha. Leave it out, or use 'alpha_divergence'."
            )
        for name in self.names:
            if self.f_divergence != "reverse_kl" and name != "sft" and not reads([name], "f"):
                raise ValueError(
                    f"loss_type={name!r} would ignore f_divergence. Leave it out, or use: {_readers('f')}."
                )
        if self.weights is not None and reads(self.names, "batch"):
            raise ValueError("The aot losses sort across the batch, so they have no pairs to weight. Pass no weights.")

    def _check_counts(self) -> None:
        """That micro-batches will add up."""
        has_nll, weighted = reads(self.names, "nll"), self.weights is not None
        if self.num_pairs is None:
            adds_up = self.names == ["sft"] and self.reduction == "mean" and not weighted
            if self.num_tokens is not None and not adds_up:
                raise ValueError(
                    f"With num_tokens alone, the micro-batches of {self._named} do not add up. Pass num_pairs too."
                )
        elif reads(self.names, "batch") or (has_nll and weighted):
            cause = "multiplies its NLL by the mean of all weights" if weighted else "sorts across all pairs"
            raise ValueError(
                f"{self._named} {cause}, so it is not a sum over micro-batches and takes no num_pairs. Give each call "
                "the whole step's log-probs, as in 'Micro-batches' in docs/dpo.md."
            )
        elif has_nll and self.num_tokens is None:
            raise ValueError(f"{self._named} averages over the chosen tokens, so pass num_tokens with num_pairs.")


def _readers(term: str) -> str:
    return ", ".join(name for name in FORMULAS if reads([name], term))
