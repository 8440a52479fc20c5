"""From a finished state to each token's statistics, and to the terms of its gradient.

One program takes BLOCK_M tokens, and moves a few dozen bytes for each. The arithmetic is slight: these kernels exist
because PyTorch would need 25 launches for either.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import at_least_masked, log1p
from fastpref.kernels.operands import StateLayout

_BLOCK_M = 128


@triton.jit
def _label_and_mean(
    fields: tl.tensor, live: tl.tensor, out_scale: tl.tensor, STATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The label's e and its logarithm x, the other columns' Σ e, and μ = Σ p · x over all of them."""
    x = at_least_masked(
        (tl.load(fields + STATE.label, live, 0.0) - tl.load(fields + STATE.shift, live, 0.0)) * out_scale
    )
    own, others = tl.exp(x), tl.load(fields + STATE.sumexp_others, live, 0.0)
    return own, x, others, (tl.load(fields + STATE.moment, live, 0.0) * out_scale + own * x) / (others + own)


@triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=["index", "entropy", "others"])
def _write_stats(
    state: tl.tensor,
    index: tl.tensor,
    entropy: tl.tensor,
    others: tl.tensor,
    n: tl.tensor,
    out_scale: tl.tensor,
    mean_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live, fields = rows < n, state + rows * STATE.size
    targets = rows if index is None else tl.load(index + rows, live, 0)
    own, _, sumexp_others, mean = _label_and_mean(fields, live, out_scale, STATE)
    log_total = log1p(sumexp_others + (own - 1.0))
    is_top1 = tl.load(fields + STATE.label, live, 0.0) >= tl.load(fields + STATE.row_max, live, 0.0)
    is_top1 &= sumexp_others >= 0  # a maximum skips NaN, and the sum does not
    log_squares = log1p(tl.load(fields + STATE.squares, live, 0.0) + (own * own - 1.0))
    tl.store(entropy + targets, log_total - mean, live)
    tl.store(others + targets * 3, is_top1.to(tl.float32), live)
    tl.store(others + targets * 3 + 1, tl.load(fields + STATE.raw_sum, live, 0.0) * mean_scale, live)
    tl.store(others + targets * 3 + 2, log_squares - 2.0 * log_total, live)


def write_stats(
    state: Tensor,
    layout: StateLayout,
    index: Tensor | None,
    entropy: Tensor,
    others: Tensor,
    *,
    out_scale: float,
    vocab_size: int,
) -> None:
    """Write to the rows `index` of contiguous outputs. `others` has is_top1, mean_logit and log_sum_sq_probs."""
    _write_stats[(-(-len(state) // _BLOCK_M),)](
        state=state,
        index=index,
        entropy=entropy,
        others=others,
        n=len(state),
        out_scale=out_scale,
        mean_scale=out_scale / vocab_size,
        STATE=layout,
        BLOCK_M=_BLOCK_M,
        enable_fp_fusion=True,
    )


@triton.jit(
    do_not_specialize=["n", "logprobs_stride", "entropy_stride"],
    do_not_specialize_on_alignment=["grad_logprobs", "grad_entropy"],
)
def _gradient_terms(
    state: tl.tensor,
    grad_logprobs: tl.tensor,
    grad_entropy: tl.tensor,
    terms: tl.tensor,
    n: tl.tensor,
    logprobs_stride: tl.tensor,
    entropy_stride: tl.tensor,
    out_scale: tl.tensor,
    grad_scale: tl.tensor,
    STATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = rows < n
    own, x, sumexp_others, mean = _label_and_mean(state + rows * STATE.size, live, out_scale, STATE)
    grad = tl.load(grad_logprobs + rows * logprobs_stride, live, 0.0)
    a, b, c = -grad, tl.zeros_like(grad), grad * sumexp_others
    if grad_entropy is not None:
        grad = tl.load(grad_entropy + rows * entropy_stride, live, 0.0)
        a, b, c = a + grad * mean, -grad * out_scale, c + grad * own * (mean - x)
    share = grad_scale / (sumexp_others + own)
    tl.store(terms + rows * 3, a * share, live)
    tl.store(terms + rows * 3 + 1, b * share, live)
    tl.store(terms + rows * 3 + 2, c * share, live)


def gradient_terms(
    state: Tensor,
    layout: StateLayout,
    grad_logprobs: Tensor,
    grad_entropy: Tensor | None,
    *,
    out_scale: float,
    grad_scale: float,
) -> Tensor:
    """`[n, 3]` of (a, b, c): a logit's gradient is e · (a + b · (raw − shift)), and c in the label's column."""
    terms = state.new_empty((len(state), 3))
    _gradient_terms[(-(-len(state) // _BLOCK_M),)](
        state=state,
        grad_logprobs=grad_logprobs,
        grad_entropy=grad_entropy,
        terms=terms,
        n=len(state),
        logprobs_stride=grad_logprobs.stride(0),
        entropy_stride=0 if grad_entropy is None else grad_entropy.stride(0),
        out_scale=out_scale,
        grad_scale=grad_scale,
        STATE=layout,
        BLOCK_M=_BLOCK_M,
        enable_fp_fusion=True,
    )
    return terms
