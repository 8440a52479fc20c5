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

struct Logprobs {
  Vec logit, log_p, log_q, gap;  // the policy's logit, and δ. The reverse KL has no log q.
};

// Reads the store a strip at a time, and meanwhile asks for the strip of the next panel.
class StripReader {
 public:
  void read(const Store& store, int64_t row, int64_t first, const std::array<Lanes, 4>& state) {
    const StoredStrip strip = store.at(row, first);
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
  C10_ALWAYS_INLINE Logprobs at(int64_t i, int64_t v) {
    prefetcher.ask();
    const Vec level = levels[i].vec(v), gap = gaps[i].vec(v), zero(0.f);
    const Vec x = KIND == Kind::reverse_kl ? level : level + clamp_max(gap, zero), y = level - clamp_min(gap, zero);
    return {x + offsets[v].logit, x + offsets[v].log_p, y + offsets[v].log_q, gap + offsets[v].gap};
  }

 private:
  Lanes levels[STRIP_ROWS], gaps[STRIP_ROWS];
  Logprobs offsets[VECTORS];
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
  Vec value, direction, p;  // of JSD; p · log(p / m); p
};

// All come from the larger probability and δ, so that what cancels between p and q cancels exactly.
C10_ALWAYS_INLINE MixtureTerms mixture_terms(Logprobs at, float beta) {
  const Vec one(1.f), zero(0.f), p_is_larger = at.gap > zero;
  const Vec larger = exp(clamp_min(at.log_p, at.log_q)), lag = at.gap.abs().neg(), ratio = exp(lag);
  const Vec share = Vec::blendv(Vec(1 - beta), Vec(beta), p_is_larger);  // of the smaller one
  const Vec shortfall = share * exp_difference(ratio, one, lag), is_near = shortfall > Vec(-0.5f);
  const Vec far = fmadd(share, ratio, Vec::blendv(Vec(beta), Vec(1 - beta), p_is_larger));
  const Vec mixture = Vec::blendv(far, one + shortfall, is_near);                    // m / larger
  const Vec log_mixture = log(mixture) + ((shortfall - (mixture - one)) & is_near);  // with what its rounding lost
  const Vec p = larger * Vec::blendv(ratio, one, p_is_larger);
  return {larger * (share * ratio * lag - mixture * log_mixture), p * (clamp_max(at.gap, zero) - log_mixture), p};
}

// Adds the mixture's terms to the [tokens, 3] `sums`.
inline void mixture_sums(const Store& store, Matrix states, float beta, Matrix sums) {
  const int64_t parts = row_parts(store.rows), panels = ceil_div(store.tokens, BLOCK_N);
  std::vector<std::array<Lanes, 3>> partial(parts * panels);
  for_each_strip(store, store.rows, states, [&](StripReader& reader, int64_t, int64_t first, int64_t part) {
    auto& [values, directions, masses] = partial[part * panels + first / BLOCK_N];
    for (int64_t v = 0; v < VECTORS; ++v) {
      MixtureTerms sum{0.f, 0.f, 0.f};
      for (int64_t i = 0; i < STRIP_ROWS; ++i) {
        const MixtureTerms each = mixture_terms(reader.at<Kind::jsd>(i, v), beta);
        sum = {sum.value + each.value, sum.direction + each.direction, sum.p + each.p};
      }
      values.add(v, sum.value);
      directions.add(v, sum.direction);
      masses.add(v, sum.p);
    }
  });
  in_parallel(store.tokens, [&](int64_t token) {
    for (int64_t part = 0; part < parts; ++part) {
      const auto& own = partial[part * panels + token / BLOCK_N];
      for (int64_t field = 0; field < 3; ++field) *sums.at<float>(token, field) += own[field][token % BLOCK_N];
    }
  });
}

// A token's `terms` are (a, b, w, c): its gradient is p · (a + b · log p) + w · ψ, and c at its label.
template <Kind KIND>
void divergence_grads(const Operands& policy, const Store& store, Matrix states, Matrix terms, float beta, Matrix out) {
  const auto panels = by_panels(terms);
  const int64_t size = policy.weight.rows;
  const bool has_softcap = policy.tanh_scale.has_value();
  const Vec cap(policy.out_scale), inverse(1 / policy.out_scale / policy.out_scale);
  for_each_strip(store, size, states, [&](StripReader& reader, int64_t row, int64_t first, int64_t) {
    const Lanes* own = panels[first / BLOCK_N].data();
    const Tile place{nullptr, row, first, std::min(STRIP_ROWS, size - row), std::min(BLOCK_N, store.tokens - first)};
    map_tile(place, out, [&](int64_t i, int64_t v) {
      const Logprobs at = reader.at<KIND>(i, v);
      Vec p, direction;
      if constexpr (KIND == Kind::jsd) {
        const MixtureTerms mixture = mixture_terms(at, beta);
        p = mixture.p;
        direction = mixture.direction;
      } else {
        p = exp(at.log_p);
        direction = KIND == Kind::reverse_kl ? p * at.gap : exp_difference(p, exp(at.log_q), at.gap);
      }
      const Vec grad = fmadd(p * at.log_p, own[1].vec(v), fmadd(p, own[0].vec(v), direction * own[2].vec(v)));
      return has_softcap ? grad * clamp_min((cap - at.logit) * (cap + at.logit) * inverse, Vec(0.f)) : grad;
    });
  });
  for (int64_t token = 0; token < store.tokens; ++token) {
    if (const int64_t row = policy.label_row(token); policy.holds(row)) {
      set_entry(out, row, token, *terms.at<float>(token, 3));
    }
  }
}

}  // namespace fastpref
