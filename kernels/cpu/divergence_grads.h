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

// One vector of tokens in several rows. The formulas here are long chains, which the processor overlaps only if their
// steps alternate.
constexpr int64_t ABREAST = 4;
using Abreast = at::vec::VectorizedN<float, ABREAST>;

template <class Function>
C10_ALWAYS_INLINE Abreast abreast(const Function& row) {
  Abreast rows;
  unrolled<ABREAST>([&](int64_t i) { rows[i] = row(i); });
  return rows;
}

C10_ALWAYS_INLINE Abreast repeated(Vec each) {
  return abreast([&](int64_t) { return each; });
}

C10_ALWAYS_INLINE Abreast exp(const Abreast& x) {
  return abreast([&](int64_t i) { return exp(x[i]); });
}

C10_ALWAYS_INLINE Abreast log(const Abreast& x) {
  return abreast([&](int64_t i) { return log(x[i]); });
}

template <class V>
struct Logprobs {
  V logit, log_p, log_q, gap;  // the policy's logit, and δ. The reverse KL has no log q.
};

// Reads the store a strip at a time, and meanwhile asks for the strip of the next panel.
class StripReader {
 public:
  void read(const Store& store, int64_t row, int64_t first, const std::array<Lanes, 4>& state) {
    const StoredStrip strip = store.at(row, first);
    tokens = strip.level.columns;
    Lanes anchors[2];
    copy(strip.level, Matrix::dense(levels, at::kFloat, STRIP_ROWS, BLOCK_N, BLOCK_N));
    copy(strip.gap, Matrix::dense(gaps, at::kFloat, STRIP_ROWS, BLOCK_N, BLOCK_N));
    copy(strip.anchors, Matrix::dense(anchors, at::kFloat, 2, BLOCK_N, BLOCK_N));
    const auto& [top, ref_top, log_total, log_ratio] = state;
    for (int64_t v = 0; v < VECTORS; ++v) {
      const Vec x = anchors[0].vec(v) - top.vec(v), y = anchors[1].vec(v) - ref_top.vec(v);
      offsets[v] = {anchors[0].vec(v), x - log_total.vec(v), y - (log_total.vec(v) - log_ratio.vec(v)),
                    x - y - log_ratio.vec(v)};
    }
    prefetcher = {};
    if (first + BLOCK_N < store.tokens) {
      prefetcher.add(store.at(row, first + BLOCK_N).memory());
    } else if (row + STRIP_ROWS < store.rows) {
      prefetcher.add(store.at(row + STRIP_ROWS, 0).memory());
    }
  }

  template <Kind KIND>
  Logprobs<Abreast> at(int64_t row, int64_t v) {
    unrolled<ABREAST>([&](int64_t) { prefetcher.ask(); });
    const Abreast level = abreast([&](int64_t i) { return levels[row + i].vec(v); }), zero(0.f);
    const Abreast gap = abreast([&](int64_t i) { return gaps[row + i].vec(v); });
    const Abreast x = KIND == Kind::reverse_kl ? level : level + clamp_max(gap, zero), y = level - clamp_min(gap, zero);
    const Logprobs<Vec>& to = offsets[v];
    return {x + repeated(to.logit), x + repeated(to.log_p), y + repeated(to.log_q), gap + repeated(to.gap)};
  }

  int64_t tokens = 0;
  Lanes levels[STRIP_ROWS];  // which may be overwritten once they are read

 private:
  Lanes gaps[STRIP_ROWS];
  Logprobs<Vec> offsets[VECTORS];
  Prefetcher prefetcher;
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

struct MixtureTerms {
  Abreast value, direction, p;  // of JSD; p · log(p / m); p
};

// All come from the larger probability and δ, so that what cancels between p and q cancels exactly.
C10_ALWAYS_INLINE MixtureTerms mixture_terms(const Logprobs<Abreast>& at, float beta) {
  const Abreast one(1.f), zero(0.f), p_is_larger = at.gap > zero;
  const Abreast larger = exp(clamp_min(at.log_p, at.log_q)), lag = at.gap.abs().neg(), ratio = exp(lag);
  const Abreast share = Abreast::blendv(Abreast(1 - beta), Abreast(beta), p_is_larger);  // of the smaller one
  const Abreast shortfall = share * exp_difference(ratio, one, lag), is_near = shortfall > Abreast(-0.5f);
  const Abreast far = fmadd(share, ratio, Abreast::blendv(Abreast(beta), Abreast(1 - beta), p_is_larger));
  const Abreast mixture = Abreast::blendv(far, one + shortfall, is_near);                // m / larger
  const Abreast log_mixture = log(mixture) + ((shortfall - (mixture - one)) & is_near);  // with what its rounding lost
  const Abreast p = larger * Abreast::blendv(ratio, one, p_is_larger);
  return {larger * (share * ratio * lag - mixture * log_mixture), p * (clamp_max(at.gap, zero) - log_mixture), p};
}

[[gnu::flatten]] inline void add_mixture_terms(StripReader& reader, float beta, std::array<Lanes, 3>& sums) {
  for (int64_t v = 0; v * LANES < reader.tokens; ++v) {
    Vec value(0.f), direction(0.f), mass(0.f);
    for (int64_t row = 0; row < STRIP_ROWS; row += ABREAST) {
      const MixtureTerms terms = mixture_terms(reader.at<Kind::jsd>(row, v), beta);
      unrolled<ABREAST>([&](int64_t i) {
        value = value + terms.value[i];
        direction = direction + terms.direction[i];
        mass = mass + terms.p[i];
      });
    }
    sums[0].add(v, value);
    sums[1].add(v, direction);
    sums[2].add(v, mass);
  }
}

// Adds the mixture's terms to the [tokens, 3] `sums`.
inline void mixture_sums(const Store& store, Matrix states, float beta, Matrix sums) {
  const int64_t parts = row_parts(store.rows), panels = ceil_div(store.tokens, BLOCK_N);
  std::vector<std::array<Lanes, 3>> partial(parts * panels);
  for_each_strip(store, store.rows, states, [&](StripReader& reader, int64_t, int64_t first, int64_t part) {
    add_mixture_terms(reader, beta, partial[part * panels + first / BLOCK_N]);
  });
  in_parallel(store.tokens, [&](int64_t token) {
    for (int64_t part = 0; part < parts; ++part) {
      const auto& own = partial[part * panels + token / BLOCK_N];
      for (int64_t field = 0; field < 3; ++field) *sums.at<float>(token, field) += own[field][token % BLOCK_N];
    }
  });
}

// Turns a strip's levels into its gradient. With the `terms` (a, b, w, c), that is p · (a + b · log p) + w · ψ.
template <Kind KIND>
[[gnu::flatten]] void to_gradient(StripReader& reader, const Head head, const std::array<Lanes, 4>& terms, float beta) {
  const Abreast cap(head.out_scale), inverse(1 / head.out_scale / head.out_scale);
  for (int64_t v = 0; v * LANES < reader.tokens; ++v) {
    const Abreast a = repeated(terms[0].vec(v)), b = repeated(terms[1].vec(v)), w = repeated(terms[2].vec(v));
    for (int64_t row = 0; row < STRIP_ROWS; row += ABREAST) {
      const Logprobs<Abreast> at = reader.at<KIND>(row, v);
      Abreast p, direction;
      if constexpr (KIND == Kind::jsd) {
        const MixtureTerms mixture = mixture_terms(at, beta);
        p = mixture.p;
        direction = mixture.direction;
      } else {
        p = exp(at.log_p);
        direction = KIND == Kind::reverse_kl ? p * at.gap : exp_difference(p, exp(at.log_q), at.gap);
      }
      Abreast grad = fmadd(p * at.log_p, b, fmadd(p, a, direction * w));
      if (head.tanh_scale) grad = grad * clamp_min((cap - at.logit) * (cap + at.logit) * inverse, Abreast(0.f));
      unrolled<ABREAST>([&](int64_t i) { reader.levels[row + i].set(v, grad[i]); });
    }
  }
}

inline void divergence_grads(const Operands& policy, Kind kind, float beta, const Store& store, Matrix states,
                             Matrix terms, Matrix out) {
  const auto panels = by_panels(terms);
  out.rows = policy.weight.rows;
  for_each_strip(store, out.rows, states, [&](StripReader& reader, int64_t row, int64_t first, int64_t) {
    with_kind(kind, [&]<Kind KIND>() { to_gradient<KIND>(reader, policy, panels[first / BLOCK_N], beta); });
    const Matrix place = out.block(row, first, STRIP_ROWS, BLOCK_N);
    copy(Matrix::dense(reader.levels, at::kFloat, place.rows, place.columns, BLOCK_N), place);
  });
  for (int64_t token = 0; token < store.tokens; ++token) {
    if (const int64_t row = policy.label_row(token); policy.holds(row)) {
      set_entry(out, row, token, *terms.at<float>(token, 3));
    }
  }
}

}  // namespace fastpref
