// The fused matmul and online softmax: each tile of logits is summed while it is in cache, and never reaches memory.
//
// Each thread scans its own part of the vocabulary for all tokens, with sums of its own, 24 bytes a token. They are
// then merged in a fixed order. Asked to, a thread also stores the exponentials, times a softcap's derivative.
#pragma once

#include "logits.h"

namespace fastpref {

// One part's sums for the tokens of one panel.
struct PartialSums {
  float shift[BLOCK_N], row_max[BLOCK_N], sumexp[BLOCK_N], moment[BLOCK_N], squares[BLOCK_N], raw_sum[BLOCK_N];

  // Moves a token's shift up. Returns the factor by which its exponentials shrink.
  float move_shift(int64_t lane, float to, float out_scale) {
    const float distance = shift[lane] - to, factor = std::exp(distance * out_scale);
    moment[lane] = (moment[lane] + sumexp[lane] * distance) * factor;
    sumexp[lane] *= factor;
    squares[lane] *= factor * factor;
    shift[lane] = to;
    return factor;
  }
};

class Scan {
 public:
  // `products` holds sums of products with earlier exponentials. Without it, a scan that stores is the last one.
  Scan(const Operands& operands, bool stats, std::optional<Matrix> exp_logits, std::optional<Matrix> products)
      : operands(operands),
        stats(stats),
        exp_logits(exp_logits),
        products(products),
        parts(row_parts(operands.weight.rows)),
        panels(ceil_div(operands.hidden.rows, BLOCK_N)),
        storage(scratch({parts, panels, sizeof(PartialSums) / sizeof(float)}, at::kFloat)) {}

  void run() {
    for_each_token([&](int64_t token) { begin(token); });
    for_each_logit_tile(operands, exp_logits.value_or(Matrix{}), [&](const Tile& tile, int64_t part) {
      PartialSums& sums = sums_of(part, tile.column);
      if (stats) add_raw_logits(tile, sums);
      for_each_label(operands, tile, [](int64_t, float& entry) { entry = MASKED; });
      follow_maximum(tile, part, sums);
      stats ? exponentiate<true>(tile, sums) : exponentiate<false>(tile, sums);
      if (exp_logits) store(tile, *exp_logits);
    });
    for_each_token([&](int64_t token) { merge(token); });
  }

 private:
  // The first part continues the token's earlier sums.
  void begin(int64_t token) {
    const SoftmaxState& state = operands.states[token];
    const int64_t lane = token % BLOCK_N;
    for (int64_t part = 0; part < parts; ++part) {
      PartialSums& sums = lane ? sums_of(part, token) : sums_of(part, token) = {};
      sums.shift[lane] = state.shift;
      sums.row_max[lane] = state.row_max;
    }
    PartialSums& first = sums_of(0, token);
    first.sumexp[lane] = state.sumexp_others;
    first.moment[lane] = state.moment;
    first.squares[lane] = state.squares;
    first.raw_sum[lane] = state.raw_sum;
  }

  static void add_raw_logits(const Tile& tile, PartialSums& sums) {
    float totals[BLOCK_N] = {};
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; j < BLOCK_N; ++j) totals[j] += tile.values[i * BLOCK_N + j];
    }
    for (int64_t j = 0; j < BLOCK_N; ++j) sums.raw_sum[j] += totals[j];
  }

  // A shift moves only when an exponential would pass the headroom, which takes a log-prob below −33.
  void follow_maximum(const Tile& tile, int64_t part, PartialSums& sums) {
    Vec maxima[BLOCK_N / LANES];
    for (int64_t j = 0; j < BLOCK_N; j += LANES) maxima[j / LANES] = Vec::loadu(sums.row_max + j);
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t j = 0; j < BLOCK_N; j += LANES) {
        maxima[j / LANES] = clamp_min(maxima[j / LANES], Vec::loadu(tile.values + i * BLOCK_N + j));
      }
    }
    for (int64_t j = 0; j < BLOCK_N; j += LANES) maxima[j / LANES].store(sums.row_max + j);
    for (int64_t lane = 0; lane < tile.columns; ++lane) {
      if ((sums.row_max[lane] - sums.shift[lane]) * operands.out_scale > FASTPREF_HEADROOM) {
        const float factor = sums.move_shift(lane, sums.row_max[lane], operands.out_scale);
        rescale_stored(tile.column + lane, {columns_of(part).first, tile.row}, factor);
      }
    }
  }

  template <bool STATS>
  void exponentiate(const Tile& tile, PartialSums& sums) const {
    const Vec scale(operands.out_scale * LOG2E);
    const bool has_softcap = operands.tanh_scale && exp_logits;
    for (int64_t j = 0; j < tile.columns; j += LANES) {
      const Vec shift = Vec::loadu(sums.shift + j);
      Vec sumexp(0.f), moment(0.f), squares(0.f);
      for (float *entry = tile.values + j, *end = entry + tile.rows * BLOCK_N; entry < end; entry += BLOCK_N) {
        const Vec raw = Vec::loadu(entry), above = raw - shift, e = exp2(above * scale);
        sumexp = sumexp + e;
        if constexpr (STATS) {
          moment = fmadd(e, clamp_min(above, Vec(MASKED)), moment);  // a bias may ban a token with −inf
          squares = fmadd(e, e, squares);
        }
        (has_softcap ? e - e * raw * raw : e).store(entry);
      }
      (Vec::loadu(sums.sumexp + j) + sumexp).store(sums.sumexp + j);
      (Vec::loadu(sums.moment + j) + moment).store(sums.moment + j);
      (Vec::loadu(sums.squares + j) + squares).store(sums.squares + j);
    }
  }

  void merge(int64_t token) {
    const int64_t lane = token % BLOCK_N;
    SoftmaxState& state = operands.states[token];
    const float earlier_shift = state.shift;
    for (int64_t part = 0; part < parts; ++part) state.shift = std::max(state.shift, sums_of(part, token).shift[lane]);
    state.sumexp_others = state.moment = state.squares = state.raw_sum = 0;
    for (int64_t part = 0; part < parts; ++part) {
      PartialSums& sums = sums_of(part, token);
      if (sums.shift[lane] < state.shift) {
        const float factor = sums.move_shift(lane, state.shift, operands.out_scale);
        rescale_stored(token, columns_of(part), factor);
      }
      state.row_max = std::max(state.row_max, sums.row_max[lane]);
      state.sumexp_others += sums.sumexp[lane];
      state.moment += sums.moment[lane];
      state.squares += sums.squares[lane];
      state.raw_sum += sums.raw_sum[lane];
    }
    state.log_odds = (state.label - state.shift) * operands.out_scale - std::log(state.sumexp_others);

    if (products && earlier_shift < state.shift) {
      const Matrix row = products->row(token);
      scale_row(row, std::exp((earlier_shift - state.shift) * operands.out_scale), row);
    }
    if (const int64_t column = operands.label_row(token); exp_logits && !products && operands.holds(column)) {
      float entry = -state.sumexp_others * (operands.tanh_scale ? 1 - state.label * state.label : 1);
      copy(Matrix::dense(&entry, at::kFloat, 1, 1, 1), exp_logits->block(token, column, 1, 1));
    }
  }

  void rescale_stored(int64_t token, Range columns, float factor) const {
    if (!exp_logits) return;
    const Matrix row = exp_logits->block(token, columns.first, 1, columns.size());
    scale_row(row, factor, row);
  }

  template <class Visit>
  void for_each_token(const Visit& visit) const {
    in_parallel(panels, [&](int64_t panel) {
      const int64_t end = std::min((panel + 1) * BLOCK_N, operands.hidden.rows);
      for (int64_t token = panel * BLOCK_N; token < end; ++token) visit(token);
    });
  }

  Range columns_of(int64_t part) const { return share(operands.weight.rows, part, parts, SQUARE); }
  PartialSums& sums_of(int64_t part, int64_t token) const { return all_sums[part * panels + token / BLOCK_N]; }

  const Operands operands;
  const bool stats;
  const std::optional<Matrix> exp_logits, products;
  const int64_t parts, panels;
  const at::Tensor storage;
  PartialSums* const all_sums = static_cast<PartialSums*>(storage.data_ptr());
};

}  // namespace fastpref
