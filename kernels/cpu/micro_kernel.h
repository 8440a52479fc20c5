// The micro-kernel for AVX-512's bfloat16 dot product. ATen's multiplies as fast, but nothing else can happen inside
// it. This one asks for the memory that comes next as it goes, and reads a transposed operand that was only
// interleaved.
#pragma once

#include "packing.h"

namespace fastpref {

// `out = a @ b`, or `out += a @ b`, for DOT_ROWS rows and WIDTH vectors of columns. `b` lies in a panel. The
// rows of `a` are `stride` pairs apart, unless they are INTERLEAVED.
template <int64_t WIDTH, bool INTERLEAVED>
[[gnu::flatten]] void dot_products(const Pair* a, int64_t stride, const Pair* b, int64_t size_k, float* out,
                                   int64_t out_stride, bool add, Prefetcher& prefetcher) {
#if defined(__AVX512BF16__)
  constexpr int64_t HEIGHT = WIDTH > 2 ? DOT_ROWS / 2 : DOT_ROWS;  // at least 12 sums hide the latency, and 24 fit
  constexpr int64_t STEPS = 4;                                     // memory delivers about one cache line in this many
  const int64_t down = INTERLEAVED ? 1 : stride, along = INTERLEAVED ? PIECE : 1;
#pragma GCC unroll 1
  for (int64_t row = 0; row < DOT_ROWS; row += HEIGHT) {
    __m512 sums[HEIGHT][WIDTH] = {};
    for (const Pair *left = a + row * down, *right = b; right < b + size_k / 2 * BLOCK_N;) {
      prefetcher.ask();
      unrolled<STEPS>([&](int64_t) {
        unrolled<HEIGHT>([&](int64_t i) {
          const auto pair = (__m512bh)_mm512_set1_epi32(left[i * down]);
          unrolled<WIDTH>([&](int64_t v) {
            sums[i][v] = _mm512_dpbf16_ps(sums[i][v], pair, (__m512bh)_mm512_loadu_si512(right + v * LANES));
          });
        });
        left += along;
        right += BLOCK_N;
      });
    }
    unrolled<HEIGHT * WIDTH>([&](int64_t n) {
      float* to = out + (row + n / WIDTH) * out_stride + n % WIDTH * LANES;
      const Vec sum = sums[n / WIDTH][n % WIDTH];
      (add ? sum + Vec::loadu(to) : sum).store(to);
    });
  }
#else
  TORCH_CHECK(false, "The CPU kernels were built without AVX-512's bfloat16 instructions");
#endif
}

template <bool INTERLEAVED>
auto dot_products_for(int64_t columns) {
  constexpr std::array kernels{dot_products<1, INTERLEAVED>, dot_products<2, INTERLEAVED>, dot_products<3, INTERLEAVED>,
                               dot_products<4, INTERLEAVED>};
  return kernels[(columns - 1) / (BLOCK_N / 4)];
}

}  // namespace fastpref
