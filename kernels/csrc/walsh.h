// The fast Walsh-Hadamard transform, in Sylvester order and not normalised.
#pragma once

#include "vec.h"

namespace fxlathe::FXLATHE_ISA {

// The butterflies between lanes that are less than `span` apart.
template <int kDistance = 1>
FXLATHE_INLINE F32 walsh_lanes(F32 x, int64_t span = kLanes) {
  if constexpr (kDistance == kLanes) {
    return x;
  } else {
    if (kDistance >= span) return x;
    const F32 sign = (iota() & kDistance) ? splat(-1.f) : splat(1.f);
    return walsh_lanes<2 * kDistance>(mul_add(x, sign, exchange<kDistance>(x)), span);
  }
}

// The butterflies between kRadix vectors that are `stride` floats apart, held in registers.
template <int kRadix, bool kLanesToo>
void walsh_pass(float* x, int64_t count, int64_t stride) {
  for (int64_t start = 0; start < count; start += kRadix * stride)
    for (float* at = x + start; at < x + start + stride; at += kLanes) {
      F32 v[kRadix];
      FXLATHE_UNROLL for (int i = 0; i < kRadix; ++i) {
        v[i] = load<F32>(at + i * stride);
        if (kLanesToo) v[i] = walsh_lanes(v[i]);
      }
      FXLATHE_UNROLL for (int step = 1; step < kRadix; step *= 2)
        FXLATHE_UNROLL for (int i = 0; i < kRadix; ++i)
          if (!(i & step)) {
            const F32 sum = v[i] + v[i + step];
            v[i + step] = v[i] - v[i + step];
            v[i] = sum;
          }
      FXLATHE_UNROLL for (int i = 0; i < kRadix; ++i) store(at + i * stride, v[i]);
    }
}

// Transforms each `block` floats in place. `block` is a power of two, and `count` a multiple of
// both it and kLanes.
inline void walsh(float* x, int64_t count, int64_t block) {
  int64_t done = 8 * kLanes;
  if (block >= done) walsh_pass<8, true>(x, count, kLanes);
  else if (block == 4 * kLanes) return walsh_pass<4, true>(x, count, kLanes);
  else if (block == 2 * kLanes) return walsh_pass<2, true>(x, count, kLanes);
  else
    for (float* at = x; at < x + count; at += kLanes) store(at, walsh_lanes(load<F32>(at), block));
  for (; block >= 8 * done; done *= 8) walsh_pass<8, false>(x, count, done);
  if (block == 4 * done) walsh_pass<4, false>(x, count, done);
  if (block == 2 * done) walsh_pass<2, false>(x, count, done);
}

}  // namespace fxlathe::FXLATHE_ISA
