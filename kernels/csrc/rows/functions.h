// Elementary functions of vectors, within a few ulp over the whole range of floats.
#pragma once

#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {

// As many lanes as F32. Only for arithmetic: compilers compare such wide vectors lane by lane.
using F64 = Vector<double, 2 * kVectorBytes>;
#define FXLATHE_CONVERT(x, To) __builtin_convertvector(x, To)

constexpr float kInfinite = __builtin_inff();

FXLATHE_INLINE F32 with_sign_of(F32 sign, F32 size) { return (F32)((U32)size | ((U32)sign & 1u << 31)); }

// The nearest integer, ties to even.
FXLATHE_INLINE F32 nearest(F32 x) {
  return abs(x) < 0x1p23f ? with_sign_of(x, abs(x) + 0x1p23f - 0x1p23f) : x;
}

// Unlike `exp`, it overflows where e^x does.
FXLATHE_INLINE F32 unbounded_exp(F32 x) {
  const I32 large = x > 88.f;
  return exp(large ? x - 1.f : x) * (large ? splat(2.71828183f) : splat(1.f));
}

FXLATHE_INLINE F32 expm1(F32 x) {
  F32 series = splat(1.f / 40320);
  for (const float term : {1.f / 5040, 1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f})
    series = mul_add(series, x, splat(term));
  return abs(x) < 0.5f ? series * x : unbounded_exp(x) - 1.f;
}

FXLATHE_INLINE F32 tanh(F32 x) {
  const F32 grown = expm1(2.f * min(splat(10.f), abs(x)));
  return with_sign_of(x, grown / (grown + 2.f));
}

FXLATHE_INLINE F32 sigmoid(F32 x) { return 1.f / (1.f + unbounded_exp(-x)); }

// In doubles, so that it rounds as torch's does: T5 truncates logarithms that fall on an integer.
FXLATHE_INLINE F32 log(F32 x) {
  const I32 tiny = x < 0x1p-126f;
  const U32 bits = (U32)(tiny ? x * 0x1p23f : x);
  const I32 exponent = (I32)(bits - (U32)splat(0.70710678f)) >> 23;
  const F64 fraction = FXLATHE_CONVERT((F32)(bits - ((U32)exponent << 23)), F64);
  const F64 ratio = (fraction - 1.) / (fraction + 1.), square = ratio * ratio;
  F64 series = square * (2. / 13) + 2. / 11;
  for (const double term : {2. / 9, 2. / 7, 2. / 5, 2. / 3, 2.}) series = series * square + term;
  const F64 whole = FXLATHE_CONVERT(exponent - (tiny & 23), F64) * 0.6931471805599453;
  const F32 finite = FXLATHE_CONVERT(whole + series * ratio, F32);
  const F32 edge = x == 0.f ? splat(-kInfinite) : x < 0.f ? splat(__builtin_nanf("")) : x;
  return ((x > 0.f) & (x < kInfinite)) ? finite : edge;
}

// The factor undoes the rounding of 1 + x.
FXLATHE_INLINE F32 log1p(F32 x) {
  const F32 sum = 1.f + x;
  return ((sum == 1.f) | (x == kInfinite)) ? x : log(sum) * (x / (sum - 1.f));
}

// Taylor's series near zero, and beyond it formula 7.1.26 of Abramowitz and Stegun.
FXLATHE_INLINE F32 erf(F32 x) {
  const F32 square = x * x, t = 1.f / mul_add(abs(x), splat(0.3275911f), splat(1.f));
  F32 near = splat(-1.f / 75600), far = splat(1.061405429f);
  for (const float term : {1.f / 9360, -1.f / 1320, 1.f / 216, -1.f / 42, 0.1f, -1.f / 3, 1.f})
    near = mul_add(near, square, splat(term));
  for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
    far = mul_add(far, t, splat(term));
  return square < 0.64f ? near * x * 1.12837917f : with_sign_of(x, 1.f - far * t * exp(-square));
}

// The sine, or with kCosine the cosine. Angles are positions times frequencies, so they are large.
template <bool kCosine>
FXLATHE_INLINE F32 sine(F32 x) {
  constexpr double kShift = kCosine ? 0.5 : 0, kDoubleRounder = 0x1.8p52;
  const I32 huge = abs(x) > 0x1p22f;
  const F64 angle = FXLATHE_CONVERT(x, F64);
  const F64 turns = angle * 0.3183098861837907 + kShift + kDoubleRounder - kDoubleRounder;
  // Pi in two parts, the first short enough for an exact product.
  const F64 rest = angle - (turns - kShift) * 0x1.921fb54p1 - (turns - kShift) * 0x1.10b4611a62633p-29;
  const F64 square = rest * rest;
  F64 series = square * (1. / 6227020800) - 1. / 39916800;
  for (const double term : {1. / 362880, -1. / 5040, 1. / 120, -1. / 6, 1.}) series = series * square + term;
  const U32 odd = (U32)(FXLATHE_CONVERT(turns, F32) + kRounder) << 31;
  F32 y = (F32)((U32)FXLATHE_CONVERT(series * rest, F32) ^ odd);
  if (any_bit((U32)huge))
    for (int i = 0; i < kLanes; ++i)
      if (huge[i]) y[i] = kCosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
  return y;
}

}  // namespace fxlathe::FXLATHE_ISA
