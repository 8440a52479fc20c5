// The gradient matmuls: 16-bit operands with a float32 sum, which PyTorch does not offer on a CPU.
#pragma once

#include "tiles.h"

namespace fastpref {

// How many rows of b to pack at a time: as many as fit the scratch, beside each thread's rows of a, and stay in cache.
inline int64_t slab_rows(Matrix b, bool paired, int64_t scratch_bytes) {
  const int64_t itemsize = paired ? 2 : 4, row_bytes = (b.columns + at::get_num_threads() * BLOCK_M) * itemsize;
  return std::clamp<int64_t>(scratch_bytes / row_bytes / 128 * 128, 128, 8 * BLOCK_K / itemsize);
}

// `out = a @ b`, or `out += a @ b`. A 16-bit `out` must be rounded once, so it takes all of b in one slab.
inline void multiply_into(Matrix out, Matrix a, Matrix b, bool add, bool paired, int64_t scratch_bytes) {
  const int64_t slab = out.dtype == at::kFloat ? slab_rows(b, paired, scratch_bytes) : b.rows;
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
