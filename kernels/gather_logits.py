"""The raw logits of K chosen ids a token, with no pass over the vocabulary.

One program takes one token and BLOCK_N of its ids, and forms their dot products in float32. It reads each of those
weight rows once, n × K × H elements in all, and nothing of that size is written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import tanh

_BLOCK_N, _BLOCK_K = 16, 256


@triton.jit(do_not_specialize=["count", "vocab_size", "start"], do_not_specialize_on_alignment=["ids", "bias"])
def _gather_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    hidden_size: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    tanh_scale: tl.tensor,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    id_blocks = tl.cdiv(count, BLOCK_N)
    row = (tl.program_id(0) // id_blocks).to(tl.int64)
    slots = tl.program_id(0) % id_blocks * BLOCK_N + tl.arange(0, BLOCK_N)
    columns = tl.load(ids + row * count + slots, slots < count, -1) - start
    here = (columns >= 0) & (columns < vocab_size)
    products = tl.zeros((BLOCK_N, BLOCK_K), tl.float32)
    for step in range(tl.cdiv(hidden_size, BLOCK_K)):
        k = step * BLOCK_K + tl.arange(0, BLOCK_K)[None, :]
        h = tl.load(hidden + row * hidden_size + k, k < hidden_size, 0.0)
        offsets = columns[:, None] * stride_v + k.to(tl.int64) * stride_h
        w = tl.load(weight + offsets, here[:, None] & (k < hidden_size), 0.0)
        products += h.to(tl.float32) * w.to(tl.float32)
    raw = tl.sum(products, 1)
    if bias is not None:
        raw += tl.load(bias + columns, here, 0.0)
    if tanh_scale is not None:
        raw = tanh(raw * tanh_scale)
    tl.store(out + row * count + slots, tl.where(here, raw, 0.0), slots < count)


def gather_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, ids: Tensor, *, start: int, tanh_scale: float | None
) -> Tensor:
    """`[n, K]`, for contiguous `hidden` and `ids`. An id outside the rows of `weight`, from `start` on, gives 0."""
    n, count = ids.shape
    out = ids.new_empty((n, count), dtype=torch.float32)
    _gather_logits[(n * -(-count // _BLOCK_N),)](
        hidden=hidden,
        weight=weight,
        bias=bias,
        ids=ids,
        out=out,
        count=count,
        vocab_size=weight.shape[0],
        start=start,
        hidden_size=weight.shape[1],
        stride_v=weight.stride(0),
        stride_h=weight.stride(1),
        tanh_scale=tanh_scale,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
        enable_fp_fusion=True,
    )
    return out
