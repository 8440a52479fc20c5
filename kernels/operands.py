"""What the launchers are given: tensors and scalars, in named tuples.

Notation, for all the kernels:

    n, V, H     tokens, vocabulary entries in this part of the head, and the hidden size
    raw logit   hidden @ weight.T + bias, or under a softcap the tanh of `tanh_scale` times that
    logit       out_scale · raw logit
    shift       the raw logit that a row's exponentials are taken against
    e           exp(out_scale · (raw logit − shift)), called `exp_logits` in the code
    state       [n, STATE.size] float32: each token's online softmax, from which its log-sum-exp follows
"""

from typing import Any, NamedTuple

import triton.language as tl
from torch import Tensor

STEP = tl.constexpr(256)  # the columns in one step of a `Store`
ANCHORED = tl.constexpr(64)  # the columns that share a pair of its anchors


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


class Store(NamedTuple):
    """What the scan of two heads keeps of each element. All three are views of one buffer, with a row for each token.

    x and y are the policy's and the reference's logits, less their two anchors.
    """

    levels: Tensor  # [steps, n, STEP]: max(x, y), or x for the reverse KL
    gaps: Tensor  # [steps, n, STEP]: x − y
    anchors: Tensor  # [steps, n, 2 · STEP // ANCHORED] float32

    @staticmethod
    def arguments(store: "Store | None") -> dict[str, Any]:
        """A row's size is a constant, so that the compiler knows each row to be aligned."""
        if store is None:
            return dict.fromkeys(Store._fields) | {"step_rows": 0, "ROW": 0, "ANCHOR_ROW": 0}
        step, row, _ = store.levels.stride()
        return store._asdict() | {"step_rows": step // row, "ROW": row, "ANCHOR_ROW": store.anchors.stride(1)}
