"""What a backend provides. `softmax_state` defines the state, the raw logits and their exponentials, e."""

from typing import Protocol

from torch import Tensor

from fastpref._engine.divergence_state import TwoHeads
from fastpref._engine.head import Head
from fastpref._engine.rows import Rows
from fastpref._engine.softmax_state import Results


class Backend(Protocol):
    """The steps that the schedules are made of. `scratch_bytes` is the memory that a step may take for itself.

    Every step gets at least one row. A vector with a value a row may have any stride, including 0.
    """

    CHUNK_BYTES: int
    """The most memory worth giving to a chunk of exponentials that is used at once, and then overwritten."""

    def new_operand(self, like: Tensor, *shape: int) -> Tensor:
        """Memory for e or the logits' gradient, of which a part will be written, and then go to `multiply_into`."""

    def as_operand(self, buffer: Tensor, n: int, width: int) -> Tensor:
        """The start of a flat `new_operand` as `[n, width]`, with the strides that this backend prefers."""

    def start_state(self, head: Head, rows: Rows) -> Tensor:
        """A new state, which knows each label's raw logit. The shift starts there, or at `MASKED` if that is higher."""

    def scan(
        self,
        head: Head,
        rows: Rows,
        state: Tensor,
        *,
        stats: bool,
        scratch_bytes: int,
        stored: Tensor | None = None,
        summed: Tensor | None = None,
        logprobs: Tensor | None = None,
    ) -> None:
        """Add these columns to the state, and write their e, times a softcap's derivative, to `stored`.

        `summed` is a running sum of products with earlier values of e, and is rescaled where a shift moves. Without it,
        a scan that stores is taken to be the last, and puts `label_entry` in the label's column instead of 0.

        The last scan may be given the batch's contiguous `logprobs`, and then writes each row's to its slot.
        """

    def scan_top(self, head: Head, rows: Rows, state: Tensor, k: int, *, scratch_bytes: int) -> tuple[Tensor, Tensor]:
        """`scan` with nothing stored, which also returns each row's k largest raw logits and their int64 ids.

        Both are `[n, k]`, in any order, and k is at most 128 and the head's size. Of equal logits the lower ids are
        taken. A banned one may be given as `MASKED`. A row with a NaN may get any ids of the head.
        """

    def write_stats(self, head: Head, state: Tensor, vocab_size: int, out: Results, index: Tensor | None) -> None:
        """`softmax_state.write_stats`: the statistics of a finished state, to rows `index` of `out`."""

    def gradient_terms(self, head: Head, state: Tensor, grad_logprobs: Tensor, grad_entropy: Tensor | None) -> Tensor:
        """`softmax_state.gradient_terms`: the three numbers a row that determine the gradient of its logits."""

    def logit_grads(
        self, head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
    ) -> None:
        """Recompute these columns, and write the gradient that `terms` describes."""

    def exp_to_grads(self, head: Head, state: Tensor, terms: Tensor, stored: Tensor, out: Tensor) -> None:
        """The same gradient with no matmul, from the `stored` e of a head without a softcap. `out` may be `stored`.

        With x = log e it is e · (a + b · x / out_scale). An e of 0 gives 0, and the negative entry, which is the
        label's, gives c. An x within half the dtype's epsilon of the row's largest is replaced by the exact
        out_scale · (row_max − shift): in a peaked row, that entry's rounding would be most of the error.
        """

    def scan_both(
        self, heads: TwoHeads, rows: Rows, sums: Tensor | None, stored: Tensor | None, *, scratch_bytes: int
    ) -> None:
        """Merge these columns of two heads, without each label's, into the `divergence_state.Sums`, and store them.

        `two_head_store` describes `stored`, which has a step for each `COLUMN_STEP` columns. Only this backend's next
        two steps read it, and it is never rescaled. Equal heads must give equal logits, bit for bit.
        """

    def mixture_sums(
        self, heads: TwoHeads, rows: Rows, state: Tensor, stored: Tensor, sums: Tensor, *, scratch_bytes: int
    ) -> None:
        """Add the three `divergence_state.mixture_terms` of all the `stored` columns to the `[n, 3]` `sums`."""

    def divergence_grads(
        self,
        heads: TwoHeads,
        rows: Rows,
        state: Tensor,
        terms: Tensor,
        stored: Tensor,
        out: Tensor,
        *,
        scratch_bytes: int,
    ) -> None:
        """From these `stored` columns, write the gradient that `divergence_state.gradient_terms` describes to `out`."""

    def gather_logits(self, head: Head, hidden: Tensor, ids: Tensor) -> Tensor:
        """The raw logits at `ids`, `[n, K]` in the wide dtype. An id outside this part of the head gives 0."""

    def sparse_multiply_into(
        self, out: Tensor, offsets: Tensor, index: Tensor, values: Tensor, dense: Tensor, *, add: bool
    ) -> None:
        """`multiply_into` for a sparse left operand: row i is Σ values[j] · dense[index[j]], for j from offsets[i] to
        offsets[i + 1]. A negative index is skipped. `values` has the wide dtype, and `offsets` need not start at 0.
        """

    def scale_rows(self, source: Tensor, factors: Tensor, out: Tensor, index: Tensor | None = None) -> None:
        """`out[index] = source * factors[:, None]`, rounded once."""

    def copy_rows(self, source: Tensor, index: Tensor, out: Tensor, targets: Tensor | None = None) -> None:
        """`out[targets] = source[index]` for two operands, which may be one if no row is both read and written."""

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor, *, add: bool, scratch_bytes: int) -> None:
        """`out = a @ b`, or `out += a @ b`, rounded once. `out` has the operands' dtype or the wide one."""
