// The two operands of a matmul, in the form that a micro-kernel reads. They are either bfloat16, with neighbours along
// the sum side by side as the bfloat16 instructions want them, or widened to float32 as they are copied.
#pragma once

#include "matrix.h"

namespace fastpref {

// Tuned on AMD EPYCs, where a panel is four vectors wide. Under AVX2, one of eight vectors is up to a tenth slower.
constexpr int64_t BLOCK_M = 192, BLOCK_N = LANES == 8 ? 32 : 64, BLOCK_K = 1024;
// ATen compiles and keeps a micro-kernel for each shape, so sizes are padded to these steps. AMX needs that of K.
constexpr int64_t STEP_M = 8, STEP_N = 16, STEP_K = 32;
// `dot_products` takes DOT_ROWS rows at once. A transposed left operand is interleaved for it in pieces of PIECE rows.
constexpr int64_t DOT_ROWS = 12, PIECE = BLOCK_M / 2;

// Which micro-kernel multiplies. The backend chooses.
enum class Route {
  widened,  // ATen's, in float32
  tiles,    // ATen's, in bfloat16, which it multiplies on AMX
  dots,     // `dot_products`
};

inline at::ScalarType packed_dtype(Route route) { return route == Route::widened ? at::kFloat : at::kBFloat16; }

using Pair [[gnu::may_alias]] = uint32_t;  // two bfloat16 values

// Pairs two rows of at most 2 · LANES values, with zeros past `count`.
C10_ALWAYS_INLINE void interleave_rows(const at::BFloat16* even, const at::BFloat16* odd, int64_t count, Pair* to) {
  using Halves = at::vec::Vectorized<at::BFloat16>;
  alignas(64) uint16_t rows[2][2 * LANES];
  Halves::loadu(even, count).store(rows[0]);
  Halves::loadu(odd, count).store(rows[1]);
  for (int64_t j = 0; j < 2 * LANES; ++j) to[j] = rows[0][j] | uint32_t(rows[1][j]) << 16;
}

// Pairs the rows of a block of at most STEP_K × COLUMNS, with zeros past its edges.
template <int64_t COLUMNS>
void interleave(Matrix from, Pair* __restrict to) {
  alignas(64) uint16_t padded[STEP_K * COLUMNS];
  if (from.column_stride != 1 || from.rows < STEP_K) {
    const Matrix whole = Matrix::dense(padded, at::kBFloat16, STEP_K, COLUMNS, COLUMNS);
    copy_padded(from, whole);
    from = whole;
  }
  for (int64_t k = 0; k < STEP_K; k += 2, to += COLUMNS) {
    const at::BFloat16 *even = from.at<at::BFloat16>(k, 0), *odd = from.at<at::BFloat16>(k + 1, 0);
    unrolled<COLUMNS / (2 * LANES)>([&](int64_t piece) {
      const int64_t j = piece * 2 * LANES;
      interleave_rows(even + j, odd + j, std::clamp<int64_t>(from.columns - j, 0, 2 * LANES), to + j);
    });
  }
}

// The right operand, in panels of BLOCK_N columns.
class Panels {
 public:
  static at::Tensor allocate(int64_t copies, int64_t rows, int64_t columns, Route route) {
    return scratch({copies, ceil_div(columns, BLOCK_N) * round_up(rows, STEP_K), BLOCK_N}, packed_dtype(route));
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
      memory.dtype == at::kFloat ? copy_padded(from, to) : interleave<BLOCK_N>(from, reinterpret_cast<Pair*>(to.data));
    }
  }

  int64_t rows() const { return source.rows; }
  int64_t columns(int64_t panel) const { return std::min(BLOCK_N, source.columns - panel * BLOCK_N); }

  // Queues as much of `block` as this panel is of the work in `panels`.
  void prefetch_share(Prefetcher& prefetcher, Matrix block, int64_t panel, Range panels) const {
    const int64_t before = (panel - panels.first) * BLOCK_N;
    prefetcher.add(block, {before, before + columns(panel)}, (panels.size() - 1) * BLOCK_N + columns(panels.end - 1));
  }

  template <class T>
  const T* at(int64_t panel, int64_t k) const {
    return memory.at<T>(panel * size_k + k, 0);
  }

  const int64_t count, size_k;

 private:
  const Matrix source, memory;
};

// Panels that all threads pack together, and then all read.
struct SharedPanels {
  SharedPanels(Matrix source, Route route)
      : storage(Panels::allocate(1, source.rows, source.columns, route)), panels(source, Matrix::of(storage, 0)) {
    in_parallel_runs(panels.pieces(), [&](int64_t first, int64_t end) { panels.pack(first, end); });
  }

  const at::Tensor storage;
  const Panels panels;
};

// Up to BLOCK_M rows of the left operand, in dense blocks of BLOCK_K columns.
class StagedRows {
 public:
  // A row's stride is not a power of two, or the rows would compete for the same cache sets.
  static at::Tensor allocate(int64_t copies, int64_t size_k, Route route) {
    const int64_t stride = std::min(BLOCK_K, round_up(size_k, STEP_K)) + STEP_K;
    return scratch({copies, ceil_div(size_k, BLOCK_K) * BLOCK_M, stride}, packed_dtype(route));
  }

  StagedRows(Matrix memory, Route route) : route(route), memory(memory) {}

  // Dense rows that need no conversion and no padding, as the head's usually are, are read where they lie. Any other
  // stride would be one more micro-kernel to compile and keep.
  void view_or_load(Matrix source) {
    const bool whole = source.rows % step_m == 0 && source.columns % STEP_K == 0;
    if (whole && source.dtype == memory.dtype && source.column_stride == 1 && source.row_stride == source.columns) {
      in_place = source;
      interleaved = false;
    } else if (route == Route::dots && source.row_stride == 1 && source.column_stride != 1) {
      load_interleaved(source);
    } else {
      load(source);
    }
  }

  // `source` goes to the rows from `first` on.
  void load(Matrix source, int64_t first = 0) {
    resize(first + source.rows, source.columns, false);
    for (int64_t k = 0; k < size_k; k += BLOCK_K) {
      copy_padded(source.block(0, k, source.rows, BLOCK_K), block(k).block(first, 0, BLOCK_M, BLOCK_K));
    }
  }

  Matrix block(int64_t k) const {
    if (in_place) return in_place->block(0, k, BLOCK_M, BLOCK_K);
    return memory.block(k / BLOCK_K * BLOCK_M, 0, rows, std::min(BLOCK_K, size_k - k));
  }

  // The first pair of a row of `block(k)`.
  Pair* pairs(int64_t k, int64_t row) const {
    const int64_t within = interleaved ? row % PIECE : 0;
    return reinterpret_cast<Pair*>(block(k).row(row - within).data) + within;
  }

  const Route route;
  bool interleaved = false;  // then each piece holds its rows' first pairs, their second pairs, and so on

 private:
  // To pair up a transposed source where it lies costs a fraction of transposing it.
  void load_interleaved(Matrix source) {
    resize(source.rows, source.columns, true);
    for (int64_t k = 0; k < size_k; k += STEP_K) {
      for (int64_t row = 0; row < source.rows; row += PIECE) {
        Pair* to = pairs(k / BLOCK_K * BLOCK_K, row) + k % BLOCK_K / 2 * PIECE;
        interleave<PIECE>(source.block(row, k, PIECE, STEP_K).transposed(), to);
      }
    }
  }

  void resize(int64_t height, int64_t width, bool will_interleave) {
    in_place.reset();
    interleaved = will_interleave;
    rows = round_up(height, step_m);
    size_k = round_up(width, STEP_K);
  }

  const Matrix memory;
  const int64_t step_m = route == Route::dots ? DOT_ROWS : STEP_M;
  std::optional<Matrix> in_place;
  int64_t rows = 0, size_k = 0;
};

}  // namespace fastpref
