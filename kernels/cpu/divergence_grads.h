// From what a scan of two heads stored, and with no matmul: JSD's value, and the gradient of the policy's logits.
#pragma once

#include "two_heads.h"

namespace fastpref {

// The first four columns of a table with a row for each token, by panels.
inline std::vector<std::array<Lanes, 4>> by_panels(Matrix table) {
  std::vector<std::array<Lanes, 4>> panels(ceil_div(table.rows, BLOCK_N));
  for (int64_t first = 0; first < table.rows; first += BLOCK_N) {
    const Matrix fields = table.block(first, 0, BLOCK_N, 4).transposed();
    copy(fields, Matrix::dense(&panels[first / BLOCK_N], at::kFloat, fields.rows, fields.columns, BLOCK_N));
  }
  return panels;
}

// One vector of tokens in each row of a strip. The formulas here are long chains, which the processor overlaps only
// if they are cut into short loops over such columns.
union Column {
  Column() {}  // or each row would first be zeroed
  Vec& operator[](int64_t row) { return rows[row]; }
  const Vec& operator[](int64_t row) const { return rows[row]; }

  Vec rows[STRIP_ROWS];
};

struct Logprobs {
  Vec log_p(int64_t i) const { return x[i] + to_p; }

  Column x, log_q, gap;  // the policy's logit less its anchor, and δ. The reverse KL has no log q.
  Vec anchor, to_p;
};

// Reads the store a strip at a time. Meanwhile `prefetcher` asks for the strip below.
class StripReader {
 public:
  void read(const Store& store, int64_t row, int64_t first, const std::array<Lanes, 4>& panel_state) {
    const StoredStrip strip = store.at(row, first);
    state = &panel_state;
    tokens = strip.level.columns;
    level = whole_vectors(strip.level, padded[0]);
    gap = whole_vectors(strip.gap, padded[1]);
    copy(strip.anchors, Matrix::dense(anchors, at::kFloat, 2, BLOCK_N, BLOCK_N));
    prefetcher = {};
    if (row + STRIP_ROWS < store.rows) prefetcher.add(store.at(row + STRIP_ROWS, first).memory());
  }

  template <Kind KIND>
  void unpack(int64_t v, Logprobs& out) const {
    using Gap = std::conditional_t<KIND == Kind::reverse_kl, at::BFloat16, at::Half>;
    level.dtype == at::kFloat ? unpack<KIND, float, float>(v, out) : unpack<KIND, at::Half, Gap>(v, out);
  }

  int64_t tokens = 0;
  Prefetcher prefetcher;

 private:
  // The plane where it lies, or a copy if its rows end within a vector.
  static Matrix whole_vectors(Matrix plane, Lanes* spare) {
    if (plane.columns % LANES == 0) return plane;
    const Matrix wide = Matrix::dense(spare, at::kFloat, STRIP_ROWS, BLOCK_N, BLOCK_N);
    copy(plane, wide);
    return wide;
  }

  template <Kind KIND, class Level, class Gap>
  void unpack(int64_t v, Logprobs& out) const {
    const auto& [top, ref_top, log_total, log_ratio] = *state;
    const Vec x = anchors[0].vec(v) - top.vec(v), y = anchors[1].vec(v) - ref_top.vec(v), zero(0.f);
    const Vec to_q = y - (log_total.vec(v) - log_ratio.vec(v)), to_gap = x - y - log_ratio.vec(v);
    const Matrix levels = level, gaps = gap;  // copies, which no store can alias
    for (int64_t i = 0; i < STRIP_ROWS; ++i) {
      const Vec z = widened(levels.at<Level>(i, 0) + v * LANES), d = widened(gaps.at<Gap>(i, 0) + v * LANES);
      out.x[i] = KIND == Kind::reverse_kl ? z : z + clamp_max(d, zero);
      if (KIND != Kind::reverse_kl) out.log_q[i] = z - clamp_min(d, zero) + to_q;
      out.gap[i] = d + to_gap;
    }
    out.anchor = anchors[0].vec(v);
    out.to_p = x - log_total.vec(v);
  }

  const std::array<Lanes, 4>* state = nullptr;
  Matrix level, gap;
  Lanes anchors[2], padded[2][STRIP_ROWS];
};

// Calls `visit(reader, row, first token, part)` once `reader` holds each strip of the first `rows`.
template <class Visit>
void for_each_strip(const Store& store, int64_t rows, Matrix states, const Visit& visit) {
  const auto panels = by_panels(states);
  const Division division(rows, panels.size());
  in_parallel(division.threads(), [&](int64_t thread) {
    StripReader reader;
    const Range own = division.rows(thread), own_panels = division.panels(thread);
    for (int64_t row = own.first; row < own.end; row += STRIP_ROWS) {
      for (int64_t panel = own_panels.first; panel < own_panels.end; ++panel) {
        reader.read(store, row, panel * BLOCK_N, panels[panel]);
        visit(reader, row, panel * BLOCK_N, division.part(thread));
      }
    }
  });
}

// The mixture m = β · q + (1 − β) · p, relative to p. It comes from δ alone, so that what cancels between p and q
// cancels exactly.
struct Mixture {
  static constexpr float LEAST_GAP = -40;  // below it, p counts for nothing beside q

  // Unless it is `precise`, the logarithm is off by 1e-7. It is about β · δ where the heads agree.
  Mixture(const Column& gap, float beta, bool precise) : rest(1 - beta) {
    const Vec one(1.f);
    Column lost;  // by rounding m / p, where that is near 1
    for (int64_t i = 0; i < STRIP_ROWS; ++i) {
      const PowerOfTwo ratio(clamp_min(gap[i], Vec(LEAST_GAP)) * Vec(-LOG2E));
      share[i] = ratio.value() * Vec(beta);
      if (precise) lost[i] = clamp_max(ratio.less_1() * Vec(beta), one) - clamp_max(over(i) - one, one);
    }
    for (int64_t i = 0; i < STRIP_ROWS; ++i) log_over[i] = precise ? log(over(i)) + lost[i] : log(over(i));
  }

  Vec over(int64_t i) const { return share[i] + rest; }  // m / p

  const Vec rest;
  Column share, log_over;  // β · q / p, and log(m / p)
};

// A term of JSD cancels the less, the smaller β is. So above a half, the heads are SWAPPED and `beta` is 1 − β.
template <bool SWAPPED>
[[gnu::flatten]] void add_mixture_terms(StripReader& reader, float beta, std::array<Lanes, 3>& sums) {
  const Vec least(Mixture::LEAST_GAP), inverse(1 / beta);
  for (int64_t v = 0; v * LANES < reader.tokens; ++v) {
    Logprobs at;
    reader.unpack<Kind::jsd>(v, at);
    for (int64_t i = 0; SWAPPED && i < STRIP_ROWS; ++i) at.gap[i] = at.gap[i].neg();
    const Mixture m(at.gap, beta, /*precise=*/true);
    Vec value(0.f), direction(0.f), mass(0.f);
    for (int64_t i = 0; i < STRIP_ROWS; ++i) {
      reader.prefetcher.ask();
      const Vec log_first = SWAPPED ? at.log_q[i] : at.log_p(i), log_second = SWAPPED ? at.log_p(i) : at.log_q[i];
      const Vec first = exp(clamp_min(log_first, log_second + least)), gap = clamp_min(at.gap[i], least);
      const Vec p = SWAPPED ? first * m.share[i] * inverse : first;
      value = value - first * fmadd(m.share[i], gap, m.over(i) * m.log_over[i]);
      direction = direction - p * (SWAPPED ? m.log_over[i] + gap : m.log_over[i]);
      mass = mass + p;
    }
    sums[0].add(v, value);
    sums[1].add(v, direction);
    sums[2].add(v, mass);
  }
}

// Adds the mixture's terms to the [tokens, 3] `sums`.
inline void mixture_sums(const Store& store, Matrix states, double beta, Matrix sums) {
  const int64_t parts = row_parts(store.rows), panels = ceil_div(store.tokens, BLOCK_N);
  std::vector<std::array<Lanes, 3>> partial(parts * panels);
  for_each_strip(store, store.rows, states, [&](StripReader& reader, int64_t, int64_t first, int64_t part) {
    auto& own = partial[part * panels + first / BLOCK_N];
    beta > 0.5 ? add_mixture_terms<true>(reader, 1 - beta, own) : add_mixture_terms<false>(reader, beta, own);
  });
  in_parallel(store.tokens, [&](int64_t token) {
    for (int64_t part = 0; part < parts; ++part) {
      const auto& own = partial[part * panels + token / BLOCK_N];
      for (int64_t field = 0; field < 3; ++field) *sums.at<float>(token, field) += own[field][token % BLOCK_N];
    }
  });
}

// Writes a strip's gradient to `out`. With the `terms` (a, b, w, c), that is p · (a + b · log p) + w · ψ.
template <Kind KIND>
[[gnu::flatten]] void to_gradient(StripReader& reader, const Head head, const std::array<Lanes, 4>& terms, float beta,
                                  Matrix out) {
  alignas(64) float grads[STRIP_ROWS][BLOCK_N];
  Prefetcher prefetcher;
  prefetcher.add(out);
  const Vec cap(head.out_scale), inverse(1 / head.out_scale / head.out_scale);
  for (int64_t v = 0; v * LANES < reader.tokens; ++v) {
    const Vec a = terms[0].vec(v), b = terms[1].vec(v), w = terms[2].vec(v);
    Logprobs at;
    reader.unpack<KIND>(v, at);
    if constexpr (KIND == Kind::jsd) {  // then ψ is the reverse KL's, with m in place of q
      const Mixture m(at.gap, beta, /*precise=*/out.dtype != at::kBFloat16 || beta < 0.25f);
      for (int64_t i = 0; i < STRIP_ROWS; ++i) at.gap[i] = m.log_over[i].neg();
    }
    for (int64_t i = 0; i < STRIP_ROWS; ++i) {
      reader.prefetcher.ask();
      prefetcher.ask();
      const Vec log_p = at.log_p(i), p = exp(log_p), logit = at.x[i] + at.anchor;
      const Vec direction = KIND == Kind::forward_kl ? exp_difference(p, exp(at.log_q[i]), at.gap[i]) : p * at.gap[i];
      Vec grad = fmadd(p * log_p, b, fmadd(p, a, direction * w));
      if (head.tanh_scale) grad = grad * clamp_min((cap - logit) * (cap + logit) * inverse, Vec(0.f));
      grad.store(grads[i] + v * LANES);
    }
  }
  copy(Matrix::dense(grads, at::kFloat, out.rows, out.columns, BLOCK_N), out);
}

inline void divergence_grads(const Operands& policy, Kind kind, float beta, const Store& store, Matrix states,
                             Matrix terms, Matrix out) {
  const auto panels = by_panels(terms);
  out.rows = policy.weight.rows;
  for_each_strip(store, out.rows, states, [&](StripReader& reader, int64_t row, int64_t first, int64_t) {
    const Matrix place = out.block(row, first, STRIP_ROWS, BLOCK_N);
    with_kind(kind, [&]<Kind KIND>() { to_gradient<KIND>(reader, policy, panels[first / BLOCK_N], beta, place); });
  });
  for (int64_t token = 0; token < store.tokens; ++token) {
    if (const int64_t row = policy.label_row(token); policy.holds(row)) {
      set_entry(out, row, token, *terms.at<float>(token, 3));
    }
  }
}

}  // namespace fastpref
