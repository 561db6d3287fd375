// Vector helpers of the attention kernel: shuffles, and the functions of a score.
#pragma once

#include "problem.h"

namespace fxlathe::FXLATHE_ISA::attention {

// Which lane of two vectors in a row goes to `lane`: their even or odd lanes within each quad of
// four, or their even or odd quads. Each is one instruction on every instruction set.
template <bool kQuads, int kOdd>
constexpr int unzipped(int lane) {
  if (kQuads) return (lane / 4 * 2 + kOdd) * 4 + lane % 4;
  return (lane & 2 ? kLanes : 0) + lane / 4 * 4 + lane % 2 * 2 + kOdd;
}

template <bool kQuads, int kOdd>
FXLATHE_INLINE F32 unzip(F32 a, F32 b) { return shuffle<unzipped<kQuads, kOdd>>(a, b); }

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
template <bool kCoarse = false>
FXLATHE_INLINE F32 weight(F32 x) {
  const F32 log2e = splat(1.44269504f), rounder = splat(kRounder + 127);
  const F32 shifted = mul_add(x, log2e, rounder);
  const F32 fraction = mul_add(x, log2e, rounder - shifted);
  const auto horner = [&](float first, auto... terms) __attribute__((always_inline)) {
    F32 sum = splat(first);
    ((sum = mul_add(sum, fraction, splat(terms))), ...);
    return sum;
  };
  // 2^fraction, to 1e-4 or to 2e-7.
  const F32 series = kCoarse ? horner(5.500893e-2f, 2.4221097e-1f, 6.9328293e-1f, 1.f)
                             : horner(1.32647272e-3f, 9.67151299e-3f, 5.55073358e-2f,
                                      2.40222424e-1f, 6.93147004e-1f, 1.f);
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
