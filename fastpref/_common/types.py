"""The types that the fused log-probs share with their full-logits twins."""

from typing import Literal, NamedTuple

from torch import Tensor

DivergenceKind = Literal["reverse_kl", "forward_kl", "jsd"]


class TokenStats(NamedTuple):
    """Statistics of each token's distribution. All have the shape of `labels` and are 0 where it is ignored."""

    logprobs: Tensor
    """Log-probability of the label. Differentiable."""
    entropy: Tensor
    """Entropy in nats. Differentiable."""
    is_top1: Tensor
    """True where no logit exceeds the label's."""
    mean_logit: Tensor
    """Mean of the logits, after scale, softcap and temperature."""
    log_sum_sq_probs: Tensor
    """Log of the sum of squared probabilities, which WPO's weights need."""


class LinearLossOutput(NamedTuple):
    """The loss, and the values that it was evaluated on. All are differentiable."""

    loss: Tensor
    logprobs: Tensor
    entropy: Tensor | None
    """None without `entropy=True`."""


class ReferenceHead(NamedTuple):
    """A teacher or a reference model, as its last hidden states and its head. None of them gets a gradient."""

    hidden: Tensor
    """`[..., H']`, for the same positions as the policy's. H' may differ from the policy's H."""
    weight: Tensor
    """`[V, H']`, over the policy's vocabulary."""
    bias: Tensor | None = None
    logit_scale: float = 1.0
    softcap: float | None = None


class TokenDivergence(NamedTuple):
    """Two distributions compared at each token. All have the shape of `labels` and are 0 where it is ignored."""

    divergence: Tensor
    """In nats, over the whole vocabulary. Differentiable."""
    logprobs: Tensor
    """The policy's log-probability of the label. Differentiable."""
    ref_logprobs: Tensor
    """The reference's."""
    entropy: Tensor
    """The policy's entropy. Differentiable."""


class DivergenceLossOutput(NamedTuple):
    """The loss, and the fields of the `TokenDivergence` that it was evaluated on."""

    loss: Tensor
    divergence: Tensor
    logprobs: Tensor
    ref_logprobs: Tensor
    entropy: Tensor


class TopLogprobs(NamedTuple):
    """The k likeliest ids at each position, likeliest first."""

    logprobs: Tensor
    """`[..., k]`, and 0 at a position that is masked. They have no gradient."""
    ids: Tensor
    """`[..., k]` in int64, and −1 at a position that is masked, which is the padding of `gather_logprobs`."""
