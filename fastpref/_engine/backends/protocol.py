"""What a backend provides."""

from typing import Protocol

from torch import Tensor

from fastpref._engine.head import Head
from fastpref._engine.rows import Rows


class Backend(Protocol):
    """The steps that the schedules are made of. `scratch_bytes` is the memory that a step may take for itself."""

    CHUNK_BYTES: int
    """The most memory worth giving to a chunk of exponentials that is used at once, and then overwritten."""

    def start_state(self, head: Head, rows: Rows) -> Tensor:
        """A new state, which knows each label's raw logit."""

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
    ) -> None:
        """Add these columns to the state, and write their e, times a softcap's derivative, to `stored`.

        `summed` is a running sum of products with earlier values of e, and is rescaled where a shift moves. Without it,
        a scan that stores is taken to be the last, and puts `label_entry` in the label's column instead of 0.
        """

    def logit_grads(
        self, head: Head, rows: Rows, state: Tensor, terms: Tensor, out: Tensor, *, entropy: bool, scratch_bytes: int
    ) -> None:
        """Recompute these columns, and write the gradient that `gradient_terms` describes."""

    def scale_rows(self, source: Tensor, factors: Tensor, out: Tensor, index: Tensor | None = None) -> None:
        """`out[index] = source * factors[:, None]`, rounded once."""

    def multiply_into(self, out: Tensor, a: Tensor, b: Tensor, *, add: bool) -> None:
        """`out = a @ b`, or `out += a @ b`, rounded once. `out` has the operands' dtype or the wide one."""
