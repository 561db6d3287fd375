// Vector helpers of the attention kernel: shuffles, and the functions of a score.
#pragma once

#include "problem.h"

namespace fxlathe::FXLATHE_ISA::attention {

FXLATHE_INLINE bool any_bit(U32 x) {
#if defined(FXLATHE_AVX512) && !defined(FXLATHE_SIMDE)
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif defined(FXLATHE_AVX2)
  return !_mm256_testz_si256((__m256i)x, (__m256i)x);
#else
  uint64_t bits = 0;
  for (int i = 0; i < kVectorBytes / 8; ++i) bits |= ((Vector<uint64_t>)x)[i];
  return bits;
#endif
}

// Which lane of two vectors in a row goes to `lane`: their even or odd lanes within each quad of
// four, or their even or odd quads. Each is one instruction on every instruction set.
constexpr int unzipped(int lane, bool quads, int odd) {
  if (quads) return (lane / 4 * 2 + odd) * 4 + lane % 4;
  return (lane & 2 ? kLanes : 0) + lane / 4 * 4 + lane % 2 * 2 + odd;
}

template <bool kQuads, int kOdd, int... kLane>
FXLATHE_INLINE F32 unzip_lanes(F32 a, F32 b, std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, unzipped(kLane, kQuads, kOdd)...);
#else
  return __builtin_shuffle(a, b, I32{unzipped(kLane, kQuads, kOdd)...});
#endif
}

template <bool kQuads, int kOdd>
FXLATHE_INLINE F32 unzip(F32 a, F32 b) {
  return unzip_lanes<kQuads, kOdd>(a, b, std::make_integer_sequence<int, kLanes>{});
}

// Sums of neighbouring lanes or quads. A tree of these leaves the sum of vector i in lane i.
template <bool kQuads>
FXLATHE_INLINE F32 add_pairs(F32 a, F32 b) {
  return unzip<kQuads, 0>(a, b) + unzip<kQuads, 1>(a, b);
}

template <int kDone = 1>
FXLATHE_INLINE void transpose(F32 (&x)[kLanes]) {
  if constexpr (kDone < kLanes) {
    F32 next[kLanes];
    FXLATHE_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      next[i] = unzip<(kDone >= 4), 0>(x[2 * i], x[2 * i + 1]);
      next[kLanes / 2 + i] = unzip<(kDone >= 4), 1>(x[2 * i], x[2 * i + 1]);
    }
    FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = next[i];
    transpose<2 * kDone>(x);
  }
}

// e^x for x <= 0, in half the operations of `exp`. NaN is kept. Negligible weights are exactly
// zero, which also keeps slow subnormal numbers out of the sums.
FXLATHE_INLINE F32 weight(F32 x) {
  const F32 log2e = splat(1.44269504f), rounder = splat(kRounder + 127);
  const F32 shifted = mul_add(x, log2e, rounder);
  const F32 fraction = mul_add(x, log2e, rounder - shifted);
  F32 series = splat(1.32647272e-3f);  // 2^fraction, to 2e-7.
  for (const float term : {9.67151299e-3f, 5.55073358e-2f, 2.40222424e-1f, 6.93147004e-1f, 1.f})
    series = mul_add(series, fraction, splat(term));
  return x < -kNegligible ? F32{} : series * (F32)((U32)shifted << 23);
}

// cap * tanh(score / cap).
FXLATHE_INLINE F32 soft_capped(F32 score, float cap) {
  const F32 x = score * (1 / cap), square = x * x, decay = exp(abs(x) * -2.f);
  const F32 far = (1.f - decay) / (1.f + decay) * cap;
  // Near zero that difference would lose digits, which the cap then magnifies.
  F32 series = splat(62.f / 2835);
  for (const float term : {-17.f / 315, 2.f / 15, -1.f / 3, 1.f})
    series = mul_add(series, square, splat(term));
  return abs(x) < 0.25f ? series * score : x < 0.f ? -far : far;
}

}  // namespace fxlathe::FXLATHE_ISA::attention
