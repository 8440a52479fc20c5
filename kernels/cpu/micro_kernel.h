// The micro-kernel for AVX-512's bfloat16 dot product. ATen's multiplies as fast, but nothing else can happen inside
// it. This one asks for the memory that comes next as it goes, and reads a transposed operand that was only
// interleaved.
#pragma once

#include "packing.h"

namespace fastpref {

// `out = a @ b`, or `out += a @ b`, for DOT_ROWS rows and WIDTH vectors of columns. `b` and `out` lie in panels. The
// rows of `a` are `stride` pairs apart, unless they are INTERLEAVED.
template <int64_t WIDTH, bool INTERLEAVED>
[[gnu::noinline, gnu::flatten]] void dot_products(const Pair* a, int64_t stride, const Pair* b, int64_t size_k,
                                                  float* out, bool add, Prefetcher& prefetcher) {
#if defined(__AVX512BF16__)
  constexpr int64_t STEPS = 4;  // memory delivers a core about one cache line in this many
  const int64_t down = INTERLEAVED ? 1 : stride, along = INTERLEAVED ? PIECE : 1;
  __m512 sums[DOT_ROWS][WIDTH] = {};
  for (const Pair* end = b + size_k / 2 * BLOCK_N; b < end;) {
    prefetcher.ask();
    unrolled<STEPS>([&](int64_t) {
      unrolled<DOT_ROWS>([&](int64_t i) {
        const auto left = (__m512bh)_mm512_set1_epi32(a[i * down]);
        unrolled<WIDTH>([&](int64_t v) {
          sums[i][v] = _mm512_dpbf16_ps(sums[i][v], left, (__m512bh)_mm512_loadu_si512(b + v * LANES));
        });
      });
      a += along;
      b += BLOCK_N;
    });
  }
  unrolled<DOT_ROWS * WIDTH>([&](int64_t n) {
    float* to = out + n / WIDTH * BLOCK_N + n % WIDTH * LANES;
    const Vec sum = sums[n / WIDTH][n % WIDTH];
    (add ? sum + Vec::loadu(to) : sum).store(to);
  });
#else
  TORCH_CHECK(false, "The CPU kernels were built without AVX-512's bfloat16 instructions");
#endif
}

}  // namespace fastpref
