// Prefill's operands as pairs of 16-bit integers, which x86 multiplies at twice the rate of floats.
//
// Each is scaled by its norm, so that no sum of products passes 2^31. That rounds about as finely
// as float16. What is not finite shows in its scale, and so reaches the result.
#pragma once

#include "isa/dot.h"
#include "lanes.h"

namespace fxlathe::FXLATHE_ISA::attention::pairs {

#if defined(FXLATHE_X86)
constexpr bool kFaster = true;
#else
constexpr bool kFaster = false;
#endif

// The norm of a query or a key, that of a block's column of values, and a block's largest weight.
constexpr float kRowNorm = 32700, kColumnNorm = 16300, kTopWeight = 16384;
static_assert(kBlock <= 64, "the norm of a block's weights is at most 8 * kTopWeight");

// x * factor, rounded, in the low half of each lane.
FXLATHE_INLINE U32 rounded(F32 x, F32 factor) {
  return (U32)mul_add(x, factor, splat(kRounder));
}

FXLATHE_INLINE U32 paired(F32 first, F32 second, F32 factor) {
  return (rounded(first, factor) & 0xffff) | rounded(second, factor) << 16;
}

FXLATHE_INLINE float scale_for(float squares, float norm) {
  return __builtin_sqrtf(squares + 1e-36f) * (1 / norm);
}

// Pairs each even row with the next, by a scale for each of `width` columns. `to` may be `x`.
inline void pack_columns(const float* x, int64_t rows, int64_t stride, int64_t width, float norm,
                         float* to, float* scales) {
  for (int64_t i = 0; i < width; i += kLanes, x += kLanes, to += kLanes) {
    F32 even = {}, odd = {}, scale;
    const auto row = [&](int64_t j) { return j < rows ? load<F32>(x + j * stride) : F32{}; };
    for (int64_t j = 0; j < rows; j += 2) {
      even += row(j) * row(j);
      odd += row(j + 1) * row(j + 1);
    }
    for (int lane = 0; lane < kLanes; ++lane) scale[lane] = scale_for(even[lane] + odd[lane], norm);
    store(scales + i, scale);
    const F32 factor = 1.f / scale;
    for (int64_t j = 0; j < rows; j += 2) store(to + j / 2 * stride, paired(row(j), row(j + 1), factor));
  }
}

// In place, pairs each even column with the next, by a scale for each row. Rows end up half as wide.
inline void pack_rows(float* x, int64_t rows, int64_t width, float* scales) {
  for (int64_t j = 0; j < rows; ++j) {
    F32 squares = {};
    for (int64_t i = j * width; i < (j + 1) * width; i += kLanes)
      squares += load<F32>(x + i) * load<F32>(x + i);
    scales[j] = scale_for(reduce_sum(squares), kRowNorm);
  }
  for (int64_t j = 0; j < rows; ++j) {
    const F32 factor = splat(1 / scales[j]);
    for (int64_t i = j * width; i < (j + 1) * width; i += kLanes)
      store_halves(x + i / 2, rounded(load<F32>(x + i), factor) & 0xffff);
  }
}

}  // namespace fxlathe::FXLATHE_ISA::attention::pairs
