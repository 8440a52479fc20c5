"""Result types that the fused log-probs share with their full-logits twins."""

from typing import NamedTuple

from torch import Tensor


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
