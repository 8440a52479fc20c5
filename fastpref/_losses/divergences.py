"""f-DPO (Wang et al., 2023, arXiv:2309.16240): a pair's loss as a function of f(h_c) − f(h_r).

Forward KL and the α-divergence have f(h) = (e^(rate·h) − 1) / rate, which leaves float32 at log-ratios that long
completions do reach. The loss often does not: a well-ranked pair's is 0. So these two are computed in float64.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fastpref._losses.common import logistic
from fastpref._losses.dpo_formulas import gap
from fastpref._losses.options import FDivergence

_MAX_EXPONENT = 680  # float64 ends at e^709, and the formulas need room for their factors


def divergence_losses(
    loss_of: Callable[[Tensor], Tensor],
    ratios: Tensor,
    lengths: Tensor | None,
    f: FDivergence,
    alpha: float,
    *,
    check_range: bool,
) -> Tensor:
    """`loss_of(f(h_c) − f(h_r))`, from `[2, B]` log-ratios. With `lengths`, each f is first divided by its own."""

    def difference(scores: Tensor) -> Tensor:
        return gap(scores if lengths is None else scores / lengths)

    if f == "js_divergence":
        return loss_of(difference(math.log(2) - logistic(ratios)))
    rate = {"reverse_kl": 0, "forward_kl": -1, "alpha_divergence": alpha - 1}[f]
    if rate == 0:
        return loss_of(difference(ratios))

    # Past the limit, both exponents are lowered alike. The difference keeps its sign and is still so large that a loss
    # which levels off has reached its limit.
    exponents = (rate * ratios.double()).clamp(max=1e9)
    largest = exponents.detach().amax(0)
    powers = (exponents - (largest - _MAX_EXPONENT).clamp(min=0)).exp()
    d = difference((powers - 1) / rate)  # not expm1, whose derivative rounds to 0 below e^−37
    wide = loss_of(d)
    losses = wide.to(ratios.dtype)
    if not check_range:
        return losses
    with torch.no_grad():
        step = 1e-6 * (1 + d.abs())
        slope = (loss_of(d + step) - wide).abs() / step
        log_gradient = slope.log() + largest.masked_fill(largest > _MAX_EXPONENT, math.inf)  # since f′ = e^(rate·h)
        overflows = losses.isinf() | (log_gradient > math.log(torch.finfo(ratios.dtype).max))
        zero = _refuse_overflow(overflows, ratios.detach(), f)
    return losses + zero


@torch.library.custom_op("fastpref::refuse_overflow", mutates_args=())
def _refuse_overflow(overflows: Tensor, ratios: Tensor, f: str) -> Tensor:
    """An operator, so that its error survives `torch.compile`. That also drops it unless its result, 0, is used."""
    if overflows.any():
        pair = int(overflows.nonzero()[0])
        chosen, rejected = ratios[:, pair].tolist()
        raise ValueError(
            f"With f_divergence={f!r}, the loss or the gradient of pair {pair} is too large for {ratios.dtype}: its "
            f"log-ratios to the reference are {chosen:.6g} and {rejected:.6g}. Keep the policy nearer the reference, "
            "or use 'reverse_kl' or 'js_divergence', which do not grow exponentially."
        )
    return ratios.new_zeros(())


_refuse_overflow.register_fake(lambda overflows, ratios, f: ratios.new_empty(()))
