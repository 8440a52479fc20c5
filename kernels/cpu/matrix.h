// A strided view of any dtype, and the one copy that converts and transposes it. Everything else sees dense blocks.
#pragma once

#include <ATen/core/Tensor.h>

#include "runtime.h"
#include "vector_math.h"

namespace fastpref {

struct Matrix {
  char* data;
  at::ScalarType dtype;
  int64_t rows, columns, row_stride, column_stride;

  static Matrix of(const at::Tensor& t) {
    char* data = static_cast<char*>(const_cast<void*>(t.const_data_ptr()));
    return {data, t.scalar_type(), t.size(0), t.size(1), t.stride(0), t.stride(1)};
  }

  // One of the matrices of a three-dimensional tensor.
  static Matrix of(const at::Tensor& t, int64_t index) {
    char* data = static_cast<char*>(t.data_ptr()) + index * t.stride(0) * t.element_size();
    return {data, t.scalar_type(), t.size(1), t.size(2), t.stride(1), t.stride(2)};
  }

  static Matrix dense(void* data, at::ScalarType dtype, int64_t rows, int64_t columns, int64_t row_stride) {
    return {static_cast<char*>(data), dtype, rows, columns, row_stride, 1};
  }

  int64_t itemsize() const { return dtype == at::kFloat ? 4 : 2; }

  // At most `height` × `width`: it ends at the matrix's edges.
  Matrix block(int64_t row, int64_t column, int64_t height, int64_t width) const {
    char* first = data + (row * row_stride + column * column_stride) * itemsize();
    return {first, dtype, std::min(height, rows - row), std::min(width, columns - column), row_stride, column_stride};
  }

  Matrix row(int64_t index) const { return block(index, 0, 1, columns); }
  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  template <class T>
  T* at(int64_t row, int64_t column) const {
    return reinterpret_cast<T*>(data) + row * row_stride + column * column_stride;
  }
};

// Asks for the cache lines of up to three blocks, a few at a time, so that they arrive during other work.
class Prefetcher {
 public:
  // Queues a block, or the share of it that goes with these `steps` of `total`.
  void add(Matrix block, Range steps = {0, 1}, int64_t total = 1) {
    if (block.column_stride != 1) block = block.transposed();
    const Range rows{block.rows * steps.first / total, block.rows * steps.end / total};
    if (block.column_stride != 1 || rows.size() <= 0) return;
    const int64_t width = block.columns * block.itemsize(), stride = block.row_stride * block.itemsize();
    queue[count++] = {block.data + rows.first * stride, rows.size(), width, stride};
    lines += rows.size() * ceil_div(width, LINE);
  }

  C10_ALWAYS_INLINE void ask() {
    if (line >= end) {
      if (count == 0) return;
      Rows& rows = queue[count - 1];
      line = reinterpret_cast<uintptr_t>(rows.first) / LINE * LINE;
      end = reinterpret_cast<uintptr_t>(rows.first) + rows.width;
      rows.first += rows.stride;
      count -= --rows.left == 0;
    }
    __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
    line += LINE;
  }

  // One of this many shares of all that was queued.
  void ask_for_share(int64_t shares = 1) {
    for (int64_t i = ceil_div(lines, shares); i > 0; --i) ask();
    asm volatile("");  // or GCC may find that this function has no effect, and remove its calls
  }

 private:
  struct Rows {
    const char* first;
    int64_t left, width, stride;
  };
  static constexpr int64_t LINE = 64;
  Rows queue[3];  // the last is asked for first
  int64_t count = 0, lines = 0;
  uintptr_t line = 0, end = 0;
};

inline void prefetch(Matrix block) {
  Prefetcher prefetcher;
  prefetcher.add(block);
  prefetcher.ask_for_share();
}

// Calls `function` with a value of the C++ type of `dtype`.
template <class Function>
void with_type(at::ScalarType dtype, const Function& function) {
  if (dtype == at::kFloat) return function(float());
  if (dtype == at::kBFloat16) return function(at::BFloat16());
  TORCH_CHECK(dtype == at::kHalf, "The CPU kernels do not compute in ", dtype);
  function(at::Half());
}

constexpr int64_t SQUARE = 32;  // transposes go through registers in squares of this size

template <class From, class To>
C10_ALWAYS_INLINE void transpose_square(const From* from, int64_t from_stride, To* to, int64_t to_stride) {
  if constexpr (!std::is_same_v<From, float> && std::is_same_v<From, To>) {
    at::vec::transpose_mxn<To, SQUARE, SQUARE>(from, from_stride, to, to_stride);
  } else if constexpr (!std::is_same_v<From, float>) {
    alignas(64) float wide[SQUARE * SQUARE];
    for (int64_t i = 0; i < SQUARE; ++i) convert(from + i * from_stride, wide + i * SQUARE, SQUARE);
    transpose_square(wide, SQUARE, to, to_stride);
  } else if constexpr (!std::is_same_v<To, float>) {
    alignas(64) float wide[SQUARE * SQUARE];
    transpose_square(from, from_stride, wide, SQUARE);
    for (int64_t i = 0; i < SQUARE; ++i) convert(wide + i * SQUARE, to + i * to_stride, SQUARE);
  } else {
    for (int64_t i = 0; i < SQUARE; i += 16) {
      for (int64_t j = 0; j < SQUARE; j += 16) {
        at::vec::transpose_mxn<float, 16, 16>(from + i * from_stride + j, from_stride, to + j * to_stride + i,
                                              to_stride);
      }
    }
  }
}

template <class From, class To>
void copy_as(Matrix from, Matrix to) {
  if (from.column_stride == 1 && to.column_stride == 1) {
    for (int64_t i = 0; i < from.rows; ++i) convert(from.at<From>(i, 0), to.at<To>(i, 0), from.columns);
    return;
  }
  const bool is_transpose = from.row_stride == 1 && to.column_stride == 1;
  for (int64_t column = 0; column < from.columns; column += SQUARE) {
    for (int64_t row = 0; row < from.rows; row += SQUARE) {
      const Matrix square = from.block(row, column, SQUARE, SQUARE);
      if (is_transpose && square.rows == SQUARE && square.columns == SQUARE) {
        transpose_square(square.at<From>(0, 0), from.column_stride, to.at<To>(row, column), to.row_stride);
        continue;
      }
      for (int64_t j = 0; j < square.columns; ++j) {
        for (int64_t i = 0; i < square.rows; ++i) convert(square.at<From>(i, j), to.at<To>(row + i, column + j), 1);
      }
    }
  }
}

// Writes `from` to the top left of `to`. They have one dtype, or one of them is float.
inline void copy(Matrix from, Matrix to) {
  with_type(from.dtype == at::kFloat ? to.dtype : from.dtype, [&](auto narrow) {
    using T = decltype(narrow);
    if (from.dtype == to.dtype) return copy_as<T, T>(from, to);
    from.dtype == at::kFloat ? copy_as<float, T>(from, to) : copy_as<T, float>(from, to);
  });
}

inline void set_entry(Matrix out, int64_t row, int64_t column, float value) {
  with_type(out.dtype, [=]<class T>(T) { *out.at<T>(row, column) = static_cast<T>(value); });
}

// The same, with zeros in the rest of `to`, whose rows are contiguous.
inline void copy_padded(Matrix from, Matrix to) {
  for (int64_t i = from.columns < to.columns ? 0 : from.rows; i < to.rows; ++i) {
    const Matrix rest = to.block(i, i < from.rows ? from.columns : 0, 1, to.columns);
    std::memset(rest.data, 0, rest.columns * rest.itemsize());
  }
  copy(from, to);
}

// `to = function(from)` for two rows, which may be the same, in float and rounded once.
template <class Function>
void map_row(Matrix from, Matrix to, Function function) {
  constexpr int64_t STEP = 512;
  alignas(64) float wide[STEP];
  for (int64_t first = 0; first < from.columns; first += STEP) {
    const int64_t count = std::min(STEP, from.columns - first);
    std::fill(wide + count, wide + round_up(count, LANES), 0.f);
    copy(from.block(0, first, 1, count), Matrix::dense(wide, at::kFloat, 1, count, STEP));
    for (int64_t j = 0; j < count; j += LANES) function(Vec::loadu(wide + j)).store(wide + j);
    copy(Matrix::dense(wide, at::kFloat, 1, count, STEP), to.block(0, first, 1, count));
  }
}

inline void scale_row(Matrix from, float factor, Matrix to) {
  map_row(from, to, [factor](Vec values) { return values * Vec(factor); });
}

}  // namespace fastpref
