// What the kernels on two heads share. `divergence_state.py` has the mathematics, and `two_head_store.py` says what a
// level, a gap and an anchor are.
#pragma once

#include "logits.h"

namespace fastpref {

enum class Kind { FASTPREF_KINDS };

// Calls `function` with the kind as a constant.
template <class Function>
void with_kind(Kind kind, const Function& function) {
  if (kind == Kind::reverse_kl) return function.template operator()<Kind::reverse_kl>();
  if (kind == Kind::forward_kl) return function.template operator()<Kind::forward_kl>();
  function.template operator()<Kind::jsd>();
}

// `e − ref_e` for two exponentials whose exponents differ by `gap`, to the precision of the gap.
C10_ALWAYS_INLINE Vec exp_difference(Vec e, Vec ref_e, Vec gap) {
  Vec series(1 / 120.f);
  for (float coefficient : {1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f}) series = fmadd(series, gap, Vec(coefficient));
  return Vec::blendv(e - ref_e, ref_e * gap * series, gap.abs() < Vec(0.125f));
}

// Two heads are taken in strips of this many vocabulary entries, so that both stay in the first level of cache.
constexpr int64_t STRIP_ROWS = 64;
static_assert(BLOCK_M % STRIP_ROWS == 0 && PART_STEP % STRIP_ROWS == 0 && FASTPREF_COLUMN_STEP % STRIP_ROWS == 0);

// The levels, gaps and anchors of one strip and panel, which are contiguous.
struct StoredStrip {
  Matrix level, gap, anchors;  // the last has a row for each head

  Matrix memory() const {
    const int64_t size = (anchors.data - level.data) / sizeof(float) + anchors.rows * anchors.columns;
    return Matrix::dense(level.data, at::kFloat, 1, size, size);
  }
};

// In each step of the store, a panel's tokens pool their bytes, and divide them among the strips.
class Store {
 public:
  Store(const at::Tensor& bytes, at::ScalarType inputs, Kind kind)
      : rows(bytes.size(0) * FASTPREF_COLUMN_STEP),
        tokens(bytes.size(1)),
        data(static_cast<char*>(bytes.data_ptr())),
        step_stride(bytes.stride(0)),
        level(inputs == at::kBFloat16 ? at::kHalf : at::kFloat),
        gap(inputs == at::kBFloat16 && kind == Kind::reverse_kl ? inputs : level) {
    TORCH_CHECK(bytes.size(2) == STRIPS * strip_bytes && (bytes.stride(1) == bytes.size(2) || tokens == 1),
                "Expected a store of ", STRIPS * strip_bytes, " bytes a token and step");
  }

  // The strip from vocabulary entry `row` on, of the panel from token `first` on.
  StoredStrip at(int64_t row, int64_t first) const {
    const int64_t count = std::min(BLOCK_N, tokens - first), strip = row / STRIP_ROWS, plane = count * plane_bytes;
    char* start = data + strip / STRIPS * step_stride + (first * STRIPS + strip % STRIPS * count) * strip_bytes;
    return {Matrix::dense(start, level, STRIP_ROWS, count, count),
            Matrix::dense(start + plane, gap, STRIP_ROWS, count, count),
            Matrix::dense(start + 2 * plane, at::kFloat, 2, count, count)};
  }

  const int64_t rows, tokens;

 private:
  static constexpr int64_t STRIPS = FASTPREF_COLUMN_STEP / STRIP_ROWS;  // in a step
  char* const data;
  const int64_t step_stride;
  const at::ScalarType level, gap;
  const int64_t plane_bytes = STRIP_ROWS * c10::elementSize(level), strip_bytes = 2 * (plane_bytes + sizeof(float));
};

}  // namespace fastpref
