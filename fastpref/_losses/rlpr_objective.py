"""RLPR's loss with everything but the policy's outputs fixed and checked, so that it is cheap to evaluate again."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from fastpref._common.checks import check_choice, check_number
from fastpref._losses.common import beside, check_alike, divisor, widened
from fastpref._losses.options import TokenAggregation

ENTROPY_COEF = 0.001
_AGGREGATIONS = get_args(TokenAggregation)


class RLPROutput(NamedTuple):
    """The loss, and detached metrics. Its three parts are aggregated as it is, before their coefficients."""

    loss: Tensor
    pg_loss: Tensor
    entropy: Tensor
    """0 if no entropy was given or computed."""
    kl: Tensor
    """0 without reference log-probs."""
    clip_fraction: Tensor
    """The share of tokens whose ratio was clipped, and which so have no policy gradient."""
    approx_kl: Tensor
    """The token mean of old minus new log-probs."""


@dataclass(eq=False)
class RLPRObjective:
    """The arguments are `rlpr_loss`'s."""

    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    _: KW_ONLY
    ref_logprobs: Tensor | None = None
    clip_low: float = 0.2
    clip_high: float = 0.27
    entropy_coef: float = ENTROPY_COEF
    kl_coef: float = 0.0
    aggregation: TokenAggregation = "token-mean"
    max_tokens: float | None = None
    num_tokens: float | Tensor | None = None
    num_sequences: float | Tensor | None = None

    def __post_init__(self) -> None:
        self.ref_logprobs = beside(self.mask, self.ref_logprobs)
        self._check()
        self._ignored = self.mask == 0
        self._tokens = self.mask.count_nonzero().clamp(min=1)
        self._divisor = self._find_divisor()
        self._negated_advantages = -widened(per_token(self.advantages, self.mask)).masked_fill(self._ignored, 0)

    def loss(self, logprobs: Tensor, entropy: Tensor | None = None) -> Tensor:
        """The loss alone, with no metrics."""
        logprobs = widened(logprobs)
        pg_loss, _ = self._policy_loss(self._log_ratio(logprobs))
        kl = self._kl(logprobs) if self.kl_coef else None
        return self._total(pg_loss, self._entropy(entropy if self.entropy_coef else None), kl)

    def output(self, logprobs: Tensor, entropy: Tensor | None = None) -> RLPROutput:
        logprobs = widened(logprobs)
        pg_loss, is_clipped = self._policy_loss(log_ratio := self._log_ratio(logprobs))
        terms = self._entropy(entropy), self._kl(logprobs)
        entropy, kl = (pg_loss.new_zeros(()) if term is None else term.detach() for term in terms)
        clip_fraction = is_clipped.sum(dtype=pg_loss.dtype) / self._tokens
        approx_kl = -log_ratio.detach().sum() / self._tokens
        return RLPROutput(self._total(pg_loss, *terms), pg_loss.detach(), entropy, kl, clip_fraction, approx_kl)

    def _log_ratio(self, logprobs: Tensor) -> Tensor:
        return (logprobs - self.old_logprobs.detach()).masked_fill(self._ignored, 0)

    def _policy_loss(self, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
        # A ratio past e^80 would be infinite, and turn a clipped token's zero gradient into NaN. hardtanh is a clamp
        # whose backward is one kernel instead of three.
        ratio = torch.nn.functional.hardtanh(log_ratio, -math.inf, 80.0).exp()
        plain = self._negated_advantages * ratio
        clipped = self._negated_advantages * ratio.detach().clamp(1 - self.clip_low, 1 + self.clip_high)
        is_clipped = clipped > plain
        return self._aggregate(torch.where(is_clipped, clipped, plain)), is_clipped

    def _entropy(self, entropy: Tensor | None) -> Tensor | None:
        return None if entropy is None else self._aggregate(widened(entropy).masked_fill(self._ignored, 0))

    def _kl(self, logprobs: Tensor) -> Tensor | None:
        if self.ref_logprobs is None:
            return None
        d = (self.ref_logprobs.detach() - logprobs).masked_fill(self._ignored, 0).clamp(-20, 20)
        return self._aggregate((d.expm1() - d).clamp(max=10))

    def _total(self, loss: Tensor, entropy: Tensor | None, kl: Tensor | None) -> Tensor:
        if self.entropy_coef:
            if entropy is None:
                raise ValueError(
                    f"entropy_coef={self.entropy_coef} needs entropy, which token_stats gives. Or pass entropy_coef=0."
                )
            loss = loss.add(entropy, alpha=-self.entropy_coef)
        return loss.add(kl, alpha=self.kl_coef) if kl is not None and self.kl_coef else loss

    def _aggregate(self, values: Tensor) -> Tensor:
        if self.aggregation == "seq-mean-token-mean":
            return (values.sum(1) / self._divisor).sum()
        return values.sum() / self._divisor

    def _find_divisor(self) -> Tensor | float:
        """Of the sum over all tokens, or with `"seq-mean-token-mean"` of each row's sum."""
        if self.aggregation == "token-mean":
            return self._tokens if self.num_tokens is None else divisor("num_tokens", self.num_tokens)
        lengths = self.mask.count_nonzero(1).to(torch.promote_types(self.old_logprobs.dtype, torch.float32))
        if self.num_sequences is None:
            rows: Tensor | float = lengths.count_nonzero().clamp(min=1).to(lengths.dtype)
        else:
            rows = divisor("num_sequences", self.num_sequences)
        if self.aggregation == "seq-mean-token-mean":
            return rows * lengths.clamp(min=1)
        return rows * (self.max_tokens or max(self.mask.shape[1], 1))

    def _check(self) -> None:
        check_alike("[B, T]", mask=self.mask, old_logprobs=self.old_logprobs, ref_logprobs=self.ref_logprobs)
        check_number("clip_low", self.clip_low, least=0, most=1)
        check_number("clip_high", self.clip_high, least=0)
        check_number("entropy_coef", self.entropy_coef)
        check_number("kl_coef", self.kl_coef, least=0)
        check_choice("aggregation", self.aggregation, _AGGREGATIONS)
        if self.kl_coef != 0 and self.ref_logprobs is None:
            raise ValueError(f"kl_coef={self.kl_coef} needs ref_logprobs. Pass them, or kl_coef=0.")
        named = f"aggregation={self.aggregation!r}"
        counts = {"num_tokens": self.num_tokens, "num_sequences": self.num_sequences}
        needed, other = counts if self.aggregation == "token-mean" else list(counts)[::-1]
        if counts[needed] is None and counts[other] is not None:
            raise ValueError(f"{named} would ignore {other}. To add up micro-batches, pass {needed}.")
        if self.max_tokens is not None:
            if self.aggregation != "seq-mean-token-sum":
                raise ValueError(f"{named} would ignore max_tokens. Leave it out, or use 'seq-mean-token-sum'.")
            check_number("max_tokens", self.max_tokens, least=1)
        elif self.aggregation == "seq-mean-token-sum" and self.num_sequences is not None:
            raise ValueError(f"{named} needs max_tokens with num_sequences, as micro-batches differ in width.")


def per_token(advantages: Tensor, like: Tensor) -> Tensor:
    """`[B]`, `[B, 1]` or `[B, T]` advantages as a detached `[B, T]` view."""
    check_alike("[...]", advantages=(advantages := beside(like, advantages)))
    if advantages.shape not in (like.shape[:1], (like.shape[0], 1), like.shape):
        raise ValueError(
            f"advantages must be [B] or [B, T] = {list(like.shape)}, got {list(advantages.shape)}. Flatten the "
            "[prompts, rollouts] of group_advantages."
        )
    if advantages.device != like.device:
        raise ValueError(f"advantages is on {advantages.device} but the batch is on {like.device}. Move it there.")
    return (advantages[:, None] if advantages.ndim == 1 else advantages).detach().expand(like.shape)
