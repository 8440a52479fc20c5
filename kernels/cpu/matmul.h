// The gradient matmuls: 16-bit operands with a float32 sum, which PyTorch does not offer on a CPU.
#pragma once

#include "tiles.h"

namespace fastpref {

// `out = a @ b`, or `out += a @ b`. A 16-bit `out` is rounded once.
inline void multiply_into(Matrix out, Matrix a, Matrix b, bool add, bool paired) {
  // A float32 `out` takes the sum in slabs, so that b's panels stay in cache even when b is the whole head.
  const int64_t slab = out.dtype != at::kFloat ? a.columns : (paired ? 4 : 2) * BLOCK_K;
  for (int64_t k = 0; k < a.columns; k += slab) {
    const Panels panels(b.block(k, 0, slab, b.columns), paired);
    for_each_tile(a.block(0, k, a.rows, slab), panels, [&](const Tile& tile) {
      const Matrix target = out.block(tile.row, tile.column, tile.rows, tile.columns);
      if (add || k > 0) {
        alignas(64) float earlier[BLOCK_M * BLOCK_N];
        copy_padded(target, Matrix::dense(earlier, at::kFloat, tile.rows, BLOCK_N, BLOCK_N));
        for (int64_t i = 0; i < tile.rows * BLOCK_N; ++i) tile.values[i] += earlier[i];
      }
      copy(tile.matrix(), target);
    });
  }
}

}  // namespace fastpref
