// Tiles of raw logits. Matrices of logits, their exponentials and their gradients are all [vocabulary, tokens] here.
#pragma once

#include "lanes.h"

namespace fastpref {

// One token's running softmax. The build names its fields, from their one definition in Python.
struct SoftmaxState {
  float FASTPREF_STATE_FIELDS;
};

// The head, or the part of it from vocabulary entry `start` on.
struct Head {
  Matrix weight;
  const float* bias;  // or null
  int64_t start;
  float out_scale;                  // a logit is this times its raw logit
  std::optional<float> tanh_scale;  // under a softcap, a raw logit is the tanh of this times the product

  bool holds(int64_t row) const { return 0 <= row && row < weight.rows; }

  Vec raw_logit(Vec product, int64_t row) const {
    if (bias) product = product + Vec(bias[row]);
    return tanh_scale ? tanh(product * Vec(*tanh_scale)) : product;
  }
};

// A head, and the tokens that it scores.
struct Operands : Head {
  Matrix hidden;
  const int64_t* labels;
  SoftmaxState* states;  // or null
  Route route;

  // The label's row of `weight`, which may lie outside it.
  int64_t label_row(int64_t token) const { return labels[token] - start; }
};

// From products, in place. The arguments are copies, which no store can alias.
inline void to_raw_logits(const Head head, const Tile tile) {
  if (!head.bias && !head.tanh_scale) return;
  for (int64_t i = 0; i < tile.rows; ++i) {
    for (int64_t j = i * BLOCK_N; j < (i + 1) * BLOCK_N; j += LANES) {
      head.raw_logit(Vec::loadu(tile.values + j), tile.row + i).store(tile.values + j);
    }
  }
}

// Calls `visit(tile, part)` for every tile of raw logits. `out` is the matrix that it writes, if any.
template <class Visit>
void for_each_logit_tile(const Operands& operands, Matrix out, const Visit& visit) {
  const Matrix tokens = operands.hidden.transposed();
  const auto step = [&](Multiplier& with, const Panels& b, const Tile& tile, Prefetcher& prefetcher, int64_t part) {
    with.multiply(b, tile.panel(), prefetcher);
    to_raw_logits(operands, tile);
    visit(tile, part);
  };
  for_each_tile(operands.weight, tokens, operands.route, out, step);
}

// Calls `visit(token, entry)` for each label that lies in the tile.
template <class Visit>
void for_each_label(const Operands& operands, const Tile& tile, const Visit& visit) {
  for (int64_t j = 0; j < tile.columns; ++j) {
    const int64_t i = operands.label_row(tile.column + j) - tile.row;
    if (0 <= i && i < tile.rows) visit(tile.column + j, tile.values[i * BLOCK_N + j]);
  }
}

// Starts each state at its label's raw logit, or at 0 if the label is elsewhere. That logit is a tile's diagonal and
// not a dot product, so that it is rounded exactly as the scan rounds the others.
inline void start_states(const Operands& operands) {
  static_assert(BLOCK_N <= BLOCK_M);
  const SharedPanels shared(operands.hidden.transposed(), operands.route);
  const Panels& panels = shared.panels;
  const int64_t threads = std::min<int64_t>(at::get_num_threads(), panels.count);
  const at::Tensor staging = StagedRows::allocate(threads, panels.size_k, operands.route);
  in_parallel(threads, [&](int64_t thread) {
    Multiplier multiplier(Matrix::of(staging, thread), operands.route);
    for (int64_t panel = thread; panel < panels.count; panel += threads) {
      const int64_t first = panel * BLOCK_N, count = panels.columns(panel);
      for (int64_t j = 0; j < count; ++j) {
        const int64_t row = operands.label_row(first + j);
        multiplier.staged.load(operands.weight.row(operands.holds(row) ? row : 0), j);
      }
      multiplier.multiply(panels, panel);
      for (int64_t j = 0; j < count; ++j) {
        SoftmaxState& state = operands.states[first + j] = {};
        const int64_t row = operands.label_row(first + j);
        if (operands.holds(row))
          operands.raw_logit(Vec(multiplier.values[j * BLOCK_N + j]), row).store(&state.label, 1);
        state.shift = std::max(state.label, MASKED);
        state.row_max = MASKED;
      }
    }
  });
}

}  // namespace fastpref
