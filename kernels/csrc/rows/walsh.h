// The fast Walsh-Hadamard transform, in Sylvester order and not normalised.
#pragma once

#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {

// The butterflies between lanes that are less than `span` apart.
template <int kDistance = 1>
FXLATHE_INLINE F32 walsh_lanes(F32 x, int64_t span = kLanes) {
  if (kDistance >= span) return x;
  const F32 sign = (iota() & kDistance) ? splat(-1.f) : splat(1.f);
  x = mul_add(x, sign, shuffle<exchanged<kDistance>>(x, x));
  if constexpr (2 * kDistance == kLanes) return x;
  else return walsh_lanes<2 * kDistance>(x, span);
}

// The butterflies between kRadix vectors that are `stride` floats apart, held in registers.
// `read(k)` gives the vector that belongs at x + k.
template <int kRadix>
FXLATHE_INLINE void walsh_vectors(float* x, int64_t count, int64_t stride, auto read) {
  for (int64_t start = 0; start < count; start += kRadix * stride)
    for (int64_t k = start; k < start + stride; k += kLanes) {
      F32 v[kRadix];
      FXLATHE_UNROLL for (int i = 0; i < kRadix; ++i) v[i] = read(k + i * stride);
      FXLATHE_UNROLL for (int step = 1; step < kRadix; step *= 2)
        FXLATHE_UNROLL for (int i = 0; i < kRadix; ++i)
          if (!(i & step)) {
            const F32 sum = v[i] + v[i + step];
            v[i + step] = v[i] - v[i + step];
            v[i] = sum;
          }
      FXLATHE_UNROLL for (int i = 0; i < kRadix; ++i) store(x + k + i * stride, v[i]);
    }
}

// Transforms each kRadix vectors that `read` gives, into x.
template <int kRadix>
void walsh_first(float* x, int64_t count, auto read) {
  walsh_vectors<kRadix>(x, count, kLanes, [=](int64_t k) { return walsh_lanes(read(k)); });
}

template <int kRadix>
void walsh_pass(float* x, int64_t count, int64_t stride) {
  walsh_vectors<kRadix>(x, count, stride, [=](int64_t k) { return load<F32>(x + k); });
}

constexpr int64_t kWalshFirstBlock = 8 * kLanes;

// Goes on from transformed blocks of kWalshFirstBlock floats to blocks of `block`.
inline void walsh_rest(float* x, int64_t count, int64_t block) {
  int64_t done = kWalshFirstBlock;
  for (; block >= 8 * done; done *= 8) walsh_pass<8>(x, count, done);
  if (block == 4 * done) walsh_pass<4>(x, count, done);
  if (block == 2 * done) walsh_pass<2>(x, count, done);
}

// Transforms each `block` floats that `read` gives, into x. `block` is a power of two, and `count`
// a multiple of both it and kLanes.
void walsh(float* x, int64_t count, int64_t block, auto read) {
  if (block >= kWalshFirstBlock) walsh_first<8>(x, count, read);
  else if (block == 4 * kLanes) walsh_first<4>(x, count, read);
  else if (block == 2 * kLanes) walsh_first<2>(x, count, read);
  else
    for (int64_t k = 0; k < count; k += kLanes) store(x + k, walsh_lanes(read(k), block));
  walsh_rest(x, count, block);
}

// The same in place.
inline void walsh(float* x, int64_t count, int64_t block) {
  walsh(x, count, block, [=](int64_t k) { return load<F32>(x + k); });
}

}  // namespace fxlathe::FXLATHE_ISA
