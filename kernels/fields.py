"""Where the kernels find each value in a row of the state, which `fastpref._engine.softmax_state` defines."""

import triton.language as tl

from fastpref._engine import softmax_state

FIELDS = tl.constexpr(softmax_state.FIELDS)
HEADROOM = tl.constexpr(softmax_state.HEADROOM)
LABEL, ROW_MAX, SHIFT, SUMEXP_OTHERS, LOG_ODDS, MOMENT, SQUARES, RAW_SUM = map(
    tl.constexpr, range(softmax_state.FIELDS)
)
