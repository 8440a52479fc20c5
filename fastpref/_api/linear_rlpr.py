"""RLPR's loss, from hidden states."""

from typing import Any

from torch import Tensor

from fastpref._api.inputs import locate, prepare
from fastpref._api.options import split_head_options
from fastpref._autograd import single_pass
from fastpref._autograd.schedule import logprobs_of, stats_of
from fastpref._losses.common import check_alike
from fastpref._losses.rlpr import ENTROPY_COEF, RLPROutput, per_token, rlpr_loss


def linear_rlpr_loss(
    hidden: Tensor, weight: Tensor, labels: Tensor, old_logprobs: Tensor, advantages: Tensor, **options: Any
) -> RLPROutput:
    """`rlpr_loss` of `token_stats`, with the options of both. The mask is where `labels` is not ignored.

    `hidden` is `[B, T, H]`. `labels` and `old_logprobs` are `[B, T]`, and are not shifted here. Give the `temperature`
    that the responses were sampled at. With `entropy_coef=0` no entropy is computed, which saves up to one matmul in
    four.

    Example:
        >>> import torch
        >>> hidden, weight, labels = torch.zeros(1, 2, 8), torch.randn(4, 8), torch.tensor([[1, 2]])
        >>> linear_rlpr_loss(hidden, weight, labels, torch.full((1, 2), 0.25).log(), torch.tensor([0.5])).loss
        tensor(-0.5014)
    """
    head_options, loss_options = split_head_options(options)
    inputs = prepare(hidden, weight, labels, **head_options)
    if hidden.ndim != 3:
        raise ValueError(f"hidden must be [B, T, H], got {list(hidden.shape)}. Add a batch dimension.")
    check_alike("[B, T]", labels=labels, old_logprobs=old_logprobs)
    advantages, mask = per_token(advantages, labels), inputs.mask

    def evaluate(logprobs: Tensor, entropy: Tensor | None = None) -> RLPROutput:
        return rlpr_loss(logprobs, old_logprobs, advantages, mask, entropy=entropy, **loss_options)

    if loss_options.get("entropy_coef", ENTROPY_COEF) != 0:
        return evaluate(*stats_of(inputs, entropy_gradient=True)[:2])
    # Without a KL term, a token with no advantage gets no gradient, and needs only to be scored.
    inputs, idle = locate(inputs, *([] if loss_options.get("kl_coef") else [advantages.reshape(-1) == 0]))
    plan = single_pass.plan(inputs, lambda positions: positions, idle[0].numpy() if idle else None)
    if plan is None:
        return evaluate(logprobs_of(inputs))
    logprobs, tap = single_pass.single_pass(inputs, plan, lambda logprobs: evaluate(logprobs).loss)
    output = evaluate(logprobs.detach())
    return output._replace(loss=output.loss + tap)
