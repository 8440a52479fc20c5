"""Token and sequence log-probs from hidden states and a head, without the logits."""

from typing import Unpack

import torch
from torch import Tensor

from fastpref._api.inputs import locate, prepare
from fastpref._api.options import HeadOptions
from fastpref._autograd.schedule import logprobs_of, stats_of
from fastpref._common.checks import check_choice
from fastpref._common.types import TokenStats


def token_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    workspace_mib: float = 640,
    backend: str = "auto",
) -> Tensor:
    """`log_softmax(logits)[label]` for each token. Labels are not shifted.

    The logits are `(hidden @ weight.T + bias) * logit_scale`, then `softcap * tanh(z / softcap)`, then `/ temperature`.

    Args:
        hidden: `[..., H]`, in bfloat16, float16, float32 or float64.
        weight: `[V, H]`. It may be a DTensor that is sharded on V.
        labels: `[...]`, each in `[0, V)` or equal to `ignore_index`.
        workspace_mib: the most memory to use beyond a few values of size H for each token. More is faster for a
            trainable head.
        backend: `"triton"`, `"torch"`, or `"auto"`, which takes Triton on a GPU that it supports.

    Returns:
        `[...]` in float32 (float64 for float64 inputs), and 0 where the label is ignored.

    Example:
        >>> token_logprobs(torch.zeros(2, 8), torch.randn(4, 8), torch.tensor([3, -100]))
        tensor([-1.3863,  0.0000])
    """
    inputs = prepare(
        hidden,
        weight,
        labels,
        bias=bias,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        workspace_mib=workspace_mib,
        backend=backend,
    )
    return logprobs_of(inputs)


def token_stats(hidden: Tensor, weight: Tensor, labels: Tensor, **options: Unpack[HeadOptions]) -> TokenStats:
    """`token_logprobs`, with its options, and four statistics of each token's distribution from the same pass.

    The entropy is differentiable. Only when it receives a gradient does backward have to recompute all the logits.

    Example:
        >>> token_stats(torch.zeros(1, 8), torch.randn(4, 8), torch.tensor([3])).entropy
        tensor([1.3863])
    """
    return stats_of(prepare(hidden, weight, labels, **options))


def sequence_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    reduction: str = "sum",
    cu_seqlens: Tensor | None = None,
    **options: Unpack[HeadOptions],
) -> Tensor:
    """The `"sum"` or `"mean"` of `token_logprobs` over each sequence's scored tokens, and 0 if it has none.

    Sequences lie along the last dimension of `labels`. For packed input, `[T]` or `[1, T]`, give `cu_seqlens`: the
    S + 1 offsets from 0 to T at which they begin and end. The result is then `[S]`. Labels are not shifted.

    Example:
        >>> hidden, labels = torch.zeros(3, 8), torch.tensor([0, 1, 2])
        >>> sequence_logprobs(hidden, torch.randn(4, 8), labels, cu_seqlens=torch.tensor([0, 2, 3]))
        tensor([-2.7726, -1.3863])
    """
    check_choice("reduction", reduction, ("sum", "mean"))
    inputs, offsets = prepare(hidden, weight, labels, **options), None
    if labels.ndim == 0:
        raise ValueError("sequence_logprobs needs labels with a sequence dimension. Use token_logprobs for one token.")
    if cu_seqlens is not None:
        _check_packed(labels, cu_seqlens)
        if torch.compiler.is_compiling():
            cu_seqlens = _checked_offsets(cu_seqlens, labels.numel())
        else:
            inputs, (on_host,) = locate(inputs, cu_seqlens)
            _check_offsets(on_host, labels.numel())
        offsets = cu_seqlens.to(labels.device, torch.int64, non_blocking=labels.is_cuda)

    def per_sequence(values: Tensor) -> Tensor:
        if offsets is None:
            return values.sum(-1)
        return torch.segment_reduce(values.flatten().double(), "sum", offsets=offsets, unsafe=True).to(values.dtype)

    sums = per_sequence(logprobs_of(inputs))
    return sums if reduction == "sum" else sums / per_sequence(inputs.mask.to(sums.dtype)).clamp(min=1)


def _check_packed(labels: Tensor, cu_seqlens: Tensor) -> None:
    if not isinstance(cu_seqlens, Tensor) or cu_seqlens.dtype not in (torch.int32, torch.int64):
        raise TypeError("cu_seqlens must be an int32 or int64 tensor of offsets.")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must be [S + 1] for S ≥ 1 sequences, got shape {list(cu_seqlens.shape)}.")
    if labels.numel() != labels.shape[-1]:
        raise ValueError(f"With cu_seqlens, labels must be [T] or [1, T], got {list(labels.shape)}. Flatten the batch.")


def _check_offsets(offsets: Tensor, tokens: int) -> None:
    if offsets[0] != 0 or offsets[-1] != tokens or (offsets.diff() < 0).any():
        raise ValueError(
            f"cu_seqlens must rise from 0 to the token count, {tokens}, got {offsets}. It holds offsets, not lengths."
        )


@torch.library.custom_op("fastpref::checked_offsets", mutates_args=())
def _checked_offsets(offsets: Tensor, tokens: int) -> Tensor:
    _check_offsets(offsets.cpu(), tokens)
    return offsets.clone()


_checked_offsets.register_fake(lambda offsets, tokens: offsets.clone())
