// The logits' gradient: from recomputed tiles, or with no matmul from the exponentials that a scan stored.
#pragma once

#include "logits.h"

namespace fastpref {

// A token's gradient is e · (constant + slope · (raw − shift)), and `at_label` in its label's column.
struct GradientTerms {
  float constant, slope, at_label;
};

inline void logit_grads(const Operands& operands, const GradientTerms* terms, Matrix out) {
  for_each_logit_tile(operands, out, [&](const Tile& tile, int64_t) {
    const Vec scale(operands.out_scale * LOG2E);
    const bool has_softcap = operands.tanh_scale.has_value();
    float shifts[BLOCK_N] = {}, constants[BLOCK_N] = {}, slopes[BLOCK_N] = {};
    for (int64_t j = 0; j < tile.columns; ++j) {
      shifts[j] = operands.states[tile.column + j].shift;
      constants[j] = terms[tile.column + j].constant;
      slopes[j] = terms[tile.column + j].slope;
    }
    for (int64_t j = 0; j < tile.columns; j += LANES) {
      const Vec shift = Vec::loadu(shifts + j), constant = Vec::loadu(constants + j), slope = Vec::loadu(slopes + j);
      for (float *entry = tile.values + j, *end = entry + tile.rows * BLOCK_N; entry < end; entry += BLOCK_N) {
        const Vec raw = Vec::loadu(entry), above = clamp_min(raw - shift, Vec(MASKED)), e = exp2(above * scale);
        const Vec grad = fmadd(e * above, slope, e * constant);
        (has_softcap ? grad - grad * raw * raw : grad).store(entry);
      }
    }
    for_each_label(operands, tile, [&](int64_t token, float& entry) {
      const float raw = operands.states[token].label;
      entry = terms[token].at_label * (has_softcap ? 1 - raw * raw : 1);
    });
    store(tile, out);
  });
}

// There is no softcap, so log e is out_scale · (raw − shift). The one negative entry of a row is its label's.
inline void exp_to_grads(const SoftmaxState* states, const GradientTerms* terms, float out_scale, Matrix stored,
                         Matrix out) {
  const Vec rounding(stored.dtype == at::kFloat ? 0x1p-24f : 0x1p-8f), zero(0.f);
  in_parallel(stored.rows, [&](int64_t token) {
    const Vec constant(terms[token].constant), slope(terms[token].slope / out_scale), at_label(terms[token].at_label);
    // The largest exponent is known exactly. In a peaked row, its rounding would be most of the error.
    const Vec top(std::max((states[token].row_max - states[token].shift) * out_scale, MASKED));
    map_row(stored.row(token), out.row(token), [=](Vec e) {
      const Vec rounded = log(e), x = Vec::blendv(rounded, top, rounded > top - rounding);
      return Vec::blendv(fmadd(e * x, slope, e * constant), at_label, e < zero);
    });
  });
}

}  // namespace fastpref
