"""Reward models: the margin ranking loss, and the scalar head that feeds it."""

import torch
from torch import Tensor

from fastpref._common.checks import check_number
from fastpref._losses.common import (
    PreferenceOutput,
    beside,
    check_alike,
    check_reduction,
    logistic,
    reduce_pairs,
    widened,
)
from fastpref._losses.options import PairReduction


def margin_ranking_loss(
    chosen_rewards: Tensor,
    rejected_rewards: Tensor,
    margin: float | Tensor = 0.0,
    *,
    center: float = 0.0,
    reduction: PairReduction = "mean",
    num_pairs: float | Tensor | None = None,
) -> PreferenceOutput:
    """−log σ(r_c − r_r − margin) + center · (r_c + r_r)², as in Llama 2 (Touvron et al., 2023, arXiv:2307.09288).

    Args:
        chosen_rewards: r_c, `[B]`.
        rejected_rewards: r_r, `[B]`.
        margin: by how much the chosen reward should lead: one number, or `[B]`.
        center: the weight of a term that pins down the offset which a ranking leaves free (Eisenstein et al., 2023,
            arXiv:2312.09244).
        reduction: over pairs. `"none"` gives a `[B]` loss.
        num_pairs: the pairs in the whole step, so that the micro-batches' losses add up to the step's.

    Returns:
        The loss and the detached rewards, in float32 or wider.

    Example:
        >>> margin_ranking_loss(torch.tensor([2.0, 0.0]), torch.zeros(2), torch.tensor([2.0, 0.0])).loss
        tensor(0.6931)
    """
    margin = beside(chosen_rewards, margin)
    per_pair = margin if isinstance(margin, Tensor) and margin.ndim else None
    check_alike("[B]", chosen_rewards=chosen_rewards, rejected_rewards=rejected_rewards, margin=per_pair)
    if not isinstance(margin, Tensor):
        check_number("margin", margin)
    check_number("center", center, least=0)
    check_reduction(reduction, num_pairs)
    chosen, rejected = widened(chosen_rewards), widened(rejected_rewards)
    losses = logistic(chosen - rejected - (widened(margin) if isinstance(margin, Tensor) else margin))
    if center:
        losses = losses + center * (chosen + rejected) ** 2
    return PreferenceOutput(reduce_pairs(losses, reduction, num_pairs), chosen.detach(), rejected.detach())


def last_token_rewards(hidden: Tensor, weight: Tensor, attention_mask: Tensor) -> Tensor:
    """The scalar head at each row's last position whose mask is not 0, wherever the padding is.

    Args:
        hidden: `[B, T, H]`, the backbone's last hidden states.
        weight: `[1, H]` or `[H]`.
        attention_mask: `[B, T]`, 0 on padding. An all-zero row is an error. Finding out waits for the device once,
            unless the mask is on the host.

    Returns:
        `[B]`, in float32 or wider.

    Example:
        >>> last_token_rewards(torch.arange(4.0).view(1, 4, 1), torch.ones(1), torch.tensor([[0, 1, 1, 0]]))
        tensor([2.])
    """
    check_alike("[B, T, H]", hidden=hidden)
    check_alike("[B, T]", attention_mask=attention_mask)
    if attention_mask.shape != hidden.shape[:2]:
        raise ValueError(
            f"attention_mask must be {list(hidden.shape[:2])} to match hidden, got {list(attention_mask.shape)}."
        )
    if not isinstance(weight, Tensor) or weight.shape not in ((hidden.shape[2],), (1, hidden.shape[2])):
        raise ValueError(
            f"weight must be a [1, H] or [H] tensor with H={hidden.shape[2]}, got {getattr(weight, 'shape', weight)}."
        )
    if weight.device != hidden.device or not (attention_mask.is_cpu or attention_mask.device == hidden.device):
        raise ValueError(
            f"hidden, weight and attention_mask are on {hidden.device}, {weight.device} and {attention_mask.device}. "
            "Move them to one device."
        )
    ends = beside(hidden, last_positions(attention_mask.detach()))
    last = hidden[torch.arange(hidden.shape[0], device=hidden.device), ends]
    return scalar_head(last, weight)


def scalar_head(states: Tensor, weight: Tensor) -> Tensor:
    """Not a matmul, which autocast would round to 16 bits."""
    return (widened(states) * widened(weight)).sum(-1)


@torch.library.custom_op("fastpref::last_positions", mutates_args=())
def last_positions(mask: Tensor) -> Tensor:
    """An operator, so that its errors survive `torch.compile`."""
    counted = torch.nn.functional.pad(mask > 0, (1, 0)) * torch.arange(mask.shape[1] + 1, device=mask.device)
    last = counted.amax(1) - 1
    empty, negative = torch.stack([last < 0, (mask < 0).any(1)]).cpu()
    if negative.any():
        raise ValueError(
            "attention_mask has negative entries. Pass 1 for tokens and 0 for padding, not an additive mask."
        )
    if empty.any():
        raise ValueError(
            f"Row {int(empty.nonzero()[0])} of attention_mask is all zero, so it has no last token. Drop it."
        )
    return last


last_positions.register_fake(lambda mask: mask.new_empty(mask.shape[0], dtype=torch.int64))
