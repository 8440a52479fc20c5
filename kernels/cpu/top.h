// Each token's k largest raw logits, picked from the scan's tiles.
//
// Each part of the vocabulary keeps a heap for each token. A tile is compared with the heaps' least values a vector at
// a time, and of N logits in no order only about k · log(N / k) pass.
#pragma once

#include <bit>

#include "logits.h"

namespace fastpref {

class TopLogits {
 public:
  TopLogits(const Operands& operands, int64_t k)
      : k(k),
        tokens(operands.hidden.rows),
        start(operands.start),
        parts(row_parts(operands.weight.rows)),
        storage(scratch({tokens, parts, k}, at::kLong)) {
    std::fill_n(heap_of(0, 0), storage.numel(), Entry{-INFINITY, 0});
  }

  // A part's tiles come in the order of their ids, so a logit that only ties with the least has lost.
  void offer(const Tile tile, int64_t part) {
    Lanes least = Lanes::gather(tile.column, tile.columns, [&](int64_t token) { return heap_of(token, part)->raw; });
    std::fill(least.values + tile.columns, least.values + BLOCK_N, INFINITY);
    for (int64_t i = 0; i < tile.rows; ++i) {
      for (int64_t v = 0; v < VECTORS; ++v) {
        const Vec raw = clamp_min(Vec(MASKED), tile.vec(i, v));  // NaN and −inf too, so that they can fill a heap
        for (unsigned passed = (raw <= least.vec(v)).zero_mask(); passed; passed &= passed - 1) {
          const int64_t lane = v * LANES + std::countr_zero(passed);
          if (lane >= tile.columns) break;
          Entry* heap = heap_of(tile.column + lane, part);
          replace_least(heap, {std::max(MASKED, tile.values[i * BLOCK_N + lane]), int32_t(tile.row + i)});
          least[lane] = heap->raw;
        }
      }
    }
  }

  // Both outputs are [tokens, k].
  void write(float* raw, int64_t* ids) {
    in_parallel(tokens, [&](int64_t token) {
      Entry* entries = heap_of(token, 0);
      std::nth_element(entries, entries + k - 1, entries + parts * k, beats);
      for (int64_t j = 0; j < k; ++j) {
        raw[token * k + j] = entries[j].raw;
        ids[token * k + j] = start + entries[j].row;
      }
    });
  }

 private:
  struct Entry {
    float raw;
    int32_t row;
  };

  // With no branch, which would be mispredicted half of the time.
  static bool beats(Entry a, Entry b) { return (a.raw > b.raw) | ((a.raw == b.raw) & (a.row < b.row)); }

  void replace_least(Entry* heap, Entry entry) const {
    int64_t hole = 0;
    for (int64_t child = 1; child < k; child = 2 * hole + 1) {
      child += child + 1 < k && beats(heap[child], heap[child + 1]);
      if (!beats(entry, heap[child])) break;
      heap[hole] = heap[child];
      hole = child;
    }
    heap[hole] = entry;
  }

  Entry* heap_of(int64_t token, int64_t part) const { return heaps + (token * parts + part) * k; }

  const int64_t k, tokens, start, parts;
  const at::Tensor storage;
  Entry* const heaps = static_cast<Entry*>(storage.data_ptr());
};

}  // namespace fastpref
