"""The scan of two heads: a program holds the same tile of both heads' logits, and neither reaches memory.

With x and y for each head's logits less its largest in the tile, it writes seven sums a row (28 bytes), which a second
kernel folds into the caller's. Asked to, it also stores a level and a gap for each element, and two anchors a row, from
which `divergence_grads` recovers both distributions. They are relative to the tile alone, so they are final at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastpref.kernels.logits import VARYING, locate, product_tile, raw_logits, tiling
from fastpref.kernels.numerics import COARSE, MASKED, at_least_masked, exp_difference, narrow
from fastpref.kernels.operands import ANCHORED, STEP, Operands, Store
from fastpref.kernels.settings import Tile

_SUMS = 7  # top, ref_top, sumexp, ref_sumexp, moment, excess and gap
_BLOCK_M, _TILES = 16, 32
_PER_HEAD = "hidden", "weight", "bias", "hidden_size", "stride_v", "stride_h", "out_scale", "tanh_scale", "TMA"


@triton.jit
def _less_top(
    product: tl.tensor, counts: tl.tensor, out_scale: tl.tensor, tanh_scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The logits less each row's largest, and that. Only then are float64 products rounded."""
    if product.dtype == tl.float64:
        raw = product if tanh_scale is None else 1.0 - 2.0 / (tl.exp(product * (2.0 * tanh_scale)) + 1.0)
    else:
        raw = raw_logits(product, tanh_scale, 0, 1)
    logits = tl.where(counts, at_least_masked(raw * out_scale), MASKED)
    top = tl.max(logits, 1)
    anchor = top.to(tl.float32)
    if product.dtype == tl.float64:
        top = tl.where(tl.abs(top) < COARSE, anchor.to(tl.float64), top)
    return (logits - top[:, None]).to(tl.float32), anchor


@triton.jit
def _store_finite(pointers: tl.tensor, values: tl.tensor, live: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.float16:
        values = tl.clamp(values, -65504.0, 65504.0)
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), live)


@triton.jit(do_not_specialize=[*VARYING, "step_rows"], do_not_specialize_on_alignment=["labels"])
def _scan_both(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    ref_hidden: tl.tensor,
    ref_weight: tl.tensor,
    ref_bias: tl.tensor,
    labels: tl.tensor,
    partials: tl.tensor,
    levels: tl.tensor,
    gaps: tl.tensor,
    anchors: tl.tensor,
    n: tl.tensor,
    vocab_size: tl.tensor,
    start: tl.tensor,
    step_rows: tl.tensor,
    hidden_size: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    out_scale: tl.tensor,
    tanh_scale: tl.tensor,
    ref_hidden_size: tl.tensor,
    ref_stride_v: tl.tensor,
    ref_stride_h: tl.tensor,
    ref_out_scale: tl.tensor,
    ref_tanh_scale: tl.tensor,
    KIND: tl.constexpr,
    ROW: tl.constexpr,
    ANCHOR_ROW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP: tl.constexpr,
    TMA: tl.constexpr,
    REF_TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    # A store is read in whole steps, so the tiles beyond the edge are written too.
    row_tiles, column_tiles = tl.cdiv(n, BLOCK_M), tl.cdiv(vocab_size, STEP) * (STEP // BLOCK_N)
    plane = (column_tiles + 1) * n
    for tile in range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0)):
        i, j = locate(tile, row_tiles, column_tiles, GROUP)
        row, column = i * BLOCK_M, j * BLOCK_N
        product = product_tile(
            hidden, weight, bias, row, column, n, vocab_size, hidden_size, stride_v, stride_h,
            BLOCK_M, BLOCK_N, BLOCK_K, TMA, PRECISION, DTYPE,
        )  # fmt: skip
        ref_product = product_tile(
            ref_hidden, ref_weight, ref_bias, row, column, n, vocab_size, ref_hidden_size, ref_stride_v, ref_stride_h,
            BLOCK_M, BLOCK_N, BLOCK_K, REF_TMA, PRECISION, DTYPE,
        )  # fmt: skip
        rows, lanes = row + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)[None, :]
        live = rows < n
        label_lane = tl.load(labels + rows, live, -1).to(tl.int32) - start - column
        counts = (lanes < vocab_size - column) & (lanes != label_lane[:, None])
        x, top = _less_top(product, counts, out_scale, tanh_scale)
        y, ref_top = _less_top(ref_product, counts, ref_out_scale, ref_tanh_scale)
        stored_rows = (column // STEP).to(tl.int64) * step_rows + rows
        offsets = stored_rows[:, None] * ROW + tl.multiple_of(column % STEP, BLOCK_N) + lanes
        # The order is chosen so that at most three values an element are alive, which is all that registers hold.
        if levels is not None:
            _store_finite(levels + offsets, x if KIND == "reverse_kl" else tl.maximum(x, y), live[:, None])
        e = tl.exp(x)
        sumexp, moment, gap = tl.sum(e, 1), tl.sum(e * x, 1), x - y
        ref_e = tl.exp(y)
        gap_sum = tl.sum((ref_e if KIND == "forward_kl" else e) * gap, 1)
        if partials is not None:
            ref_sumexp, excess = tl.sum(ref_e, 1), tl.sum(exp_difference(e, ref_e, gap), 1)
            slot = partials + (j + 1) * n + rows
            tl.store(slot, top, live)
            tl.store(slot + plane, ref_top, live)
            tl.store(slot + 2 * plane, sumexp, live)
            tl.store(slot + 3 * plane, ref_sumexp, live)
            tl.store(slot + 4 * plane, moment, live)
            tl.store(slot + 5 * plane, excess, live)
            tl.store(slot + 6 * plane, 0.0 if KIND == "jsd" else gap_sum, live)
        if levels is not None:
            anchor = ref_top - gap_sum / sumexp if KIND == "reverse_kl" else ref_top
            _store_finite(
                gaps + offsets, gap - (ref_top - anchor)[:, None] if KIND == "reverse_kl" else gap, live[:, None]
            )
            for part in tl.static_range(BLOCK_N // ANCHORED):
                pair = anchors + stored_rows * ANCHOR_ROW + 2 * (column % STEP // ANCHORED + part)
                tl.store(pair, top, live)
                tl.store(pair + 1, anchor, live)


@triton.jit(do_not_specialize=["n", "tiles"], do_not_specialize_on_alignment=["sums"])
def _merge_both(
    partials: tl.tensor,
    sums: tl.tensor,
    n: tl.tensor,
    tiles: tl.tensor,
    FORWARD: tl.constexpr,
    BLOCK_M: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    live, plane = rows < n, tiles * n
    top, ref_top = tl.full((BLOCK_M,), MASKED, tl.float32), tl.full((BLOCK_M,), MASKED, tl.float32)
    for first in range(0, tiles, TILES):
        j = first + tl.arange(0, TILES)[:, None]
        slot, wanted = partials + j * n + rows, (j < tiles) & live
        top = tl.maximum(top, tl.max(tl.load(slot, wanted, MASKED), 0))
        ref_top = tl.maximum(ref_top, tl.max(tl.load(slot + plane, wanted, MASKED), 0))

    zeros = tl.zeros((TILES, BLOCK_M), tl.float32)
    sumexp, ref_sumexp, moment, excess, gap = zeros, zeros, zeros, zeros, zeros
    for first in range(0, tiles, TILES):
        j = first + tl.arange(0, TILES)[:, None]
        slot, wanted = partials + j * n + rows, (j < tiles) & live
        x, y = tl.load(slot, wanted, MASKED) - top, tl.load(slot + plane, wanted, MASKED) - ref_top
        factor, ref_factor = tl.exp(x), tl.exp(y)
        own, ref_own = tl.load(slot + 2 * plane, wanted, 0.0), tl.load(slot + 3 * plane, wanted, 0.0)
        sumexp += factor * own
        ref_sumexp += ref_factor * ref_own
        moment += factor * (tl.load(slot + 4 * plane, wanted, 0.0) + own * x)
        excess += factor * tl.load(slot + 5 * plane, wanted, 0.0) + exp_difference(factor, ref_factor, x - y) * ref_own
        own_gap = tl.load(slot + 6 * plane, wanted, 0.0)
        gap += ref_factor * (own_gap + ref_own * (x - y)) if FORWARD else factor * (own_gap + own * (x - y))

    fields = sums + rows * 7
    tl.store(fields, top, live)
    tl.store(fields + 1, ref_top, live)
    tl.store(fields + 2, tl.sum(sumexp, 0), live)
    tl.store(fields + 3, tl.sum(ref_sumexp, 0), live)
    tl.store(fields + 4, tl.sum(moment, 0), live)
    tl.store(fields + 5, tl.sum(excess, 0), live)
    tl.store(fields + 6, tl.sum(gap, 0), live)


def partial_bytes(tile: Tile) -> int:
    """For each row and step of columns."""
    return 4 * _SUMS * STEP.value // tile.block_n


def scan_both(
    policy: Operands, ref: Operands, sums: Tensor | None, store: Store | None, tile: Tile, kind: str, *, exact: bool
) -> None:
    """Fold every column but the label's into the contiguous `[n, 7]` `sums`, and fill the `store`.

    With `exact`, the products are summed in float64.
    """
    (grid, shared), (_, other) = tiling(policy, tile), tiling(ref, tile)
    shared |= {("REF_" if name.isupper() else "ref_") + name: other[name] for name in _PER_HEAD}
    shared |= {"DTYPE": tl.float64, "PRECISION": "ieee"} if exact else {"DTYPE": tl.float32}
    n, partials = policy.hidden.shape[0], None
    if sums is not None:  # what was summed before stands as the first tile
        partials = sums.new_empty((_SUMS, -(-policy.weight.shape[0] // STEP.value) * STEP.value // tile.block_n + 1, n))
        partials[:, 0] = sums.T
    _scan_both[grid](**shared, **Store.arguments(store), partials=partials, KIND=kind)
    if partials is not None:
        _merge_both[(-(-n // _BLOCK_M),)](
            partials=partials,
            sums=sums,
            n=n,
            tiles=partials.shape[1],
            FORWARD=kind == "forward_kl",
            BLOCK_M=_BLOCK_M,
            TILES=_TILES,
            enable_fp_fusion=True,
        )
