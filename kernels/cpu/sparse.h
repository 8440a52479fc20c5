// Products with a few chosen rows of a matrix. They wait on memory, so each asks for a later row while it works.
#pragma once

#include "logits.h"

namespace fastpref {

constexpr int64_t LOOKAHEAD = 6;  // rows

// One row as floats, padded with zeros to whole vectors.
class WideRow {
 public:
  explicit WideRow(int64_t size) : size(size), values(ceil_div(size, LANES), Vec(0.f)) {}

  Matrix matrix() { return Matrix::dense(values.data(), at::kFloat, 1, size, size); }
  void load(Matrix source, int64_t row) { copy(source.row(row), matrix()); }
  void clear() { std::fill(values.begin(), values.end(), Vec(0.f)); }

  void add(const WideRow& other, float factor) {
    std::transform(values.begin(), values.end(), other.values.begin(), values.begin(),
                   [factor](Vec own, Vec addend) { return fmadd(addend, Vec(factor), own); });
  }

  float dot(const WideRow& other) const {
    Vec sum(0.f);
    for (size_t i = 0; i < values.size(); ++i) sum = fmadd(values[i], other.values[i], sum);
    return at::vec::vec_reduce_all<float>(std::plus<Vec>(), sum);
  }

 private:
  const int64_t size;
  std::vector<Vec> values;
};

// `out[token, k]` is the raw logit at `ids[token, k]`, or 0 if that lies outside this part of the head.
inline void gather_logits(const Head& head, Matrix hidden, const int64_t* ids, int64_t per_token, float* out) {
  in_parallel_runs(hidden.rows, [&](int64_t first, int64_t end) {
    WideRow state(hidden.columns), weights(hidden.columns);
    for (int64_t i = first * per_token; i < end * per_token; ++i) {
      if (i % per_token == 0) state.load(hidden, i / per_token);
      if (const int64_t later = ids[std::min(i + LOOKAHEAD, end * per_token - 1)] - head.start; head.holds(later)) {
        prefetch(head.weight.row(later));
      }
      out[i] = 0;
      if (const int64_t row = ids[i] - head.start; head.holds(row)) {
        weights.load(head.weight, row);
        head.raw_logit(Vec(state.dot(weights)), row).store(out + i, 1);
      }
    }
  });
}

// Row i of a sparse matrix holds `values[j]` in column `index[j]`, for j from `offsets[i]` to `offsets[i + 1]`.
struct SparseRows {
  const int64_t *offsets, *index;  // a negative index is skipped
  const float* values;
};

inline void sparse_multiply_into(Matrix out, SparseRows a, Matrix b, bool add) {
  in_parallel_runs(out.rows, [&](int64_t first, int64_t end) {
    WideRow sum(b.columns), term(b.columns);
    for (int64_t i = first; i < end; ++i) {
      if (add && a.offsets[i] == a.offsets[i + 1]) continue;
      add ? sum.load(out, i) : sum.clear();
      for (int64_t j = a.offsets[i]; j < a.offsets[i + 1]; ++j) {
        if (const int64_t later = a.index[std::min(j + LOOKAHEAD, a.offsets[end] - 1)]; later >= 0)
          prefetch(b.row(later));
        if (a.index[j] < 0) continue;
        term.load(b, a.index[j]);
        sum.add(term, a.values[j]);
      }
      copy(sum.matrix(), out.row(i));
    }
  });
}

}  // namespace fastpref
