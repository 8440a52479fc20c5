"""RLPR's loss, from hidden states."""

from typing import Unpack

from torch import Tensor

from fastpref._api.inputs import prepare
from fastpref._api.options import HeadOptions, split_head_options
from fastpref._api.scores import arguments_for, locate_with
from fastpref._autograd.schedule import Units
from fastpref._losses.common import beside, check_alike
from fastpref._losses.options import RLPROptions
from fastpref._losses.rlpr_objective import RLPRObjective, RLPROutput, per_token


class LinearRLPROptions(HeadOptions, RLPROptions, total=False):
    """The head options, and the keywords of `rlpr_loss`."""


def linear_rlpr_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    old_logprobs: Tensor,
    advantages: Tensor,
    *,
    support: Tensor | None = None,
    **options: Unpack[LinearRLPROptions],
) -> RLPROutput:
    """`rlpr_loss` of `token_stats`, at the cost of `linear_loss`. The mask is where `labels` is not ignored.

    Args:
        hidden: `[B, T, H]`.
        weight: `[V, H]`.
        labels: `[B, T]`. They are not shifted.
        old_logprobs: `[B, T]`, from the policy that sampled the responses.
        advantages: `[B]` or `[B, T]`.
        support: `[B, T, K]`, as in `token_logprobs`, for responses that were sampled with top-k or top-p.
        options: those of `rlpr_loss`, and the head options of `token_logprobs`. Give the `temperature` that the
            responses were sampled at. With `entropy_coef=0` no entropy is computed, and tokens with no advantage are
            only scored.

    Returns:
        The loss and its detached metrics.

    Example:
        >>> import torch
        >>> hidden, weight, labels = torch.zeros(1, 2, 8), torch.randn(4, 8), torch.tensor([[1, 2]])
        >>> linear_rlpr_loss(hidden, weight, labels, torch.full((1, 2), 0.25).log(), torch.tensor([0.5])).loss
        tensor(-0.5014)
    """
    head_options, loss_options = split_head_options(options)
    inputs = prepare(hidden, weight, labels, support=support, **head_options)
    if hidden.ndim != 3:
        raise ValueError(f"hidden must be [B, T, H], got {list(hidden.shape)}. Add a batch dimension.")
    check_alike("[B, T]", labels=labels, old_logprobs=(old_logprobs := beside(labels, old_logprobs)))
    objective = RLPRObjective(old_logprobs, advantages, inputs.mask, **loss_options)
    entropy, idle = objective.entropy_coef != 0, None
    if not (entropy or objective.kl_coef):  # then a token with no advantage gets no gradient
        inputs, on_host = locate_with(inputs, per_token(advantages, labels) == 0)
        idle = on_host[0].numpy().ravel() if on_host else None
    found = arguments_for(inputs, objective.loss, Units(lambda positions: positions, idle), entropy=entropy)
    output = objective.output(found.logprobs, found.entropy)
    return output._replace(loss=found.attach(output.loss))
