// The matmul that every kernel shares: a @ b, one float32 tile at a time, handed over while it is still in cache.
//
// A thread stages BLOCK_M rows of a, and multiplies them by each of b's panels in turn. Meanwhile it asks for the
// memory that it needs next. That matters with a few hundred tokens, when each row of the head is used for little work.
#pragma once

#include <ATen/native/CPUBlas.h>

#include "micro_kernel.h"

namespace fastpref {

struct Tile {
  float* values;  // [BLOCK_M, BLOCK_N]; what lies past `rows` and `columns` may be anything
  int64_t row, column, rows, columns;

  Matrix matrix() const { return Matrix::dense(values, at::kFloat, rows, columns, BLOCK_N); }
  Matrix place_in(Matrix whole) const { return whole.block(row, column, rows, columns); }
  int64_t panel() const { return column / BLOCK_N; }
  Vec vec(int64_t i, int64_t v) const { return Vec::loadu(values + i * BLOCK_N + v * LANES); }
};

// One thread's matmul.
class Multiplier {
 public:
  Multiplier(Matrix staging, Route route) : staged(staging, route) {}
  ~Multiplier() { at::native::cpublas::brgemm_release(staged.route == Route::tiles); }

  // `values = staged @ panel`.
  void multiply(const Panels& b, int64_t panel, Prefetcher prefetcher = {}) {
    if (staged.route == Route::dots) return with_dots(b, panel, values, BLOCK_N, false, prefetcher);
    for (int64_t k = 0; k < b.size_k; k += BLOCK_K) with_aten(b, panel, k, prefetcher);
  }

  // `out = staged @ panel`, or `out += staged @ panel`, rounded once. The rows of `out` are contiguous.
  void multiply_into(Matrix out, bool add, const Panels& b, int64_t panel, Prefetcher prefetcher) {
    const bool is_whole = out.dtype == at::kFloat && out.rows % DOT_ROWS == 0 && out.columns % LANES == 0;
    if (staged.route == Route::dots && is_whole) {
      return with_dots(b, panel, out.at<float>(0, 0), out.row_stride, add, prefetcher);
    }
    multiply(b, panel, prefetcher);
    if (!add) return copy(Matrix::dense(values, at::kFloat, out.rows, out.columns, BLOCK_N), out);
    with_type(out.dtype, [=, this]<class T>(T) {
      for (int64_t i = 0; i < out.rows; ++i) accumulate(values + i * BLOCK_N, out.at<T>(i, 0), out.columns);
    });
  }

  // Stages these rows of `a` in turn, and calls `step(tile, prefetcher)` to multiply them by each of these panels.
  // `later` is what this thread will stage once it is done.
  template <class Step>
  void walk(Matrix a, Range rows, const Panels& b, Range panels, const Step& step, Matrix later = {}) {
    const auto rows_from = [&](int64_t row) { return a.block(row, 0, std::min(BLOCK_M, rows.end - row), a.columns); };
    for (int64_t row = rows.first; row < rows.end; row += BLOCK_M) {
      staged.view_or_load(rows_from(row));
      for (int64_t panel = panels.first; panel < panels.end; ++panel) {
        Prefetcher prefetcher;
        b.prefetch_share(prefetcher, row + BLOCK_M < rows.end ? rows_from(row + BLOCK_M) : later, panel, panels);
        step(Tile{values, row, panel * BLOCK_N, rows_from(row).rows, b.columns(panel)}, prefetcher);
      }
    }
  }

  StagedRows staged;
  alignas(64) float values[BLOCK_M * BLOCK_N] = {};

 private:
  void with_dots(const Panels& b, int64_t panel, float* out, int64_t out_stride, bool add, Prefetcher& prefetcher) {
    const auto kernel = (staged.interleaved ? dot_products_for<true> : dot_products_for<false>)(b.columns(panel));
    for (int64_t k = 0; k < b.size_k; k += BLOCK_K) {
      const auto* right = reinterpret_cast<const Pair*>(b.at<at::BFloat16>(panel, k));
      const Matrix a = staged.block(k);
      const int64_t size_k = round_up(std::min(BLOCK_K, b.rows() - k), 2);  // without most of the padding
      for (int64_t row = 0; row < a.rows; row += DOT_ROWS) {
        kernel(staged.pairs(k, row), a.row_stride / 2, right, size_k, out + row * out_stride, out_stride, add || k > 0,
               prefetcher);
      }
    }
  }

  // In two strips, with a burst of prefetches before each. A further call would cost more than it hides.
  void with_aten(const Panels& b, int64_t panel, int64_t k, Prefetcher& prefetcher) {
    constexpr int64_t STRIP = BLOCK_M / 2;
    const bool paired = staged.route == Route::tiles;
    for (int64_t row = 0, rows = staged.block(k).rows; row < rows; row += STRIP) {
      prefetcher.ask_for_share(ceil_div(rows, STRIP) * ceil_div(b.size_k, BLOCK_K));
      const Matrix a = staged.block(k).block(row, 0, STRIP, BLOCK_K);
      const auto run = [&]<class T>(const T* right) {
        at::native::cpublas::brgemm(a.rows, round_up(b.columns(panel), STEP_N), a.columns, a.row_stride, BLOCK_N,
                                    BLOCK_N, /*add_C=*/k > 0, a.at<T>(0, 0), right, values + row * BLOCK_N, paired);
      };
      paired ? run(b.at<at::BFloat16>(panel, k)) : run(b.at<float>(panel, k));
    }
  }
};

constexpr int64_t PART_STEP = 64;  // rows

inline int64_t row_parts(int64_t rows) { return std::clamp<int64_t>(rows / PART_STEP, 1, at::get_num_threads()); }

// Threads divide the rows of a, and only when those are few, the panels too. The division is fixed, so the bits repeat.
struct Division {
  Division(int64_t row_count, int64_t panel_count)
      : row_count(row_count),
        panel_count(panel_count),
        parts(row_parts(row_count)),
        groups(std::min(at::get_num_threads() / parts, panel_count)) {}

  int64_t threads() const { return parts * groups; }
  int64_t part(int64_t thread) const { return thread / groups; }
  Range rows(int64_t thread) const { return rows_of_part(part(thread)); }
  Range rows_of_part(int64_t part) const { return share(row_count, part, parts, PART_STEP); }
  Range panels(int64_t thread) const { return share(panel_count, thread % groups, groups); }

  const int64_t row_count, panel_count, parts, groups;
};

// Calls `step(multiplier, panels, tile, prefetcher, part)` to multiply each tile of `a @ b`, where `part` is which of
// the `row_parts` it lies in. `out` is the matrix of that shape which the step touches, if any.
template <class Step>
void for_each_tile(Matrix a, Matrix b, Route route, Matrix out, const Step& step) {
  const SharedPanels shared(b, route);
  const Division division(a.rows, shared.panels.count);
  const at::Tensor staging = StagedRows::allocate(division.threads(), a.columns, route);
  in_parallel(division.threads(), [&](int64_t thread) {
    Multiplier multiplier(Matrix::of(staging, thread), route);
    const auto own_step = [&](const Tile& tile, Prefetcher& prefetcher) {
      if (out.data) prefetcher.add(tile.place_in(out));
      step(multiplier, shared.panels, tile, prefetcher, division.part(thread));
    };
    multiplier.walk(a, division.rows(thread), shared.panels, division.panels(thread), own_step);
  });
}

}  // namespace fastpref
