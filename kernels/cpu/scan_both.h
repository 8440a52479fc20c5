// The scan of two heads: both matmuls' tiles are compared while they are in cache, and neither reaches memory.
//
// Each strip is summed against its own maxima and then merged into its part's sums, so nothing stored is ever rescaled.
#pragma once

#include "exact_logits.h"

namespace fastpref {

// The sums over a set of vocabulary entries, for a vector of tokens.
struct TwoHeadSums {
  Vec FASTPREF_SUMS_FIELDS;

  static TwoHeadSums none() { return {MASKED, MASKED, 0.f, 0.f, 0.f, 0.f, 0.f}; }

  void merge(const TwoHeadSums& other, Kind kind) {
    TwoHeadSums both = none();
    both.top = clamp_min(top, other.top);
    both.ref_top = clamp_min(ref_top, other.ref_top);
    for (const TwoHeadSums* part : {static_cast<const TwoHeadSums*>(this), &other}) {
      const Vec x = part->top - both.top, y = part->ref_top - both.ref_top, factor = exp(x), ref_factor = exp(y);
      both.sumexp = fmadd(factor, part->sumexp, both.sumexp);
      both.ref_sumexp = fmadd(ref_factor, part->ref_sumexp, both.ref_sumexp);
      both.moment = both.moment + factor * fmadd(part->sumexp, x, part->moment);
      both.excess = both.excess + factor * part->excess + exp_difference(factor, ref_factor, x - y) * part->ref_sumexp;
      both.gap = both.gap + (kind == Kind::forward_kl ? ref_factor * fmadd(part->ref_sumexp, x - y, part->gap)
                                                      : factor * fmadd(part->sumexp, x - y, part->gap));
    }
    *this = both;
  }
};

class ScanBoth {
 public:
  ScanBoth(const Operands& policy, const Operands& ref, Kind kind, std::optional<Store> store)
      : heads{policy, ref},
        kind(kind),
        store(store),
        size(policy.weight.rows),
        panels(ceil_div(policy.hidden.rows, BLOCK_N)),
        division(size, panels),
        storage(scratch({division.parts, panels * VECTORS, sizeof(TwoHeadSums) / sizeof(float)}, at::kFloat)) {
    std::fill_n(sums_of(0, 0), division.parts * panels * VECTORS, TwoHeadSums::none());
  }

  void run() {
    const Route route = heads[0].route;
    const SharedPanels tokens[] = {{heads[0].hidden.transposed(), route}, {heads[1].hidden.transposed(), route}};
    const at::Tensor staging[] = {StagedRows::allocate(division.threads(), heads[0].hidden.columns, route),
                                  StagedRows::allocate(division.threads(), heads[1].hidden.columns, route)};
    in_parallel(division.threads(), [&](int64_t thread) {
      Multiplier multipliers[] = {{Matrix::of(staging[0], thread), route}, {Matrix::of(staging[1], thread), route}};
      const Range rows = division.rows(thread), own = division.panels(thread);
      for (int64_t row = rows.first; row < rows.end; row += BLOCK_M) {
        const int64_t height = std::min(BLOCK_M, rows.end - row);
        for (int side : {0, 1}) multipliers[side].staged.view_or_load(rows_from(side, row, rows));
        for (int64_t panel = own.first; panel < own.end; ++panel) {
          const int64_t first = panel * BLOCK_N;
          const Tile place{nullptr, row, first, height, tokens[0].panels.columns(panel)};
          TwoHeadSums* sums = sums_of(division.part(thread), first);
          if (heads[0].hidden.dtype != at::kBFloat16) {
            compare(place, sums, [&](int side, int64_t i) {
              return Strip(ExactLogits(heads[side], multipliers[side].staged, tokens[side].panels, place, i));
            });
            continue;
          }
          Tile tiles[] = {place, place};
          for (int side : {0, 1}) {
            Prefetcher prefetcher;
            tokens[side].panels.prefetch_share(prefetcher, rows_from(side, row + height, rows), panel, own);
            for (int64_t i = side * STRIP_ROWS; store && i < height; i += 2 * STRIP_ROWS) {
              prefetcher.add(store->at(row + i, first).memory());
            }
            multipliers[side].multiply(tokens[side].panels, panel, prefetcher);
            tiles[side].values = multipliers[side].values;
            to_raw_logits(heads[side], tiles[side]);
            for_each_label(heads[side], tiles[side], [](int64_t, float& entry) { entry = -INFINITY; });
          }
          compare(place, sums, [&](int side, int64_t i) { return Strip(tiles[side], i, heads[side].out_scale); });
        }
      }
    });
  }

  // Merges the parts, in order, into a [tokens, fields] table of earlier sums.
  void merge_into(Matrix table) const {
    in_parallel(ceil_div(table.rows, LANES), [&](int64_t index) {
      const Matrix stored = table.block(index * LANES, 0, LANES, table.columns).transposed();
      TwoHeadSums total = TwoHeadSums::none();
      const Matrix fields = Matrix::dense(&total, at::kFloat, stored.rows, stored.columns, LANES);
      copy(stored, fields);
      for (int64_t part = 0; part < division.parts; ++part) total.merge(*sums_of(part, index * LANES), kind);
      copy(fields, stored);
    });
  }

 private:
  // The last tile also fills the store's padding, with strips that have no rows.
  template <class MakeStrip>
  void compare(const Tile& tile, TwoHeadSums* sums, const MakeStrip& strip) const {
    const bool pads = store && tile.row + tile.rows == size;
    for (int64_t i = 0; i < (pads ? store->rows - tile.row : tile.rows); i += STRIP_ROWS) {
      Strip x = strip(0, i), y = strip(1, i);
      with_kind(kind, [&]<Kind KIND>() { compare_strips<KIND>(x, y, tile.columns, sums); });
      if (!store) continue;
      const StoredStrip out = store->at(tile.row + i, tile.column);
      x.write(out.level, out.anchors.row(0));
      y.write(out.gap, out.anchors.row(1));
    }
  }

  // One head's logits, and the largest of each token.
  struct Strip {
    Strip(const Tile tile, int64_t first, float out_scale) {
      const int64_t rows = std::clamp<int64_t>(tile.rows - first, 0, STRIP_ROWS);
      Running largest(MASKED);
      for (int64_t i = 0; i < rows; ++i) {
        unrolled<VECTORS>([&](int64_t v) {
          values[i][v] = clamp_min(tile.vec(first + i, v) * Vec(out_scale), Vec(MASKED));
          largest[v] = clamp_min(largest[v], values[i][v]);
        });
      }
      for (int64_t i = rows; i < STRIP_ROWS; ++i) std::fill_n(values[i], VECTORS, Vec(MASKED));
      anchor = pending = largest;
    }

    explicit Strip(const ExactLogits& logits) {
      logits.round(reinterpret_cast<float*>(values), reinterpret_cast<float*>(anchor.data()));
    }

    void write(Matrix plane, Matrix anchors) {
      copy(Matrix::dense(values, at::kFloat, STRIP_ROWS, plane.columns, BLOCK_N), plane);
      copy(Matrix::dense(anchor.data(), at::kFloat, 1, plane.columns, BLOCK_N), anchors);
    }

    union {  // or each would first be zeroed
      Vec values[STRIP_ROWS][VECTORS];
    };
    Running anchor, pending;  // the second has yet to be subtracted from the values
  };

  // Adds to `sums`, and leaves the levels in `policy` and the gaps in `ref`.
  template <Kind KIND>
  void compare_strips(Strip& policy, Strip& ref, int64_t tokens, TwoHeadSums* sums) const {
    const Vec most(heads[0].hidden.dtype == at::kBFloat16 ? 65504.f : INFINITY), least = most.neg();  // of float16
    for (int64_t v = 0; v * LANES < tokens; ++v) {
      TwoHeadSums own = TwoHeadSums::none();
      own.top = policy.anchor[v];
      own.ref_top = ref.anchor[v];
      const Vec pending = policy.pending[v], ref_pending = ref.pending[v];
      for (int64_t i = 0; i < STRIP_ROWS; ++i) {
        const Vec x = policy.values[i][v] - pending, y = ref.values[i][v] - ref_pending, gap = x - y;
        const Vec e = exp(x), ref_e = exp(y);
        own.sumexp = own.sumexp + e;
        own.ref_sumexp = own.ref_sumexp + ref_e;
        own.moment = fmadd(e, x, own.moment);
        own.excess = own.excess + exp_difference(e, ref_e, gap);
        own.gap = fmadd(KIND == Kind::forward_kl ? ref_e : e, gap, own.gap);
        policy.values[i][v] = clamp_min(KIND == Kind::reverse_kl ? x : clamp_min(x, y), least);
        ref.values[i][v] = KIND == Kind::reverse_kl ? gap : clamp_max(clamp_min(gap, least), most);
      }
      if (KIND == Kind::reverse_kl && store) {
        ref.anchor[v] = own.ref_top - own.gap / own.sumexp;
        const Vec mean = own.ref_top - ref.anchor[v];  // as the anchor has rounded it
        for (int64_t i = 0; i < STRIP_ROWS; ++i) ref.values[i][v] = ref.values[i][v] - mean;
      }
      sums[v].merge(TwoHeadSums(own), KIND);
    }
  }

  Matrix rows_from(int side, int64_t row, Range rows) const {
    return heads[side].weight.block(row, 0, std::min(BLOCK_M, rows.end - row), heads[side].weight.columns);
  }

  TwoHeadSums* sums_of(int64_t part, int64_t token) const { return all_sums + part * panels * VECTORS + token / LANES; }

  const Operands heads[2];  // the policy and the reference, which have no states
  const Kind kind;
  const std::optional<Store> store;
  const int64_t size, panels;
  const Division division;
  const at::Tensor storage;
  TwoHeadSums* const all_sums = static_cast<TwoHeadSums*>(storage.data_ptr());
};

}  // namespace fastpref
