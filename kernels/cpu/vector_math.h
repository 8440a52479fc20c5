// Elementwise arithmetic on ATen's vector type, which is 16 floats under AVX-512, 8 under AVX2 and 4 under Neon.
#pragma once

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

namespace fastpref {

using Vec = at::vec::Vectorized<float>;
using Bits = at::vec::Vectorized<int32_t>;
using at::vec::clamp_max;  // both clamps keep a NaN in their first argument
using at::vec::clamp_min;
using at::vec::fmadd;

constexpr int64_t LANES = Vec::size();
constexpr float LOG2E = 1.4426950408889634f;
// The raw logit of a column that does not count. It is finite, so that its exponential times itself is 0 and not NaN.
constexpr float MASKED = -1e30f;

// `step(0)` to `step(COUNT - 1)` with no loop, so that arrays which they index can live in registers.
template <int64_t COUNT, class Step>
C10_ALWAYS_INLINE void unrolled(const Step& step) {
  [&]<int64_t... I>(std::integer_sequence<int64_t, I...>) {
    (step(I), ...);
  }(std::make_integer_sequence<int64_t, COUNT>());
}

// 2^x as scale · (1 + fraction · slope), for x < 127.
struct PowerOfTwo {
  C10_ALWAYS_INLINE explicit PowerOfTwo(Vec x) {
    const Vec rounder(0x1.8p23f + 127);  // adding it leaves round(x) + 127, the result's exponent, in the lowest bits
    x = clamp_min(x, Vec(-127.f));
    const Vec exponent = x + rounder;
    fraction = x - (exponent - rounder);
    for (float coefficient : {0.00967151281f, 0.0555073374f, 0.240222421f, 0.693146978f}) {
      slope = fmadd(slope, fraction, Vec(coefficient));
    }
    scale = at::vec::cast<float>(at::vec::cast<int32_t>(exponent) << Bits(23));
  }

  // Within 1e-7 before rounding. It is exactly 1 at 0, and 0 where the result would be subnormal: many processors
  // multiply those a hundred times slower.
  Vec value() const { return fmadd(slope, fraction, Vec(1.f)) * scale; }

  // This keeps the digits of a small x.
  Vec less_1() const { return fmadd(slope * fraction, scale, scale - Vec(1.f)); }

  Vec scale, fraction, slope = 0.00132647272f;
};

C10_ALWAYS_INLINE Vec exp2(Vec x) { return PowerOfTwo(x).value(); }
C10_ALWAYS_INLINE Vec exp(Vec x) { return exp2(x * Vec(LOG2E)); }

// The natural logarithm of a positive, finite x, within 4e-8 before rounding. For 0 it is about −88.
C10_ALWAYS_INLINE Vec log(Vec x) {
  const Bits bits = at::vec::cast<int32_t>(x), exponent = (bits - Bits(0x3f3504f3)) >> Bits(23);  // √½, as bits
  const Vec fraction = at::vec::cast<float>(bits - (exponent << Bits(23))) - Vec(1.f);            // in [√½ − 1, √2 − 1)
  Vec series(-0.101022392f);
  for (float coefficient :
       {0.164199957f, -0.173334668f, 0.198730457f, -0.249593436f, 0.33336182f, -0.500006674f, 0.999999814f}) {
    series = fmadd(series, fraction, Vec(coefficient));
  }
  return fmadd(at::vec::convert<float>(exponent), Vec(1 / LOG2E), series * fraction);
}

// The rational fit that the Triton kernels use, within 1.3e-8 before rounding. ATen's own is several times slower.
// The fit passes 1 before x = 9, and is cut off there, so that a saturated softcap has a derivative of exactly 0.
C10_ALWAYS_INLINE Vec tanh(Vec x) {
  x = clamp_max(clamp_min(x, Vec(-10.f)), Vec(10.f));
  const Vec square = x * x;
  Vec above(1.43330313e-08f), below(8.17189115e-07f);
  for (float coefficient : {2.12993896e-05f, 0.00353707888f, 0.134158597f, 1.f}) {
    above = fmadd(above, square, Vec(coefficient));
  }
  for (float coefficient : {0.000335377291f, 0.0260344923f, 0.46749186f, 1.f}) {
    below = fmadd(below, square, Vec(coefficient));
  }
  return clamp_max(clamp_min(x * above / below, Vec(-1.f)), Vec(1.f));
}

template <class T>
C10_ALWAYS_INLINE Vec widened(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return Vec::loadu(from);
  } else {
    Vec wide;
    at::vec::load_to_float(from, wide);
    return wide;
  }
}

// Two vectors of floats, which is one vector of a 16-bit dtype.
using VecPair = std::tuple<Vec, Vec>;

template <class T>
C10_ALWAYS_INLINE VecPair load_pair(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return {Vec::loadu(from), Vec::loadu(from + LANES)};
  } else {
    return at::vec::convert_to_float<T>(at::vec::Vectorized<T>::loadu(from));
  }
}

template <class T>
C10_ALWAYS_INLINE void store_pair(Vec low, Vec high, T* to) {
  if constexpr (std::is_same_v<T, float>) {
    low.store(to);
    high.store(to + LANES);
#if defined(__AVX512BF16__)
  } else if constexpr (std::is_same_v<T, at::BFloat16>) {  // ATen rounds with integer arithmetic, in 16 instructions
    _mm512_storeu_si512(to, (__m512i)_mm512_cvtne2ps_pbh(high, low));
#endif
  } else {
    at::vec::convert_from_float<T>(low, high).store(to);
  }
}

// Fewer than two vectors, by the masked loads and stores that AVX-512 has.
template <class From, class To>
C10_ALWAYS_INLINE void convert_few(const From* from, To* to, int64_t count) {
  const int64_t first = std::min(count, LANES);
  if constexpr (std::is_same_v<From, float>) {
    alignas(64) To narrow[2 * LANES];
    store_pair(Vec::loadu(from, first), Vec::loadu(from + first, count - first), narrow);
    at::vec::Vectorized<To>::loadu(narrow).store(to, count);
  } else {
    const auto [low, high] = at::vec::convert_to_float<From>(at::vec::Vectorized<From>::loadu(from, count));
    low.store(to, first);
    high.store(to + first, count - first);
  }
}

// `count` values from one dtype to another.
template <class From, class To>
C10_ALWAYS_INLINE void convert(const From* from, To* to, int64_t count) {
  int64_t i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES) {
    if constexpr (std::is_same_v<From, To>) {
      std::memcpy(to + i, from + i, 2 * LANES * sizeof(To));
    } else {
      const auto [low, high] = load_pair(from + i);
      store_pair(low, high, to + i);
    }
  }
  if constexpr (LANES == 16 && !std::is_same_v<From, To>) {
    if (count - i > 1) return convert_few(from + i, to + i, count - i);
  }
  for (; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// `to += from` for `count` values, rounded once.
template <class T>
C10_ALWAYS_INLINE void accumulate(const float* from, T* to, int64_t count) {
  int64_t i = 0;
  for (; i + 2 * LANES <= count; i += 2 * LANES) {
    const auto [low, high] = load_pair(to + i);
    store_pair(low + Vec::loadu(from + i), high + Vec::loadu(from + i + LANES), to + i);
  }
  for (; i < count; ++i) to[i] = static_cast<T>(from[i] + static_cast<float>(to[i]));
}

}  // namespace fastpref
