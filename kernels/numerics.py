"""Arithmetic shared by the kernels, written so that Triton's interpreter gives the results that a GPU does."""

import triton
import triton.language as tl

from fastpref.kernels import settings

_INTERPRETED = tl.constexpr(settings.INTERPRETED)
_LN2 = tl.constexpr(0.6931471805599453)
LOG2E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(-1e30)
"""The raw logit of a column that does not count. It is finite, so that e · raw is 0 and not NaN."""
COARSE = tl.constexpr(1024.0)
"""float32 rounds a larger logit too far for the rounded value to anchor its exponential."""
NEAR = tl.constexpr(1 / 8)
"""Within this of 0, a series takes the place of a difference that would cancel."""


@triton.jit
def multiply(hidden: tl.tensor, weight: tl.tensor, product: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`product + hidden @ weight.T`, in the product's dtype."""
    if _INTERPRETED or product.dtype == tl.float64:  # the interpreter has no bfloat16 arithmetic
        hidden, weight = hidden.to(product.dtype), weight.to(product.dtype)
    return tl.dot(hidden, weight.T, product, input_precision=PRECISION, out_dtype=product.dtype)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest value of `DTYPE`."""
    if _INTERPRETED and tl.bfloat16 == DTYPE:  # the interpreter truncates, so round the bits first
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """A rational minimax fit, within 1.3e-8 before rounding. The tanh instruction's 5e-4 is 0.015 in a logit."""
    x = tl.clamp(x, -10.0, 10.0, propagate_nan=tl.PropagateNan.ALL)
    s = x * x
    numerator = (((1.43330313e-08 * s + 2.12993896e-05) * s + 0.00353707888) * s + 0.134158597) * s + 1.0
    denominator = (((8.17189115e-07 * s + 0.000335377291) * s + 0.0260344923) * s + 0.46749186) * s + 1.0
    root = tl.rsqrt(denominator)  # one instruction; a division needs five, as it guards its range
    # The fit passes 1 near x = 9, so a saturated logit is exactly ±1 and has no gradient.
    return tl.clamp(x * numerator * root * root, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_least_masked(x: tl.tensor) -> tl.tensor:
    """Raise −inf to MASKED, and keep NaN."""
    return tl.where(x < MASKED, MASKED, x)


@triton.jit
def log(x: tl.tensor, FAST: tl.constexpr) -> tl.tensor:
    """FAST takes NVIDIA's one instruction, which is within 2 units in the last place, or 2e-7 near x = 1."""
    if FAST:
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1) * _LN2
    else:
        result = tl.log(x)
    return result


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for finite x. The quotient undoes the rounding of 1 + x, so a tiny x keeps its digits."""
    rounded = 1.0 + x
    return tl.where(rounded == 1.0, x, tl.log(rounded) * (x / (rounded - 1.0)))


@triton.jit
def expm1_near_0(x: tl.tensor) -> tl.tensor:
    """exp(x) − 1, to a relative 2e-6 for |x| < NEAR."""
    return x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))


@triton.jit
def exp_difference(exp_x: tl.tensor, exp_y: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """exp(x) − exp(y), to the precision of their `gap`, x − y."""
    return tl.where(tl.abs(gap) < NEAR, exp_y * expm1_near_0(gap), exp_x - exp_y)


@triton.jit
def shift_for(label: tl.tensor, row_max: tl.tensor, out_scale: tl.tensor, HEADROOM: tl.constexpr) -> tl.tensor:
    """The raw logit that exponentials are taken against: the label's, unless they would grow too large."""
    return tl.where((row_max - label) * out_scale > HEADROOM, row_max, label)
