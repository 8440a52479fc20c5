"""Attention over a packed batch's segments, by PyTorch's kernels. Causality aligns to each segment's lower right."""

import inspect

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from fastpref.hf._packing.batch import PackedBatch

# Later releases ask for the flag. In 2.11, FlashAttention takes grouped heads without it.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attend(
    batch: PackedBatch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    """`[N, heads, depth]` each, in and out. A query sees at most `window` keys, its own included."""
    device, layout = query.device, batch._on(query.device)
    if torch.is_autocast_enabled(device.type):
        query, key, value = (x.to(torch.get_autocast_dtype(device.type)) for x in (query, key, value))
    if len(layout.keys) > len(key):
        key, value = key.index_select(0, layout.keys), value.index_select(0, layout.keys)
    queries, keys = zip(*batch._segments, strict=True)
    if softcap is None and dropout == 0 and _has_flash(query, value):
        sizes = layout.query_offsets, layout.key_offsets, max(queries), max(keys)
        left = -1 if window is None or window >= max(keys) else window - 1
        return varlen_attn(query, key, value, *sizes, scale=scale, window_size=(left, 0), **_GROUPED)  # type: ignore
    segments = zip(query.split(queries), key.split(keys), value.split(keys), strict=True)
    return torch.cat([_one_segment(*tensors, scale, window, softcap, dropout) for tensors in segments])


def _has_flash(query: Tensor, value: Tensor) -> bool:
    depth = query.shape[-1]
    suits = (
        query.dtype in (torch.bfloat16, torch.float16) and depth == value.shape[-1] and depth % 8 == 0 and depth <= 256
    )
    return suits and query.is_cuda and torch.cuda.get_device_capability(query.device) >= (8, 0)


def _one_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    dropout: float,
) -> Tensor:
    seen, before = None, len(key) - len(query)
    if before or window is not None or softcap is not None:
        seen = query.new_ones((len(query), len(key)), dtype=torch.bool).tril(before)
        seen = seen if window is None else seen.triu(before - window + 1)
    sharers = query.shape[1] // key.shape[1]
    q, k, v = (x.transpose(0, 1)[None] for x in (query, *(x.repeat_interleave(sharers, 1) for x in (key, value))))
    if softcap is None:
        return scaled_dot_product_attention(q, k, v, seen, dropout, seen is None, scale=scale)[0].transpose(0, 1)
    assert seen is not None
    scores = softcap * torch.tanh(q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale) / softcap)
    weights = scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
    return (torch.nn.functional.dropout(weights, dropout) @ v)[0].transpose(0, 1)
