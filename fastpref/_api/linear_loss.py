"""Any loss of the token log-probs, from hidden states."""

from collections.abc import Callable
from typing import Unpack

from torch import Tensor

from fastpref._api.inputs import prepare
from fastpref._api.options import HeadOptions
from fastpref._api.scores import loss_of
from fastpref._common.types import LinearLossOutput


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss_fn: Callable[..., Tensor],
    *,
    units: Tensor | None = None,
    entropy: bool = False,
    support: Tensor | None = None,
    **options: Unpack[HeadOptions],
) -> LinearLossOutput:
    """`loss_fn(token_logprobs(...))`, with no logit computed twice, however little of them the workspace holds.

    The value and every gradient are those of the plain composition, including the gradients of any parameters that
    `loss_fn` uses. docs/objectives.md has GSPO, CISPO and other recipes.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`.
        labels: `[...]`. They are not shifted.
        loss_fn: takes the log-probs, which have the shape of `labels` and are 0 where it is ignored, and returns a
            scalar. It may be called several times, with stand-ins for tokens that are not scored yet, so it must not
            update any state or communicate with other ranks. The last call has the real values.
        units: integers that broadcast to `labels`. Tokens whose gradients depend on each other share a number, such as
            both rows of a pair. By default each sequence, along the last dimension, is a unit. It is a hint for speed:
            a loss that couples its units is detected, and costs one more matmul.
        entropy: whether to call `loss_fn(logprobs, entropy)`.
        support: `[..., K]`, as in `token_logprobs`. The entropy stays that of the whole vocabulary.
        options: the head options of `token_logprobs`.

    Returns:
        The loss, the log-probs, and the entropy or None.

    Example:
        >>> import torch
        >>> hidden, weight, labels = torch.zeros(2, 3, 8), torch.randn(4, 8), torch.randint(4, (2, 3))
        >>> linear_loss(hidden, weight, labels, lambda logprobs: -logprobs.mean()).loss
        tensor(1.3863)
    """
    return loss_of(prepare(hidden, weight, labels, support=support, **options), loss_fn, units=units, entropy=entropy)
