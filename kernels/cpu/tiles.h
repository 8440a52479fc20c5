// The matmul that every kernel shares: a @ b, one float32 tile at a time, handed over while it is still in cache.
//
// A thread stages BLOCK_M rows of a, and multiplies them by each of b's panels in turn with ATen's micro-kernel. It
// does so in strips, and between strips asks for a little of the memory that it needs next. That matters with a few
// hundred tokens, when each row of the head is used for little work.
#pragma once

#include <ATen/native/CPUBlas.h>

#include "packing.h"

namespace fastpref {

constexpr int64_t STRIP = BLOCK_M / 2;  // rows; each further call of the micro-kernel costs more than it hides

struct Tile {
  float* values;  // [BLOCK_M, BLOCK_N]; what lies past `rows` and `columns` may be anything
  int64_t row, column, rows, columns;

  Matrix matrix() const { return Matrix::dense(values, at::kFloat, rows, columns, BLOCK_N); }
};

// One thread's matmul.
class Multiplier {
 public:
  explicit Multiplier(Matrix staging) : staged(staging), paired(staging.dtype != at::kFloat) {}
  ~Multiplier() { at::native::cpublas::brgemm_release(paired); }

  // `values = staged @ panel`. Calls `between(strip, strips)` before each strip.
  template <class Between>
  void multiply(const Panels& b, int64_t panel, const Between& between) {
    const int64_t strips = ceil_div(staged.block(0).rows, STRIP) * ceil_div(b.size_k, BLOCK_K);
    for (int64_t k = 0, strip = 0; k < b.size_k; k += BLOCK_K) {
      for (int64_t row = 0; row < staged.block(k).rows; row += STRIP) {
        between(strip++, strips);
        const Matrix a = staged.block(k).block(row, 0, STRIP, BLOCK_K);
        const auto run = [&]<class T>(const T* right) {
          at::native::cpublas::brgemm(a.rows, round_up(b.columns(panel), STEP_N), a.columns, a.row_stride, BLOCK_N,
                                      BLOCK_N, /*add_C=*/k > 0, a.at<T>(0, 0), right, values + row * BLOCK_N, paired);
        };
        paired ? run(b.at<at::BFloat16>(panel, k)) : run(b.at<float>(panel, k));
      }
    }
  }

  // Visits the tiles of `a @ b` in these rows and panels. `out` is the matrix of that shape which `visit` touches, if
  // any, and `later` is whatever this thread will read once it is done.
  template <class Visit>
  void walk(Matrix a, Range rows, const Panels& b, Range panels, const Visit& visit, Matrix out,
            std::array<Matrix, 2> later = {}) {
    const auto rows_from = [&](int64_t row) { return a.block(row, 0, std::min(BLOCK_M, rows.end - row), a.columns); };
    const int64_t tiles = ceil_div(rows.size(), BLOCK_M) * panels.size();
    for (int64_t row = rows.first, done = 0; row < rows.end; row += BLOCK_M) {
      const Matrix next = row + BLOCK_M < rows.end ? rows_from(row + BLOCK_M) : later[0];
      staged.view_or_load(rows_from(row));
      for (int64_t panel = panels.first; panel < panels.end; ++panel, ++done) {
        const Tile tile{values, row, panel * BLOCK_N, rows_from(row).rows, b.columns(panel)};
        multiply(b, panel, [&](int64_t strip, int64_t strips) {
          if (out.data) prefetch(out.block(tile.row, tile.column, tile.rows, tile.columns), strip, strips);
          prefetch(next, (panel - panels.first) * strips + strip, panels.size() * strips);
          prefetch(later[1], done * strips + strip, tiles * strips);
        });
        visit(tile);
      }
    }
  }

  StagedRows staged;
  alignas(64) float values[BLOCK_M * BLOCK_N] = {};

 private:
  const bool paired;
};

// Threads divide the rows of a, and only when those are few, the panels too. The division is fixed, so the bits repeat.
inline int64_t row_parts(int64_t rows) { return std::clamp<int64_t>(rows / (2 * SQUARE), 1, at::get_num_threads()); }

// Calls `visit(tile, part)` for every tile of `a @ b`, where `part` is which of the `row_parts` it lies in.
template <class Visit>
void for_each_tile(Matrix a, Matrix b, bool paired, Matrix out, const Visit& visit) {
  const SharedPanels shared(b, paired);
  const Panels& panels = shared.panels;
  const int64_t parts = row_parts(a.rows), groups = std::min(at::get_num_threads() / parts, panels.count);
  const at::Tensor staging = StagedRows::allocate(parts * groups, a.columns, paired);
  in_parallel(parts * groups, [&](int64_t thread) {
    const int64_t part = thread / groups;
    const Range rows = share(a.rows, part, parts, SQUARE), own = share(panels.count, thread % groups, groups);
    Multiplier(Matrix::of(staging, thread))
        .walk(a, rows, panels, own, [&](const Tile& tile) { visit(tile, part); }, out);
  });
}

}  // namespace fastpref
