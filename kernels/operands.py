"""What the launchers are given: tensors and scalars, in two named tuples.

Notation, for all the kernels:

    n, V, H     tokens, vocabulary entries in this part of the head, and the hidden size
    raw logit   hidden @ weight.T + bias, or under a softcap the tanh of `tanh_scale` times that
    logit       out_scale · raw logit
    shift       the raw logit that a row's exponentials are taken against
    e           exp(out_scale · (raw logit − shift)), called `exp_logits` in the code
    state       [n, STATE.size] float32: each token's online softmax, from which its log-sum-exp follows
"""

from typing import NamedTuple

from torch import Tensor


class Operands(NamedTuple):
    """Some tokens, and the part of a head that begins at vocabulary entry `start`."""

    hidden: Tensor  # [n, H], contiguous
    labels: Tensor  # [n] int64, contiguous
    weight: Tensor  # [V, H], with any strides
    bias: Tensor | None = None  # [V] float32, contiguous
    start: int = 0
    out_scale: float = 1.0
    tanh_scale: float | None = None


class StateLayout(NamedTuple):
    """The caller's layout of the state: the position of each field in a row. Kernels take it as the constant STATE."""

    size: int
    headroom: float  # how far a logit may exceed the shift before the shift moves
    label: int
    row_max: int
    shift: int
    sumexp_others: int
    log_odds: int
    moment: int
    squares: int
    raw_sum: int
