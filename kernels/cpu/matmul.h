// The gradient matmuls: 16-bit operands with a float32 sum, which PyTorch does not offer on a CPU.
#pragma once

#include "tiles.h"

namespace fastpref {

constexpr int64_t SLAB = 512;  // rows of b, which stay in L2 while the next ones arrive

// The divisor of `threads` that leaves each one the squarest block of `out`, and so the least to copy.
inline int64_t best_row_parts(Matrix out, int64_t threads) {
  int64_t best = 1;
  const auto cost = [&](int64_t parts) { return out.rows * (threads / parts) + out.columns * parts; };
  for (int64_t parts = 2; parts <= threads; ++parts) {
    if (threads % parts == 0 && cost(parts) < cost(best)) best = parts;
  }
  return best;
}

// For a long sum, as over the vocabulary. Each thread owns a block of the float32 `out`, and packs its own columns of b
// a slab at a time. So nothing passes between caches, and no thread waits for another.
inline void multiply_in_slabs(Matrix out, Matrix a, Matrix b, bool add, Route route, int64_t scratch_bytes) {
  const int64_t threads = at::get_num_threads(), parts = best_row_parts(out, threads), groups = threads / parts;
  const int64_t width = round_up(ceil_div(out.columns, groups), SQUARE),
                itemsize = c10::elementSize(packed_dtype(route));
  const int64_t fitting = scratch_bytes / (threads * (round_up(width, BLOCK_N) + BLOCK_M) * itemsize);
  const int64_t slab = std::clamp<int64_t>(fitting / 128 * 128, 128, SLAB);
  const at::Tensor packed = Panels::allocate(threads, slab, width, route);
  const at::Tensor staging = StagedRows::allocate(threads, slab, route);
  in_parallel(threads, [&](int64_t thread) {
    const Range rows = share(out.rows, thread / groups, parts, STEP_M);
    const Range columns = share(out.columns, thread % groups, groups, SQUARE);
    if (rows.size() == 0 || columns.size() == 0) return;
    const Matrix target = out.block(rows.first, columns.first, rows.size(), columns.size());
    const auto left = [&](int64_t k) { return a.block(rows.first, k, rows.size(), slab); };
    const auto right = [&](int64_t k) { return b.block(k, columns.first, slab, columns.size()); };
    // Then the target stays in cache, and a whole slab of `a` fits beside it.
    const bool is_short = rows.size() < 2 * BLOCK_M;
    Multiplier multiplier(Matrix::of(staging, thread), route);
    for (int64_t k = 0; k < b.rows; k += slab) {
      const Panels panels(right(k), Matrix::of(packed, thread));
      panels.pack(0, panels.pieces());
      const bool is_last = k + slab >= b.rows;
      const Matrix next_left = is_last ? Matrix{} : left(k + slab), next_right = is_last ? Matrix{} : right(k + slab);
      int64_t done = 0;
      const auto step = [&](const Tile& tile, Prefetcher& prefetcher) {
        const Range steps{done, done + tile.rows * tile.columns};
        if (is_short) prefetcher = {};
        prefetcher.add(next_right, steps, target.rows * target.columns);
        is_short ? prefetcher.add(next_left, steps, target.rows * target.columns)
                 : prefetcher.add(tile.place_in(target));
        multiplier.multiply_into(tile.place_in(target), add || k > 0, panels, tile.panel(), prefetcher);
        done = steps.end;
      };
      multiplier.walk(left(k), {0, rows.size()}, panels, {0, panels.count}, step, next_left.block(0, 0, BLOCK_M, slab));
    }
  });
}

// `out = a @ b`, or `out += a @ b`. A 16-bit `out` must be rounded once, so it takes all of b at a time.
inline void multiply_into(Matrix out, Matrix a, Matrix b, bool add, Route route, int64_t scratch_bytes) {
  TORCH_CHECK(out.column_stride == 1 || out.columns == 1, "Expected an output with contiguous rows");
  const int64_t staged_bytes = at::get_num_threads() * BLOCK_M * b.rows * c10::elementSize(packed_dtype(route));
  const bool is_long = b.rows > BLOCK_K || staged_bytes > scratch_bytes;
  if (out.dtype == at::kFloat && is_long) return multiply_in_slabs(out, a, b, add, route, scratch_bytes);
  for_each_tile(a, b, route, out, [&](Multiplier& with, const Panels& panels, const Tile& tile, auto& ahead, int64_t) {
    with.multiply_into(tile.place_in(out), add, panels, tile.panel(), ahead);
  });
}

}  // namespace fastpref
