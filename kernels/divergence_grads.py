"""What follows from the store of `scan_both` with no matmul: the gradient of the logits, and JSD's value.

One program takes BLOCK_M rows and one step of columns at a time. In bfloat16 it reads 4 bytes an element, and for the
gradient writes 2. A row of `state` begins with top, ref_top, log_total and log_ratio.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import NEAR, expm1_near_0, log, narrow
from fastpref.kernels.operands import ANCHORED, STEP, Operands, Store
from fastpref.kernels.settings import chip_of

_BLOCK_M = 16
_STEPS = 16  # that one program sums for JSD


@triton.jit
def _logprobs(
    levels: tl.tensor,
    gaps: tl.tensor,
    anchors: tl.tensor,
    fields: tl.tensor,
    stored_rows: tl.tensor,
    live: tl.tensor,
    KIND: tl.constexpr,
    ROW: tl.constexpr,
    ANCHOR_ROW: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """log p, log q and their difference δ, as `[rows, STEP // ANCHORED, ANCHORED]`. The reverse KL has no log q."""
    offsets = stored_rows * ROW + _lanes()
    level, gap = tl.load(levels + offsets, live, 0.0).to(tl.float32), tl.load(gaps + offsets, live, 0.0).to(tl.float32)
    pair = anchors + stored_rows * ANCHOR_ROW + 2 * tl.arange(0, STEP // ANCHORED)[None, :, None]
    x = tl.load(pair, live, 0.0) - tl.load(fields, live, 0.0)
    y = tl.load(pair + 1, live, 0.0) - tl.load(fields + 1, live, 0.0)
    log_total, log_ratio = tl.load(fields + 2, live, 0.0), tl.load(fields + 3, live, 0.0)
    log_p = (level if KIND == "reverse_kl" else level + tl.minimum(gap, 0.0)) + (x - log_total)
    return log_p, level - tl.maximum(gap, 0.0) + (y - (log_total - log_ratio)), gap + (x - y - log_ratio)


@triton.jit
def _lanes() -> tl.tensor:
    return tl.arange(0, STEP // ANCHORED)[None, :, None] * ANCHORED + tl.arange(0, ANCHORED)[None, None, :]


@triton.jit
def _ratio(lag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The smaller probability over the larger, from the logarithm of that, and the same less 1."""
    ratio = tl.exp(lag)
    return ratio, tl.where(lag > -NEAR, expm1_near_0(lag), ratio - 1.0)


@triton.jit
def _mixture_terms(
    log_p: tl.tensor, log_q: tl.tensor, gap: tl.tensor, beta: tl.tensor, rest: tl.tensor, FAST_LOG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The terms of JSD, p · log(p / m), and p, where m = beta · q + rest · p."""
    larger, lag = tl.exp(tl.maximum(log_p, log_q)), -tl.abs(gap)
    ratio, less_1 = _ratio(lag)
    share = tl.where(gap > 0, beta, rest)  # of the smaller one
    s, mixture = share * less_1, tl.where(gap > 0, rest, beta) + share * ratio  # m / larger is both 1 + s and this
    series = s + s * s * (-1 / 2 + s * (1 / 3 + s * (-1 / 4 + s * (1 / 5 - s * (1 / 6)))))
    log_mixture = tl.where(s > -NEAR, series, log(mixture, FAST_LOG))
    p = tl.where(gap > 0, larger, larger * ratio)
    return larger * (share * ratio * lag - mixture * log_mixture), p * (tl.minimum(gap, 0.0) - log_mixture), p


@triton.jit(do_not_specialize=["n", "steps", "step_rows"], do_not_specialize_on_alignment=["state"])
def _mixture_sums(
    levels: tl.tensor,
    gaps: tl.tensor,
    anchors: tl.tensor,
    state: tl.tensor,
    partials: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    step_rows: tl.tensor,
    beta: tl.tensor,
    rest: tl.tensor,
    FIELDS: tl.constexpr,
    ROW: tl.constexpr,
    ANCHOR_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    STEPS: tl.constexpr,
    FAST_LOG: tl.constexpr,
) -> None:
    blocks = tl.cdiv(n, BLOCK_M)
    split, own = tl.program_id(0) // blocks, (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = own[:, None, None]
    zeros = tl.zeros((BLOCK_M, STEP // ANCHORED, ANCHORED), tl.float32)
    value, mean, mass = zeros, zeros, zeros
    for step in range(split * STEPS, tl.minimum(split * STEPS + STEPS, steps)):
        log_p, log_q, gap = _logprobs(
            levels, gaps, anchors, state + rows * FIELDS, rows + step * step_rows.to(tl.int64), rows < n,
            "jsd", ROW, ANCHOR_ROW,
        )  # fmt: skip
        terms = _mixture_terms(log_p, log_q, gap, beta, rest, FAST_LOG)
        value, mean, mass = value + terms[0], mean + terms[1], mass + terms[2]
    slot = partials + (split.to(tl.int64) * n + own) * 3
    tl.store(slot, tl.sum(tl.sum(value, 2), 1), own < n)
    tl.store(slot + 1, tl.sum(tl.sum(mean, 2), 1), own < n)
    tl.store(slot + 2, tl.sum(tl.sum(mass, 2), 1), own < n)


@triton.jit(do_not_specialize=["n", "start", "step_rows"], do_not_specialize_on_alignment=["labels", "state", "terms"])
def _divergence_grads(
    levels: tl.tensor,
    gaps: tl.tensor,
    anchors: tl.tensor,
    state: tl.tensor,
    terms: tl.tensor,
    labels: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    start: tl.tensor,
    step_rows: tl.tensor,
    out_stride: tl.tensor,
    cap_scale: tl.tensor,
    beta: tl.tensor,
    rest: tl.tensor,
    KIND: tl.constexpr,
    FIELDS: tl.constexpr,
    ROW: tl.constexpr,
    ANCHOR_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    FAST_LOG: tl.constexpr,
) -> None:
    blocks = tl.cdiv(n, BLOCK_M)
    step = tl.program_id(0) // blocks
    rows = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None, None]
    live, fields, own = rows < n, state + rows * FIELDS, terms + rows * 4
    log_p, log_q, gap = _logprobs(
        levels, gaps, anchors, fields, rows + step * step_rows.to(tl.int64), live, KIND, ROW, ANCHOR_ROW
    )
    if KIND == "jsd":
        _, direction, p = _mixture_terms(log_p, log_q, gap, beta, rest, FAST_LOG)
    elif KIND == "forward_kl":
        larger = tl.exp(tl.maximum(log_p, log_q))
        ratio, less_1 = _ratio(-tl.abs(gap))
        direction, p = larger * tl.where(gap > 0, -less_1, less_1), tl.where(gap > 0, larger, larger * ratio)
    else:
        p = tl.exp(log_p)
        direction = p * gap
    a, b, w = tl.load(own, live, 0.0), tl.load(own + 1, live, 0.0), tl.load(own + 2, live, 0.0)
    grad = p * a + (p * log_p) * b + direction * w
    if cap_scale is not None:
        raw = tl.clamp((log_p + tl.load(fields + 2, live, 0.0) + tl.load(fields, live, 0.0)) * cap_scale, -1.0, 1.0)
        grad -= grad * raw * raw
    columns = step * STEP + _lanes()
    grad = tl.where(columns == tl.load(labels + rows, live, -1).to(tl.int32) - start, tl.load(own + 3, live, 0.0), grad)
    tl.store(out + rows * out_stride + columns, narrow(grad, out.dtype.element_ty), live)


def mixture_sums(store: Store, state: Tensor, beta: float) -> Tensor:
    """`[n, 3]`: over the stored columns, the sums of JSD's terms, of p · log(p / m), and of p."""
    steps, n, _ = store.levels.shape
    partials = state.new_empty((-(-steps // _STEPS), n, 3))
    _mixture_sums[(len(partials) * -(-n // _BLOCK_M),)](
        **_shared(store, state, beta), partials=partials, steps=steps, STEPS=_STEPS
    )
    return partials.sum(0)


def divergence_grads(
    policy: Operands, store: Store, state: Tensor, terms: Tensor, out: Tensor, kind: str, beta: float
) -> None:
    """Fill whole steps of `out` with p · (a + b · log p) + w · ψ, and c in the label's column.

    `terms` is `[n, 4]` of (a, b, w, c). ψ is p · δ, p − q or p · log(p / m), by `kind`. A softcap multiplies all
    but c by 1 − raw².
    """
    steps, n, _ = store.levels.shape
    _divergence_grads[(steps * -(-n // _BLOCK_M),)](
        **_shared(store, state, beta),
        terms=terms,
        labels=policy.labels,
        out=out,
        start=policy.start,
        out_stride=out.stride(0),
        cap_scale=None if policy.tanh_scale is None else 1 / policy.out_scale,
        KIND=kind,
    )


def _shared(store: Store, state: Tensor, beta: float) -> dict[str, object]:
    return Store.arguments(store) | {
        "state": state,
        "n": len(state),
        "beta": beta,
        "rest": 1 - beta,
        "FIELDS": state.stride(0),
        "BLOCK_M": _BLOCK_M,
        "FAST_LOG": chip_of(state.device).is_nvidia and store.levels.dtype == torch.float16,
        "num_warps": 8,
        "enable_fp_fusion": True,
    }
