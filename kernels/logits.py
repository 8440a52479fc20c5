"""One tile of raw logits, in registers: the matmul that the scans and the backward kernel share.

Those kernels are persistent. One program a multiprocessor walks the tiles in a flattened loop, so the loads of its next
tile are in flight while it finishes the last. With a bias the loop is not flattened, because Triton would then stop
loading ahead altogether. Operands arrive by TMA where the chip has it and they are aligned to 16 bytes, and through
pointers otherwise.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fastpref.kernels.numerics import multiply, narrow, tanh
from fastpref.kernels.operands import Operands
from fastpref.kernels.settings import EXACT, INTERPRETED, TABLE, Tile, chip_of

VARYING = ("n", "vocab_size", "start")
"""Arguments that change with the token count. Triton must not compile a variant for each of their divisibilities."""


@triton.jit
def locate(
    tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor, GROUP: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's row and column. GROUP row tiles cross the whole vocabulary before the next ones start."""
    first, within = tile // (GROUP * column_tiles) * GROUP, tile % (GROUP * column_tiles)
    height = tl.minimum(row_tiles - first, GROUP)
    return first + within % height, within // height


@triton.jit
def product_tile(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    vocab_size: tl.tensor,
    hidden_size: tl.tensor,
    stride_v: tl.tensor,
    stride_h: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    TMA: tl.constexpr,
    PRECISION: tl.constexpr,
    DTYPE: tl.constexpr = tl.float32,
) -> tl.tensor:
    """`hidden @ weight.T + bias` from (`row`, `column`) on. Columns beyond the edge hold 0."""
    own = column + tl.arange(0, BLOCK_N)
    product = first_product(bias, own, own < vocab_size, BLOCK_M).to(DTYPE)
    for step in range(tl.cdiv(hidden_size, BLOCK_K)):
        if TMA:
            h, w = hidden.load([row, step * BLOCK_K]), weight.load([column, step * BLOCK_K])
        else:
            rows = (row + tl.arange(0, BLOCK_M))[:, None]
            columns, k = own[:, None], (step * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
            h = tl.load(hidden + rows.to(tl.int64) * hidden_size + k, (rows < n) & (k < hidden_size), 0.0)
            offsets = columns.to(tl.int64) * stride_v + k.to(tl.int64) * stride_h
            w = tl.load(weight + offsets, (columns < vocab_size) & (k < hidden_size), 0.0)
        product = multiply(h, w, product, PRECISION)
    return product


@triton.jit
def raw_logits(product: tl.tensor, tanh_scale: tl.tensor, PART: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """The raw logits of a whole tile, or of its left or right half. Each thread already holds its share of both."""
    if PARTS == 2:
        product = product.reshape(product.shape[0], 2, product.shape[1] // 2).permute(0, 2, 1).split()[PART]
    return product if tanh_scale is None else tanh(product * tanh_scale)


@triton.jit
def first_product(bias: tl.tensor, columns: tl.tensor, exists: tl.tensor, BLOCK_M: tl.constexpr) -> tl.tensor:
    """The accumulator starts at the bias. Adding the bias afterwards would need registers beside a full tile."""
    product = tl.zeros((BLOCK_M, columns.shape[0]), tl.float32)
    if bias is not None:
        product += tl.load(bias + columns, exists, 0.0)[None, :]
    return product


@triton.jit
def store_tile(
    out: tl.tensor,
    values: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    n: tl.tensor,
    out_stride: tl.tensor,
    TMA: tl.constexpr,
) -> None:
    """Rows of `out` are padded to whole tiles, so only the last rows need a mask."""
    if TMA:
        out.store([row, column], narrow(values, out.dtype))
    else:
        rows = (row + tl.arange(0, values.shape[0]))[:, None]
        columns = (column + tl.arange(0, values.shape[1]))[None, :]
        tl.store(out + rows.to(tl.int64) * out_stride + columns, narrow(values, out.dtype.element_ty), rows < n)


def tile_for(operands: Operands, *, storing: bool, stats: bool = False) -> Tile:
    tiles = TABLE[chip_of(operands.hidden.device).family]
    if _needs_small_tiles(operands):
        return tiles.small
    if operands.tanh_scale is not None:
        return tiles.softcap
    return tiles.storing if storing or stats else tiles.summing


def tile_for_both(policy: Operands, ref: Operands, *, exact: bool) -> Tile:
    tiles = TABLE[chip_of(policy.hidden.device).family]
    if exact and not INTERPRETED:
        return EXACT
    if _needs_small_tiles(policy) or _needs_small_tiles(ref):
        return tiles.small
    has_softcap = policy.tanh_scale is not None or ref.tanh_scale is not None  # whose tanh needs more registers
    return tiles.both._replace(block_n=64) if has_softcap else tiles.both


def _needs_small_tiles(operands: Operands) -> bool:
    """Unaligned operands are loaded an element at a time, and a large tile's addresses would not fit in registers."""
    return operands.hidden.element_size() == 4 or not (is_aligned(operands.hidden) and is_aligned(operands.weight))


def tiling_with_output(operands: Operands, out: Tensor | None, tile: Tile) -> tuple[tuple[int], dict[str, Any]]:
    """`tiling`, and the arguments of `store_tile`."""
    grid, shared = tiling(operands, tile)
    target = (
        TensorDescriptor.from_tensor(out, [tile.block_m, tile.part_n]) if out is not None and shared["TMA"] else out
    )
    return grid, shared | {"out": target, "out_stride": 0 if out is None else out.stride(0), "PARTS": tile.parts}


def tiling(operands: Operands, tile: Tile) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the arguments that every kernel over tiles takes."""
    hidden, weight = operands.hidden, operands.weight
    chip, n, (vocab_size, hidden_size) = chip_of(hidden.device), hidden.shape[0], weight.shape
    tma = chip.has_tma and is_aligned(hidden) and is_aligned(weight)

    def tiled(tensor: Tensor, *block: int) -> Any:
        return TensorDescriptor.from_tensor(tensor, list(block)) if tma else tensor

    tiles = -(-n // tile.block_m) * -(-vocab_size // tile.block_n)
    return (min(tiles, chip.multiprocessors),), {
        "hidden": tiled(hidden, tile.block_m, tile.block_k),
        "weight": tiled(weight, tile.block_n, tile.block_k),
        "bias": operands.bias,
        "labels": operands.labels,
        "n": n,
        "vocab_size": vocab_size,
        "start": operands.start,
        "hidden_size": hidden_size,
        "stride_v": weight.stride(0),
        "stride_h": weight.stride(1),
        "out_scale": operands.out_scale,
        "tanh_scale": operands.tanh_scale,
        "BLOCK_M": tile.block_m,
        "BLOCK_N": tile.block_n,
        "BLOCK_K": tile.block_k,
        "GROUP": tile.group,
        "TMA": tma,
        "PRECISION": chip.precision,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
        "enable_fp_fusion": True,
    }


def is_aligned(matrix: Tensor) -> bool:
    """Whether its rows are contiguous and start at multiples of 16 bytes, as asynchronous loads require."""
    row_bytes = matrix.stride(0) * matrix.element_size()
    return matrix.stride(1) == 1 and row_bytes > 0 and row_bytes % 16 == 0 and matrix.data_ptr() % 16 == 0
