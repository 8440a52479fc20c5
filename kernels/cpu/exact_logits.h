// Logits in double precision, for two heads whose difference a float32 sum would blur. See `matmuls.difference_dtype`.
#pragma once

#include "two_heads.h"

namespace fastpref {

// One strip of one panel, from operands that were widened to float32.
class ExactLogits {
 public:
  // The staged rows from `first` on, of a `tile` whose own values are not read.
  ExactLogits(const Operands& head, const StagedRows& staged, const Panels& tokens, const Tile& tile, int64_t first) {
    const int64_t rows = std::clamp<int64_t>(tile.rows - first, 0, STRIP_ROWS), row = tile.row + first;
    for (int64_t k = 0; rows && k < tokens.rows(); k += DEPTH) {
      const Matrix left = staged.block(k / BLOCK_K * BLOCK_K).block(first, k % BLOCK_K, STRIP_ROWS, DEPTH);
      add_products(left, tokens.at<float>(tile.panel(), k), tile.columns);
    }
    for (int64_t i = 0; i < rows; ++i) to_logits(head, row + i, values[i]);
    for (int64_t i = rows; i < STRIP_ROWS; ++i) std::fill_n(values[i], BLOCK_N, MASKED);
    for (int64_t j = 0; j < tile.columns; ++j) {
      if (const int64_t i = head.label_row(tile.column + j) - row; 0 <= i && i < rows) values[i][j] = MASKED;
    }
  }

  // Rounds each token's logits once its anchor has been subtracted, as `divergence_state.anchored` does.
  void round(float* __restrict less_anchor, float* __restrict anchors) const {
    double tops[BLOCK_N];
    std::fill_n(tops, BLOCK_N, MASKED);
    for (const auto& row : values) {
      for (int64_t j = 0; j < BLOCK_N; ++j) tops[j] = std::max(tops[j], row[j]);
    }
    for (int64_t j = 0; j < BLOCK_N; ++j) {
      anchors[j] = tops[j];
      if (std::abs(tops[j]) < FASTPREF_COARSE) tops[j] = anchors[j];
    }
    for (const auto& row : values) {
      for (int64_t j = 0; j < BLOCK_N; ++j) *less_anchor++ = row[j] - tops[j];
    }
  }

 private:
  using Doubles = at::vec::Vectorized<double>;
  static constexpr int64_t SIZE = Doubles::size(), DEPTH = 64, HEIGHT = 4, WIDTH = LANES == 16 ? 4 : 2;
  static_assert(BLOCK_K % DEPTH == 0 && STEP_M % HEIGHT == 0);

  void add_products(Matrix left, const float* panel, int64_t columns) {
    alignas(64) double a[HEIGHT][DEPTH], b[DEPTH][BLOCK_N];
    std::copy_n(panel, left.columns * BLOCK_N, &b[0][0]);
    for (int64_t row = 0; row < left.rows; row += HEIGHT) {
      for (int64_t i = 0; i < HEIGHT; ++i) std::copy_n(left.at<float>(row + i, 0), left.columns, a[i]);
      for (int64_t column = 0; column < columns; column += WIDTH * SIZE) {
        const auto place = [&](int64_t n) { return &values[row + n / WIDTH][column + n % WIDTH * SIZE]; };
        Doubles sums[HEIGHT * WIDTH];
        unrolled<HEIGHT * WIDTH>([&](int64_t n) { sums[n] = Doubles::loadu(place(n)); });
        for (int64_t k = 0; k < left.columns; ++k) {
          unrolled<HEIGHT * WIDTH>([&](int64_t n) {
            sums[n] = fmadd(Doubles(a[n / WIDTH][k]), Doubles::loadu(&b[k][column + n % WIDTH * SIZE]), sums[n]);
          });
        }
        unrolled<HEIGHT * WIDTH>([&](int64_t n) { sums[n].store(place(n)); });
      }
    }
  }

  static void to_logits(const Head& head, int64_t row, double* products) {
    for (int64_t j = 0; j < BLOCK_N; j += SIZE) {
      Doubles raw = Doubles::loadu(products + j) + Doubles(head.bias ? head.bias[row] : 0);
      if (head.tanh_scale) raw = (raw * Doubles(*head.tanh_scale)).tanh();
      clamp_min(raw * Doubles(head.out_scale), Doubles(MASKED)).store(products + j);
    }
  }

  alignas(64) double values[STRIP_ROWS][BLOCK_N] = {};
};

}  // namespace fastpref
