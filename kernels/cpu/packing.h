// The two operands of a matmul, in the form that ATen's micro-kernel reads. They are either bfloat16, with the right
// one's rows interleaved in pairs as the bfloat16 instructions want them, or widened to float32 as they are copied.
#pragma once

#include "matrix.h"

namespace fastpref {

// Tuned on AMD EPYCs, where a panel is four vectors wide. Under AVX2, one of eight vectors is up to a tenth slower.
constexpr int64_t BLOCK_M = 192, BLOCK_N = LANES == 8 ? 32 : 64, BLOCK_K = 1024;
// ATen compiles and keeps a micro-kernel for each shape, so sizes are padded to these steps. AMX needs that of K.
constexpr int64_t STEP_M = 8, STEP_N = 16, STEP_K = 32;

inline at::ScalarType packed_dtype(bool paired) { return paired ? at::kBFloat16 : at::kFloat; }

// The right operand, in panels of BLOCK_N columns.
class Panels {
 public:
  static at::Tensor allocate(int64_t copies, int64_t rows, int64_t columns, bool paired) {
    return scratch({copies, ceil_div(columns, BLOCK_N) * round_up(rows, STEP_K), BLOCK_N}, packed_dtype(paired));
  }

  Panels(Matrix source, Matrix memory)
      : count(ceil_div(source.columns, BLOCK_N)),
        size_k(round_up(source.rows, STEP_K)),
        source(source),
        memory(memory) {}

  int64_t pieces() const { return size_k / STEP_K * count; }

  // Pieces are numbered in the order of the source's memory.
  void pack(int64_t first_piece, int64_t end) const {
    const int64_t steps = size_k / STEP_K;
    const bool by_rows = source.column_stride == 1;
    for (int64_t piece = first_piece; piece < end; ++piece) {
      const int64_t panel = by_rows ? piece % count : piece / steps;
      const int64_t k = (by_rows ? piece / count : piece % steps) * STEP_K;
      const Matrix from = source.block(k, panel * BLOCK_N, STEP_K, BLOCK_N);
      const Matrix to = memory.block(panel * size_k + k, 0, STEP_K, BLOCK_N);
      memory.dtype == at::kFloat ? copy_padded(from, to) : interleave(from, to);
    }
  }

  int64_t columns(int64_t panel) const { return std::min(BLOCK_N, source.columns - panel * BLOCK_N); }

  template <class T>
  const T* at(int64_t panel, int64_t k) const {
    return memory.at<T>(panel * size_k + k, 0);
  }

  const int64_t count, size_k;

 private:
  static void interleave(Matrix from, Matrix to) {
    alignas(64) uint16_t padded[STEP_K * BLOCK_N];
    if (from.column_stride != 1 || from.rows < STEP_K || from.columns < BLOCK_N) {
      const Matrix whole = Matrix::dense(padded, at::kBFloat16, STEP_K, BLOCK_N, BLOCK_N);
      copy_padded(from, whole);
      from = whole;
    }
    for (int64_t k = 0; k < STEP_K; k += 2) {
      const uint16_t *even = from.at<uint16_t>(k, 0), *odd = from.at<uint16_t>(k + 1, 0);
      auto* __restrict pairs = reinterpret_cast<uint32_t*>(to.row(k).data);
      for (int64_t j = 0; j < BLOCK_N; ++j) pairs[j] = even[j] | uint32_t(odd[j]) << 16;
    }
  }

  const Matrix source, memory;
};

// Panels that all threads pack together, and then all read.
struct SharedPanels {
  SharedPanels(Matrix source, bool paired)
      : storage(Panels::allocate(1, source.rows, source.columns, paired)), panels(source, Matrix::of(storage, 0)) {
    in_parallel_runs(panels.pieces(), [&](int64_t first, int64_t end) { panels.pack(first, end); });
  }

  const at::Tensor storage;
  const Panels panels;
};

// Up to BLOCK_M rows of the left operand, in dense blocks of BLOCK_K columns.
class StagedRows {
 public:
  // A row's stride is not a power of two, or the rows would compete for the same cache sets.
  static at::Tensor allocate(int64_t copies, int64_t size_k, bool paired) {
    const int64_t stride = std::min(BLOCK_K, round_up(size_k, STEP_K)) + STEP_K;
    return scratch({copies, ceil_div(size_k, BLOCK_K) * BLOCK_M, stride}, packed_dtype(paired));
  }

  explicit StagedRows(Matrix memory) : memory(memory) {}

  // Dense rows that need no conversion and no padding, as the head's usually are, are read where they lie. Any other
  // stride would be one more micro-kernel to compile and keep.
  void view_or_load(Matrix source) {
    const bool whole = source.rows % STEP_M == 0 && source.columns % STEP_K == 0;
    if (whole && source.dtype == memory.dtype && source.column_stride == 1 && source.row_stride == source.columns) {
      in_place = source;
    } else {
      load(source);
    }
  }

  // `source` goes to the rows from `first` on.
  void load(Matrix source, int64_t first = 0) {
    in_place.reset();
    rows = round_up(first + source.rows, STEP_M);
    size_k = round_up(source.columns, STEP_K);
    for (int64_t k = 0; k < size_k; k += BLOCK_K) {
      copy_padded(source.block(0, k, source.rows, BLOCK_K), block(k).block(first, 0, BLOCK_M, BLOCK_K));
    }
  }

  Matrix block(int64_t k) const {
    if (in_place) return in_place->block(0, k, BLOCK_M, BLOCK_K);
    return memory.block(k / BLOCK_K * BLOCK_M, 0, rows, std::min(BLOCK_K, size_k - k));
  }

 private:
  const Matrix memory;
  std::optional<Matrix> in_place;
  int64_t rows = 0, size_k = 0;
};

}  // namespace fastpref
