// The matmul that every kernel shares: a @ b, one float32 tile at a time, handed over while it is still in cache.
//
// b is packed once, into panels of BLOCK_N columns that all threads read. A thread takes BLOCK_M rows of a, and
// multiplies them by each panel in turn with ATen's micro-kernel. Operands are either bfloat16, with b's rows
// interleaved in pairs as the bfloat16 instructions want them, or widened to float32 as they are packed.
#pragma once

#include <ATen/native/CPUBlas.h>

#include "matrix.h"
#include "runtime.h"

namespace fastpref {

// Tuned on an AMD EPYC with AVX-512. A tile is 48 KiB, and BLOCK_K rows of a panel fit in L2 beside the rows of a.
constexpr int64_t BLOCK_M = 192, BLOCK_N = 64, BLOCK_K = 1024;
// ATen compiles and keeps a micro-kernel for each shape, so sizes are padded to these steps. AMX needs that of K.
constexpr int64_t STEP_M = 8, STEP_N = 16, STEP_K = 32;
constexpr int64_t STAGED_STRIDE = BLOCK_K + STEP_K;  // not a power of two, or the rows would share their cache sets

struct Tile {
  float* values;  // [BLOCK_M, BLOCK_N]; columns past `columns` hold anything
  int64_t row, column, rows, columns;
  int64_t part;  // which of the `row_parts` it lies in

  Matrix matrix() const { return Matrix::dense(values, at::kFloat, rows, columns, BLOCK_N); }
};

class Panels {
 public:
  Panels(Matrix b, bool paired)
      : columns(b.columns),
        count(ceil_div(b.columns, BLOCK_N)),
        depth(round_up(b.rows, STEP_K)),
        dtype(paired ? at::kBFloat16 : at::kFloat),
        storage(scratch({count * depth, BLOCK_N}, dtype)),
        packed(Matrix::of(storage)) {
    const int64_t steps = depth / STEP_K;
    in_parallel(steps * count, [&](int64_t task) {  // in the order of b's memory
      const bool by_rows = b.column_stride == 1;
      const int64_t panel = by_rows ? task % count : task / steps, k = (by_rows ? task / count : task % steps) * STEP_K;
      const Matrix from = b.block(k, panel * BLOCK_N, STEP_K, BLOCK_N);
      const Matrix to = packed.block(panel * depth + k, 0, STEP_K, BLOCK_N);
      paired ? interleave(from, to) : copy_padded(from, to);
    });
  }

  // `values = a @ panel`, or `+=`, where `a` has the columns from `k` on.
  void multiply(Matrix a, int64_t k, int64_t panel, float* values) const {
    const int64_t width = round_up(std::min(BLOCK_N, columns - panel * BLOCK_N), STEP_N);
    const auto run = [&](auto* left, bool paired) {
      const auto* right = packed.at<std::decay_t<decltype(*left)>>(panel * depth + k, 0);
      at::native::cpublas::brgemm(a.rows, width, a.columns, a.row_stride, BLOCK_N, BLOCK_N, /*add_C=*/k > 0, left,
                                  right, values, paired);
    };
    dtype == at::kFloat ? run(a.at<float>(0, 0), false) : run(a.at<at::BFloat16>(0, 0), true);
  }

  const int64_t columns, count, depth;
  const at::ScalarType dtype;

 private:
  static void interleave(Matrix from, Matrix to) {
    alignas(64) uint16_t rows[STEP_K][BLOCK_N];
    copy_padded(from, Matrix::dense(rows, at::kBFloat16, STEP_K, BLOCK_N, BLOCK_N));
    auto* pairs = reinterpret_cast<uint32_t*>(to.data);
    for (int64_t k = 0; k < STEP_K; k += 2, pairs += BLOCK_N) {
      for (int64_t j = 0; j < BLOCK_N; ++j) pairs[j] = rows[k][j] | uint32_t(rows[k + 1][j]) << 16;
    }
  }

  const at::Tensor storage;
  const Matrix packed;
};

// One thread's copy of BLOCK_M rows of a, in the panels' dtype, in dense blocks of BLOCK_K columns.
class StagedRows {
 public:
  static at::Tensor allocate(const Panels& b, int64_t threads) {
    return scratch({threads * ceil_div(b.depth, BLOCK_K) * BLOCK_M, std::min(STAGED_STRIDE, b.depth + STEP_K)},
                   b.dtype);
  }

  StagedRows(const Panels& b, const at::Tensor& storage, int64_t thread) : b(b), memory(Matrix::of(storage)) {
    const int64_t height = ceil_div(b.depth, BLOCK_K) * BLOCK_M;
    memory = memory.block(thread * height, 0, height, memory.columns);
  }

  // `a` goes to the rows from `first` on.
  void load(Matrix a, int64_t first = 0) {
    rows = round_up(first + a.rows, STEP_M);
    for (int64_t k = 0; k < b.depth; k += BLOCK_K) {
      copy_padded(a.block(0, k, a.rows, BLOCK_K), block(k).block(first, 0, BLOCK_M, BLOCK_K));
    }
  }

  void multiply(int64_t panel, float* values) const {
    for (int64_t k = 0; k < b.depth; k += BLOCK_K) b.multiply(block(k), k, panel, values);
  }

  ~StagedRows() { at::native::cpublas::brgemm_release(b.dtype != at::kFloat); }

 private:
  Matrix block(int64_t k) const { return memory.block(k / BLOCK_K * BLOCK_M, 0, rows, std::min(BLOCK_K, b.depth - k)); }

  const Panels& b;
  Matrix memory;
  int64_t rows = 0;
};

// Threads divide the rows of a, and only when those are few, the panels too. The division is fixed, so the bits repeat.
inline int64_t row_parts(int64_t rows) { return std::clamp<int64_t>(rows / (2 * SQUARE), 1, at::get_num_threads()); }
inline int64_t first_row(int64_t rows, int64_t part, int64_t parts) {
  return std::min(ceil_div(rows, SQUARE) * part / parts * SQUARE, rows);
}

template <class Visit>
void for_each_tile(Matrix a, const Panels& b, const Visit& visit) {
  const int64_t parts = row_parts(a.rows), groups = std::min(at::get_num_threads() / parts, b.count);
  const at::Tensor storage = StagedRows::allocate(b, parts * groups);
  in_parallel(parts * groups, [&](int64_t task) {
    const int64_t part = task / groups, group = task % groups, end = first_row(a.rows, part + 1, parts);
    const int64_t first_panel = b.count * group / groups, panels = b.count * (group + 1) / groups - first_panel;
    const auto rows_from = [&](int64_t row) { return a.block(row, 0, std::min(BLOCK_M, end - row), a.columns); };
    alignas(64) float values[BLOCK_M * BLOCK_N] = {};
    StagedRows staged(b, storage, task);
    for (int64_t row = first_row(a.rows, part, parts); row < end; row += BLOCK_M) {
      staged.load(rows_from(row));
      for (int64_t turn = 0; turn < panels; ++turn) {
        if (row + BLOCK_M < end) prefetch(rows_from(row + BLOCK_M), turn, panels);
        const int64_t panel = first_panel + turn, column = panel * BLOCK_N;
        staged.multiply(panel, values);
        visit(Tile{values, row, column, rows_from(row).rows, std::min(BLOCK_N, b.columns - column), part});
      }
    }
  });
}

}  // namespace fastpref
