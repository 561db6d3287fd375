// The two products of decode: a few rows against a block of the cache, read in its own type.
#pragma once

#include "lanes.h"

namespace fxlathe::FXLATHE_ISA::attention::decode {

// Prefetches at the pace of a loop's own reads. While keys are scored their values arrive, and
// while those are mixed the next keys do, so memory never waits for arithmetic or the reverse.
struct Ahead {
  // For a cache with other heads between its positions, where running ahead would fetch those.
  static constexpr int kStill = 30;

  const char* at;
  int slowdown;  // As a power of two: several sets of rows pass over the same block.

  template <int kBytes>
  FXLATHE_INLINE void fetch() {
    FXLATHE_UNROLL for (int i = 0; i < kBytes; i += kCacheLine) __builtin_prefetch(at + i);
    at += kBytes >> slowdown;
  }
};

// scores[row][key] = queries[row] . keys[key], for whole vectors of keys.
template <int kRows, class T>
void score(const float* queries, const T* keys, int64_t stride, int64_t width, int64_t count,
           float* scores, Ahead& ahead_of_all) {
  Ahead ahead = ahead_of_all;
  constexpr int kQuads = kLanes / 4;
  for (int64_t first = 0; first < count; first += kLanes) {
    F32 quads[kRows][kQuads];
    for (int quad = 0; quad < kQuads; ++quad) {
      const T* key[4];
      FXLATHE_UNROLL for (int j = 0; j < 4; ++j)
        key[j] = keys + min(first + 4 * quad + j, count - 1) * stride;
      F32 sums[kRows][4] = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        ahead.fetch<4 * kLanes * sizeof(T)>();
        F32 query[kRows];
        FXLATHE_UNROLL for (int r = 0; r < kRows; ++r)
          query[r] = load<F32>(queries + r * width + i);
        FXLATHE_UNROLL for (int j = 0; j < 4; ++j) {
          const F32 part = load_floats(key[j] + i);
          FXLATHE_UNROLL for (int r = 0; r < kRows; ++r)
            sums[r][j] = mul_add(query[r], part, sums[r][j]);
        }
      }
      FXLATHE_UNROLL for (int r = 0; r < kRows; ++r)
        quads[r][quad] = add_pairs<false>(add_pairs<false>(sums[r][0], sums[r][1]),
                                          add_pairs<false>(sums[r][2], sums[r][3]));
    }
    FXLATHE_UNROLL for (int r = 0; r < kRows; ++r) {
      FXLATHE_UNROLL for (int left = kQuads / 2; left; left /= 2)
        FXLATHE_UNROLL for (int i = 0; i < left; ++i)
          quads[r][i] = add_pairs<true>(quads[r][2 * i], quads[r][2 * i + 1]);
      store(scores + r * kBlock + first, quads[r][0]);
    }
  }
  ahead_of_all = ahead;
}

// sums[row] = sums[row] * decays[row] + weights[row] . values, for kVectors vectors of columns.
template <int kRows, int kVectors, class T>
FXLATHE_INLINE void mix_columns(const float* weights, const T* values, int64_t stride,
                                int64_t width, int64_t count, const float* decays, float* sums,
                                Ahead& ahead) {
  F32 mixed[kRows][kVectors] = {};
  for (int64_t j = 0; j < count; ++j, values += stride) {
    ahead.fetch<kVectors * kLanes * sizeof(T)>();
    F32 share[kRows];
    FXLATHE_UNROLL for (int r = 0; r < kRows; ++r) share[r] = splat(weights[r * kBlock + j]);
    FXLATHE_UNROLL for (int c = 0; c < kVectors; ++c) {
      const F32 part = load_floats(values + c * kLanes);
      FXLATHE_UNROLL for (int r = 0; r < kRows; ++r)
        mixed[r][c] = mul_add(share[r], part, mixed[r][c]);
    }
  }
  FXLATHE_UNROLL for (int r = 0; r < kRows; ++r)
    FXLATHE_UNROLL for (int c = 0; c < kVectors; ++c) {
      float* const at = sums + r * width + c * kLanes;
      store(at, mul_add(load<F32>(at), splat(decays[r]), mixed[r][c]));
    }
}

template <int kRows, class T>
void mix(const float* weights, const T* values, int64_t stride, int64_t width, int64_t count,
         const float* decays, float* sums, Ahead& ahead_of_all) {
  Ahead ahead = ahead_of_all;
  int64_t i = 0;
  if constexpr (kRows * 8 < kRegisters)
    for (; i + 8 * kLanes <= width; i += 8 * kLanes)
      mix_columns<kRows, 8>(weights, values + i, stride, width, count, decays, sums + i, ahead);
  for (; i + 4 * kLanes <= width; i += 4 * kLanes)
    mix_columns<kRows, 4>(weights, values + i, stride, width, count, decays, sums + i, ahead);
  for (; i < width; i += kLanes)
    mix_columns<kRows, 1>(weights, values + i, stride, width, count, decays, sums + i, ahead);
  ahead_of_all = ahead;
}

}  // namespace fxlathe::FXLATHE_ISA::attention::decode
