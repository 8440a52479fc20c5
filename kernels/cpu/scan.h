// The fused matmul and online softmax: each tile of logits is summed while it is in cache, and never reaches memory.
//
// Each thread scans its own part of the vocabulary for all tokens, with sums of its own, 24 bytes a token. They are
// then merged in a fixed order. Asked to, a thread also stores the exponentials, times a softcap's derivative.
#pragma once

#include "logits.h"

namespace fastpref {

// One part's sums for the tokens of one panel.
struct PartialSums {
  Lanes shift, row_max, sumexp, moment, squares, raw_sum;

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
  Scan(const Operands& operands, bool stats, Matrix exp_logits, Matrix products)
      : operands(operands),
        stats(stats),
        exp_logits(exp_logits),
        products(products),
        parts(row_parts(operands.weight.rows)),
        panels(ceil_div(operands.hidden.rows, BLOCK_N)),
        storage(scratch({parts, panels, sizeof(PartialSums) / sizeof(float)}, at::kFloat)) {}

  // `inspect(tile, part)` sees each tile of raw logits first.
  void run(c10::function_ref<void(const Tile&, int64_t)> inspect = {}) {
    in_parallel(panels, [&](int64_t panel) { begin(panel); });
    for_each_logit_tile(operands, exp_logits, [&](const Tile& tile, int64_t part) {
      PartialSums& sums = sums_of(part, tile.panel());
      if (inspect) inspect(tile, part);
      if (stats) add_raw_logits(tile, sums);
      for_each_label(operands, tile, [](int64_t, float& entry) { entry = MASKED; });
      while (!(stats ? exponentiate<true>(tile, sums) : exponentiate<false>(tile, sums))) {
        move_shifts(tile, part, sums);
      }
    });
    in_parallel(panels, [&](int64_t panel) { merge(panel); });
  }

 private:
  // The first part continues the tokens' earlier sums.
  void begin(int64_t panel) {
    for (int64_t part = 0; part < parts; ++part) {
      PartialSums& sums = sums_of(part, panel) = {};
      for (int64_t lane = 0; lane < tokens_in(panel); ++lane) {
        const SoftmaxState& state = operands.states[panel * BLOCK_N + lane];
        sums.shift[lane] = state.shift;
        sums.row_max[lane] = state.row_max;
        if (part > 0) continue;
        sums.sumexp[lane] = state.sumexp_others;
        sums.moment[lane] = state.moment;
        sums.squares[lane] = state.squares;
        sums.raw_sum[lane] = state.raw_sum;
      }
    }
  }

  static void add_raw_logits(const Tile tile, PartialSums& sums) {
    Running total;
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t v = 0; v < VECTORS; ++v) total[v] = total[v] + tile.vec(i, v);
    }
    total.add_to(sums.raw_sum);
  }

  // One pass finds the maxima and takes the exponentials, on the bet that none passes the headroom. That takes a
  // log-prob below −33. If one does, this leaves the sums as they were, and returns false.
  template <bool STATS>
  bool exponentiate(const Tile tile, PartialSums& sums) const {
    const Vec scale(operands.out_scale * LOG2E);
    const bool has_softcap = operands.tanh_scale && exp_logits.data;
    Running maxima(MASKED), sumexp, moment, squares;
    map_tile(tile, exp_logits, [&](int64_t i, int64_t v) {
      const Vec raw = tile.vec(i, v), above = raw - sums.shift.vec(v), e = exp2(above * scale);
      maxima[v] = clamp_min(maxima[v], raw);
      sumexp[v] = sumexp[v] + e;
      if constexpr (STATS) {
        moment[v] = fmadd(e, clamp_min(above, Vec(MASKED)), moment[v]);  // a bias may ban a token with −inf
        squares[v] = fmadd(e, e, squares[v]);
      }
      return has_softcap ? e - e * raw * raw : e;
    });
    for (int64_t v = 0; v < VECTORS; ++v) sums.row_max.set(v, clamp_min(sums.row_max.vec(v), maxima[v]));
    int overflows = 0;
    for (int64_t lane = 0; lane < tile.columns; ++lane) overflows += lacks_headroom(sums, lane);
    if (overflows) return false;
    sumexp.add_to(sums.sumexp);
    moment.add_to(sums.moment);
    squares.add_to(sums.squares);
    return true;
  }

  bool lacks_headroom(const PartialSums& sums, int64_t lane) const {
    return (sums.row_max[lane] - sums.shift[lane]) * operands.out_scale > FASTPREF_HEADROOM;
  }

  void move_shifts(const Tile& tile, int64_t part, PartialSums& sums) const {
    const Lanes factors = Lanes::gather(0, tile.columns, [&](int64_t lane) {
      return lacks_headroom(sums, lane) ? sums.move_shift(lane, sums.row_max[lane], operands.out_scale) : 1;
    });
    rescale_stored({rows_of(part).first, tile.row}, tile.column, factors);
  }

  void merge(int64_t panel) {
    const int64_t first = panel * BLOCK_N, count = tokens_in(panel);
    Lanes shift = sums_of(0, panel).shift;
    for (int64_t part = 1; part < parts; ++part) {
      for (int64_t v = 0; v < VECTORS; ++v) shift.set(v, clamp_min(shift.vec(v), sums_of(part, panel).shift.vec(v)));
    }
    for (int64_t part = 0; part < parts; ++part) {
      PartialSums& sums = sums_of(part, panel);
      const Lanes factors = Lanes::gather(0, count, [&](int64_t lane) {
        return sums.shift[lane] < shift[lane] ? sums.move_shift(lane, shift[lane], operands.out_scale) : 1;
      });
      if (std::count(factors.values, factors.values + count, 1.f) < count)
        rescale_stored(rows_of(part), first, factors);
    }
    for (int64_t lane = 0; lane < count; ++lane) finish(first + lane, shift[lane]);
  }

  // Adds up the parts' sums, which all have this shift.
  void finish(int64_t token, float shift) {
    SoftmaxState& state = operands.states[token];
    if (products.data && state.shift < shift) {
      scale_row(products.row(token), std::exp((state.shift - shift) * operands.out_scale), products.row(token));
    }
    state.shift = shift;
    state.sumexp_others = state.moment = state.squares = state.raw_sum = 0;
    for (int64_t part = 0, lane = token % BLOCK_N; part < parts; ++part) {
      const PartialSums& sums = sums_of(part, token / BLOCK_N);
      state.row_max = std::max(state.row_max, sums.row_max[lane]);
      state.sumexp_others += sums.sumexp[lane];
      state.moment += sums.moment[lane];
      state.squares += sums.squares[lane];
      state.raw_sum += sums.raw_sum[lane];
    }
    state.log_odds = (state.label - shift) * operands.out_scale - std::log(state.sumexp_others);
    if (const int64_t row = operands.label_row(token); exp_logits.data && !products.data && operands.holds(row)) {
      const float derivative = operands.tanh_scale ? 1 - state.label * state.label : 1;
      set_entry(exp_logits, row, token, -state.sumexp_others * derivative);
    }
  }

  // Multiplies these rows of the panel that starts at token `first` by a factor for each token.
  void rescale_stored(Range rows, int64_t first, const Lanes& factors) const {
    if (!exp_logits.data) return;
    const Matrix block = exp_logits.block(rows.first, first, rows.size(), BLOCK_N);
    TileReader reader(block);
    for (int64_t row = 0; row < block.rows; row += SQUARE) {
      const Tile tile = reader.read(row, 0);
      map_tile(tile, block, [&](int64_t i, int64_t v) { return tile.vec(i, v) * factors.vec(v); });
    }
  }

  int64_t tokens_in(int64_t panel) const { return std::min(BLOCK_N, operands.hidden.rows - panel * BLOCK_N); }
  Range rows_of(int64_t part) const { return Division(operands.weight.rows, panels).rows_of_part(part); }
  PartialSums& sums_of(int64_t part, int64_t panel) const { return all_sums[part * panels + panel]; }

  const Operands operands;
  const bool stats;
  const Matrix exp_logits, products;  // either may be absent
  const int64_t parts, panels;
  const at::Tensor storage;
  PartialSums* const all_sums = static_cast<PartialSums*>(storage.data_ptr());
};

}  // namespace fastpref
