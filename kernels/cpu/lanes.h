// Elementwise work on tiles whose rows are vocabulary entries and whose columns are tokens. A token is one vector lane,
// so its maximum and its sums run down the tile, with no reduction across lanes.
#pragma once

#include "tiles.h"

namespace fastpref {

constexpr int64_t VECTORS = BLOCK_N / LANES;  // in a tile's row

// A number for each token of a panel.
struct alignas(64) Lanes {
  float values[BLOCK_N] = {};

  // `of(token)` for the `count` tokens from `first` on.
  template <class Function>
  static Lanes gather(int64_t first, int64_t count, const Function& of) {
    Lanes lanes;
    for (int64_t lane = 0; lane < count; ++lane) lanes[lane] = of(first + lane);
    return lanes;
  }

  float& operator[](int64_t lane) { return values[lane]; }
  float operator[](int64_t lane) const { return values[lane]; }
  Vec vec(int64_t v) const { return Vec::loadu(values + v * LANES); }
  void set(int64_t v, Vec to) { to.store(values + v * LANES); }
  void add(int64_t v, Vec more) { set(v, vec(v) + more); }
};

// The same in registers, for the length of a tile.
struct Running : std::array<Vec, VECTORS> {
  explicit Running(float start = 0) { fill(Vec(start)); }

  void add_to(Lanes& sums) const {
    for (int64_t v = 0; v < VECTORS; ++v) sums.add(v, (*this)[v]);
  }
};

// Calls `function(i, v)` for vector v of each row i, and writes what it returns to the tile's place in `out`, if that
// is a matrix. The results wait in the first level of cache, where any dtype and layout is cheap to reach.
template <class Function>
C10_ALWAYS_INLINE void map_tile(const Tile tile, Matrix out, const Function& function) {
  alignas(64) float results[SQUARE * BLOCK_N];
  for (int64_t first = 0; first < tile.rows; first += SQUARE) {
    const int64_t rows = std::min(SQUARE, tile.rows - first);
    for (int64_t i = 0; i < rows; ++i) {
#pragma GCC unroll 4
      for (int64_t v = 0; v < VECTORS; ++v) function(first + i, v).store(results + i * BLOCK_N + v * LANES);
    }
    if (!out.data) continue;
    copy(Matrix::dense(results, at::kFloat, rows, tile.columns, BLOCK_N),
         out.block(tile.row + first, tile.column, rows, tile.columns));
  }
}

// Reads what a scan stored, as tiles of SQUARE rows.
class TileReader {
 public:
  explicit TileReader(Matrix stored) : stored(stored) {}

  Tile read(int64_t row, int64_t column) {
    const Matrix block = stored.block(row, column, SQUARE, BLOCK_N);
    if (row + SQUARE < stored.rows) prefetch(stored.block(row + SQUARE, column, SQUARE, BLOCK_N));
    const Tile tile{values, row, column, block.rows, block.columns};
    copy(block, tile.matrix());
    return tile;
  }

 private:
  const Matrix stored;
  alignas(64) float values[SQUARE * BLOCK_N] = {};
};

}  // namespace fastpref
