"""Each row's k largest raw logits, found inside the scan.

The vocabulary is scanned in chunks that grow. A tile offers only the logits that beat their row's k-th largest of the
chunks before, which is about 3k a chunk, and at most k from one tile. `keep_best` then takes them in. Offers are
appended in whatever order the tiles finish, but the k that are kept do not depend on it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.numerics import MASKED

_BLOCK_M = 16
_INFINITY = tl.constexpr(float("inf"))


class Offers(NamedTuple):
    """What the scan reads and appends to. Its kernel takes the whole tuple."""

    bars: Tensor  # [n]: what a raw logit must exceed
    counts: Tensor  # [n] int32
    logits: Tensor  # [n, room], raw
    ids: Tensor  # [n, room] int32

    @classmethod
    def allocate(cls, like: Tensor, room: int) -> "Offers":
        """For the rows of `like`. A chunk needs room for k offers from each of its tiles."""
        values, counts = like.new_empty((len(like), room)), like.new_zeros(len(like), dtype=torch.int32)
        return cls(like.new_full((len(like),), -torch.inf), counts, values, torch.empty_like(values, dtype=torch.int32))


@triton.jit
def offer(
    raw: tl.tensor, rows: tl.tensor, live: tl.tensor, first_id: tl.tensor, offers: Offers, room: tl.tensor, k: tl.tensor
) -> None:
    """Append a tile's offers, largest first. Most tiles have one or two, for a few of their rows."""
    left, lanes = tl.where(raw > MASKED, raw, MASKED), tl.arange(0, raw.shape[1])[None, :]
    bars = tl.load(offers.bars + rows, live, _INFINITY)
    count = tl.minimum(tl.sum((left > bars[:, None]).to(tl.int32), 1), k)
    slots = rows.to(tl.int64) * room + tl.atomic_add(offers.counts + rows, count, count > 0, sem="relaxed")
    for i in range(tl.max(count)):
        value = tl.max(left, 1)
        lane = tl.min(tl.where(left == value[:, None], lanes, raw.shape[1]), 1)
        tl.store(offers.logits + slots + i, value, i < count)
        tl.store(offers.ids + slots + i, first_id + lane, i < count)
        left = tl.where(lanes == lane[:, None], -_INFINITY, left)


@triton.jit(do_not_specialize=["n", "room", "k"], do_not_specialize_on_alignment=["values", "ids"])
def _keep_best(
    offers: Offers,
    values: tl.tensor,
    ids: tl.tensor,
    n: tl.tensor,
    room: tl.tensor,
    k: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows, lanes = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_K)[None, :]
    live = rows < n
    slots, wanted = rows[:, None] * k + lanes, live[:, None] & (lanes < k)
    best, best_ids = tl.load(values + slots, wanted, _INFINITY), tl.load(ids + slots, wanted, -1)
    count = tl.load(offers.counts + rows, live, 0)
    for i in range(tl.max(count)):
        value = tl.load(offers.logits + rows * room + i, i < count, -_INFINITY)[:, None]
        its_id = tl.load(offers.ids + rows * room + i, i < count, 2**31 - 1)[:, None]
        is_least = best == tl.min(best, 1)[:, None]
        is_last = is_least & (best_ids == tl.max(tl.where(is_least, best_ids, -1), 1)[:, None])
        beaten = is_last & ((value > best) | ((value == best) & (its_id < best_ids)))
        best, best_ids = tl.where(beaten, value, best), tl.where(beaten, its_id, best_ids)
    tl.debug_barrier()  # several threads hold each row, and all must have read its count
    tl.store(values + slots, best, wanted)
    tl.store(ids + slots, best_ids, wanted)
    tl.store(offers.bars + rows, tl.min(best, 1), live)
    tl.store(offers.counts + rows, 0, live)


def keep_best(offers: Offers, values: Tensor, ids: Tensor) -> None:
    """Take the offers into the `[n, k]` `values` and int32 `ids`, which start at −inf and with different ids."""
    n, k = values.shape
    _keep_best[(-(-n // _BLOCK_M),)](
        offers=offers,
        values=values,
        ids=ids,
        n=n,
        room=offers.logits.shape[1],
        k=k,
        BLOCK_M=_BLOCK_M,
        BLOCK_K=32 if k <= 32 else 128,
        enable_fp_fusion=True,
    )
