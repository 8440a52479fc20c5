"""Plain full-logits twins of the fused log-probs.

They build the `[..., V]` logits, in float32 or wider, and leave the gradient to autograd. Pass float64 copies of the
inputs to get the ground truth that the tests and `fastpref verify` compare with.
"""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from fastpref._common.types import TokenStats

__all__ = ["logits", "sequence_logprobs", "token_logprobs", "token_stats"]


def logits(
    hidden: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
) -> Tensor:
    """`(hidden @ weight.T + bias) * logit_scale`, then `softcap * tanh(z / softcap)`, then `/ temperature`."""
    dtype = torch.promote_types(torch.promote_types(hidden.dtype, weight.dtype), torch.float32)
    with torch.autocast(hidden.device.type, enabled=False):
        z = torch.nn.functional.linear(hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    if logit_scale != 1:
        z = z * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    return z if temperature == 1 else z / temperature


def token_logprobs(hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100, **head: Any) -> Tensor:
    """The twin of `fastpref.token_logprobs`. `head` holds the options of `logits`."""
    z, columns, ignored = _masked_logits(hidden, weight, labels, ignore_index, head)
    return z.log_softmax(-1).gather(-1, columns).squeeze(-1).masked_fill(ignored, 0)


def token_stats(hidden: Tensor, weight: Tensor, labels: Tensor, *, ignore_index: int = -100, **head: Any) -> TokenStats:
    """The twin of `fastpref.token_stats`."""
    z, columns, ignored = _masked_logits(hidden, weight, labels, ignore_index, head)
    log_p = z.log_softmax(-1)
    stats = (
        log_p.gather(-1, columns).squeeze(-1),
        -(log_p.exp() * log_p.masked_fill(log_p == -torch.inf, 0)).sum(-1),
        z.gather(-1, columns).squeeze(-1) >= z.amax(-1),
        z.detach().mean(-1),
        (2 * log_p.detach()).logsumexp(-1),
    )
    return TokenStats(*(stat.masked_fill(ignored, 0) for stat in stats))


def sequence_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "sum",
    cu_seqlens: Tensor | None = None,
    **head: Any,
) -> Tensor:
    """The twin of `fastpref.sequence_logprobs`."""
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean', got {reduction!r}.")

    def per_sequence(values: Tensor) -> Tensor:
        if cu_seqlens is None:
            return values.sum(-1)
        return torch.stack([values.flatten()[start:stop].sum() for start, stop in pairwise(cu_seqlens.tolist())])

    sums = per_sequence(token_logprobs(hidden, weight, labels, ignore_index=ignore_index, **head))
    return sums if reduction == "sum" else sums / per_sequence(labels.long() != ignore_index).clamp(min=1)


def _masked_logits(
    hidden: Tensor, weight: Tensor, labels: Tensor, ignore_index: int, head: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor]:
    """Logits, label columns and the ignored positions, whose hidden states may hold anything, NaN included."""
    ignored = labels.long() == ignore_index
    z = logits(hidden.masked_fill(ignored[..., None], 0), weight, **head)
    return z, labels.long().masked_fill(ignored, 0)[..., None], ignored
