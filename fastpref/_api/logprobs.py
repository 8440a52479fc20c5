"""Token and sequence log-probs from hidden states and a head, without the logits."""

from typing import Literal, Unpack

import torch
import torch.distributed as dist
from torch import Tensor

from fastpref._api.checked import check_offsets, checked_offsets
from fastpref._api.inputs import check_labels, prepare
from fastpref._api.options import HeadOptions
from fastpref._api.scores import locate_with, logprobs_of, scores_of, stats_of, top_of
from fastpref._common.checks import check_choice
from fastpref._common.types import TokenStats, TopLogprobs
from fastpref._engine.backends import BackendName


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
    backend: BackendName = "auto",
    support: Tensor | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    reduce_hidden_grad: bool = True,
) -> Tensor:
    """`log_softmax(logits)[label]` for each token. Labels are not shifted.

    The logits are `(hidden @ weight.T + bias) * logit_scale`, then `softcap * tanh(z / softcap)`, then `/ temperature`.
    The other fused functions take these options too, and call them the head options.

    Args:
        hidden: `[..., H]`, in bfloat16, float16, float32 or float64.
        weight: `[V, H]`. It may be a DTensor that is sharded on V.
        labels: `[...]`, each in `[0, V)` or equal to `ignore_index`.
        bias: `[V]`. An entry of −inf bans a token.
        ignore_index: the label of a position that is not scored. Its hidden state is never read.
        logit_scale: the model's own factor on its logits, above 0.
        softcap: the model's own bound on its logits, above 0.
        temperature: that of the sampler, above 0.
        workspace_mib: the most memory to use beyond a few values of size H for each token. More is faster for a
            trainable head.
        backend: `"triton"`, `"cpu"` for the native kernels, `"torch"` for plain PyTorch, or `"auto"` for the fastest.
        support: `[..., K]` ids, padded with −1, that the sampler could have drawn, such as its top k. The softmax is
            then over these alone, and costs K dot products a token. Each scored label must be in its support.
        process_group: the ranks that share the vocabulary. `weight` and `bias` are then this rank's consecutive rows,
            and every rank passes the same `hidden` and `labels`. Labels count from the start of the whole head.
        reduce_hidden_grad: whether to sum the gradient of `hidden` over the ranks that share the vocabulary. Pass False
            if `hidden` came from an all-gather whose backward pass sums it, as in sequence parallelism.

    Returns:
        `[...]` in float32 (float64 for float64 inputs), and 0 where the label is ignored.

    Example:
        >>> hidden, weight, labels = torch.zeros(2, 8), torch.randn(4, 8), torch.tensor([3, -100])
        >>> token_logprobs(hidden, weight, labels)
        tensor([-1.3863,  0.0000])
        >>> token_logprobs(hidden, weight, labels, support=torch.tensor([[0, 3], [-1, -1]]))
        tensor([-0.6931,  0.0000])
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
        support=support,
        process_group=process_group,
        reduce_hidden_grad=reduce_hidden_grad,
    )
    return logprobs_of(inputs)


def token_stats(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    support: Tensor | None = None,
    entropy_grad: bool = False,
    **options: Unpack[HeadOptions],
) -> TokenStats:
    """`token_logprobs`, and four statistics of each token's distribution from the same pass. Labels are not shifted.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`.
        labels: `[...]`.
        support: `[..., K]`, as in `token_logprobs`. The statistics stay those of the whole vocabulary.
        entropy_grad: a hint that the loss will differentiate the entropy, which saves a frozen head one or two matmuls.
            The entropy is differentiable either way.
        options: the head options of `token_logprobs`.

    Returns:
        `TokenStats` of `[...]` tensors.

    Example:
        >>> token_stats(torch.zeros(1, 8), torch.randn(4, 8), torch.tensor([3])).entropy
        tensor([1.3863])
    """
    return stats_of(prepare(hidden, weight, labels, support=support, **options), entropy_grad=entropy_grad)


def gather_logprobs(hidden: Tensor, weight: Tensor, ids: Tensor, **options: Unpack[HeadOptions]) -> Tensor:
    """`log_softmax(logits).gather(-1, ids)`: the log-probs of K ids a position, for the price of one. No id is shifted.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`.
        ids: `[..., K]`, each in `[0, V)`, or −1 or `ignore_index` for padding. An id may repeat. A position that has
            only padding is not scored.
        options: the head options of `token_logprobs`.

    Returns:
        `[..., K]` in float32 (float64 for float64 inputs), and 0 with no gradient at padding.

    Example:
        >>> gather_logprobs(torch.zeros(1, 8), torch.randn(4, 8), torch.tensor([[3, 0, -1]]))
        tensor([[-1.3863, -1.3863,  0.0000]])
    """
    check_labels(ids, "ids")
    if ids.ndim == 0 or (isinstance(hidden, Tensor) and ids.shape[:-1] != hidden.shape[:-1]):
        raise ValueError(f"ids must be [..., K] for hidden [..., H], got {list(ids.shape)} and {list(hidden.shape)}.")
    # Each position's first id serves as its label.
    ignore_index, ids = options.get("ignore_index", -100), ids.long()
    ids = ids.masked_fill(ids == ignore_index, -1)
    padded = torch.nn.functional.pad(ids, (0, 1), value=-1)
    first = padded.gather(-1, (padded != -1).byte().argmax(-1, keepdim=True)).squeeze(-1)
    inputs = prepare(hidden, weight, first.masked_fill(first == -1, ignore_index), support=None, **options)
    id_logprobs = scores_of(inputs, ids=ids)[1]
    assert id_logprobs is not None
    return id_logprobs.contiguous()


def topk_logprobs(
    hidden: Tensor, weight: Tensor, k: int, *, mask: Tensor | None = None, **options: Unpack[HeadOptions]
) -> TopLogprobs:
    """`log_softmax(logits).topk(k)`, found inside the scan. Ties go to the lower id, and there is no gradient.

    `gather_logprobs` gives the differentiable log-probs of the same ids, under this head or another.

    Args:
        hidden: `[..., H]`.
        weight: `[V, H]`.
        k: from 1 to 128, and at most V.
        mask: `[...]`, false or 0 at the positions to skip. Their hidden states are never read.
        options: the head options of `token_logprobs`.

    Returns:
        `TopLogprobs` of `[..., k]` tensors.

    Example:
        >>> topk_logprobs(torch.ones(1), torch.tensor([[0.0], [2.0], [0.0]]), 2)
        TopLogprobs(logprobs=tensor([-0.2395, -2.2395]), ids=tensor([1, 0]))
    """
    if not isinstance(hidden, Tensor):
        raise TypeError(f"hidden must be a tensor, got {type(hidden).__name__}.")
    labels = torch.zeros(hidden.shape[:-1], dtype=torch.int64, device=hidden.device)
    if mask is not None:
        if not isinstance(mask, Tensor):
            raise TypeError(f"mask must be a tensor, got {type(mask).__name__}.")
        if mask.shape != labels.shape or mask.device != hidden.device:
            raise ValueError(
                f"mask must have shape {list(labels.shape)} and be on {hidden.device}, to match hidden, got "
                f"{list(mask.shape)} on {mask.device}."
            )
        labels = labels.masked_fill(mask == 0, -100)
    options["ignore_index"] = -100
    return top_of(prepare(hidden, weight, labels, support=None, **options), k)


def sequence_logprobs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    reduction: Literal["sum", "mean"] = "sum",
    cu_seqlens: Tensor | None = None,
    support: Tensor | None = None,
    **options: Unpack[HeadOptions],
) -> Tensor:
    """The sum or mean of `token_logprobs` over each sequence's scored tokens, and 0 if it has none.

    Args:
        hidden: `[..., T, H]`.
        weight: `[V, H]`.
        labels: `[..., T]`. They are not shifted.
        reduction: `"sum"` or `"mean"`.
        cu_seqlens: for packed labels of `[T]` or `[1, T]`, the S + 1 offsets from 0 to T that bound the sequences.
        support: `[..., T, K]`, as in `token_logprobs`.
        options: the head options of `token_logprobs`.

    Returns:
        `[...]`, or `[S]` with `cu_seqlens`.

    Example:
        >>> hidden, labels = torch.zeros(3, 8), torch.tensor([0, 1, 2])
        >>> sequence_logprobs(hidden, torch.randn(4, 8), labels, cu_seqlens=torch.tensor([0, 2, 3]))
        tensor([-2.7726, -1.3863])
    """
    check_choice("reduction", reduction, ("sum", "mean"))
    inputs, offsets = prepare(hidden, weight, labels, support=support, **options), None
    if labels.ndim == 0:
        raise ValueError("sequence_logprobs needs labels with a sequence dimension. Use token_logprobs for one token.")
    if cu_seqlens is not None:
        _check_packed(labels, cu_seqlens)
        inputs, on_host = locate_with(inputs, cu_seqlens)
        if on_host:
            check_offsets(on_host[0], labels.numel())
        else:
            cu_seqlens = checked_offsets(cu_seqlens, labels.numel())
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
