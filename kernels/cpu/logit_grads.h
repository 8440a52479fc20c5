// The logits' gradient: from recomputed tiles, or with no matmul from the exponentials that a scan stored.
#pragma once

#include "logits.h"

namespace fastpref {

// A token's gradient is e · (constant + slope · (raw − shift)), and `at_label` in its label's column.
struct GradientTerms {
  float constant, slope, at_label;
};

inline void logit_grads(const Operands& operands, const GradientTerms* terms, Matrix out) {
  const Vec scale(operands.out_scale * LOG2E);
  const bool has_softcap = operands.tanh_scale.has_value();
  for_each_logit_tile(operands, out, [&](const Tile tile, int64_t) {
    const Lanes shift = Lanes::gather(tile.column, tile.columns, [&](int64_t t) { return operands.states[t].shift; });
    const Lanes constant = Lanes::gather(tile.column, tile.columns, [&](int64_t t) { return terms[t].constant; });
    const Lanes slope = Lanes::gather(tile.column, tile.columns, [&](int64_t t) { return terms[t].slope; });
    map_tile(tile, out, [&](int64_t i, int64_t v) {
      const Vec raw = tile.vec(i, v), above = clamp_min(raw - shift.vec(v), Vec(MASKED)), e = exp2(above * scale);
      const Vec grad = fmadd(e * above, slope.vec(v), e * constant.vec(v));
      return has_softcap ? grad - grad * raw * raw : grad;
    });
    for_each_label(operands, tile, [&](int64_t token, float&) {
      const float raw = operands.states[token].label;
      set_entry(out, operands.label_row(token), token, terms[token].at_label * (has_softcap ? 1 - raw * raw : 1));
    });
  });
}

// There is no softcap, so log e is out_scale · (raw − shift). A token's one negative entry is its label's.
inline void exp_to_grads(const SoftmaxState* states, const GradientTerms* terms, float out_scale, Matrix stored,
                         Matrix out) {
  // The largest exponent, `top`, is known exactly. For a peaked token, its rounding would be most of the error.
  struct PanelTerms {
    Lanes constant, slope, at_label, top;
  };
  std::vector<PanelTerms> panels(ceil_div(stored.columns, BLOCK_N));
  for (int64_t token = 0; token < stored.columns; ++token) {
    PanelTerms& own = panels[token / BLOCK_N];
    const int64_t lane = token % BLOCK_N;
    own.constant[lane] = terms[token].constant;
    own.slope[lane] = terms[token].slope / out_scale;
    own.at_label[lane] = terms[token].at_label;
    own.top[lane] = std::max((states[token].row_max - states[token].shift) * out_scale, MASKED);
  }
  const Vec rounding(stored.dtype == at::kFloat ? 0x1p-24f : 0x1p-8f), zero(0.f);
  in_parallel_runs(ceil_div(stored.rows, SQUARE), [&](int64_t first, int64_t end) {
    TileReader reader(stored);
    for (int64_t row = first * SQUARE; row < end * SQUARE; row += SQUARE) {
      for (int64_t column = 0; column < stored.columns; column += BLOCK_N) {
        const Tile tile = reader.read(row, column);
        const PanelTerms& own = panels[column / BLOCK_N];
        map_tile(tile, out, [&](int64_t i, int64_t v) {
          const Vec e = tile.vec(i, v), rounded = log(e), top = own.top.vec(v);
          const Vec x = Vec::blendv(rounded, top, rounded > top - rounding);
          return Vec::blendv(fmadd(e * x, own.slope.vec(v), e * own.constant.vec(v)), own.at_label.vec(v), e < zero);
        });
      }
    }
  });
}

}  // namespace fastpref
