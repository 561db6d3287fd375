// Norms and activation functions, which run alone or fused around a product.
#pragma once

#include "vec.h"

namespace fxlathe::FXLATHE_ISA {

FXLATHE_INLINE F32 load_as(DType type, const void* data, int64_t index, int64_t count) {
  F32 value;
  with_type(type, data, [&](auto* typed) { value = load_floats(typed + index, count); });
  return value;
}

FXLATHE_INLINE void store_as(DType type, void* data, int64_t index, F32 value, int64_t count) {
  with_type(type, data, [&](auto* typed) { store_floats(typed + index, value, count); });
}

// Reads `cols` elements from `index` on into `row`, and zeros after them up to `padded`.
inline void read_row(DType type, const void* data, int64_t index, int64_t cols, int64_t padded,
                     float* row) {
  with_type(type, data, [&](auto* typed) {
    int64_t k = 0;
    for (; k + kLanes <= cols; k += kLanes) store(row + k, load_floats(typed + index + k));
    for (; k < padded; k += kLanes) store(row + k, load_floats(typed + index + k, cols - k));
  });
}

// What rounding to int8 scales a padded row by: never zero, and NaN if any value is not finite.
inline float largest_magnitude(const float* row, int64_t padded) {
  // Compared as integers, a NaN is the largest value, where a float comparison would drop it.
  I32 largest = (I32)splat(0x1p-100f);
  for (int64_t k = 0; k < padded; k += kLanes) largest = max(largest, (I32)abs(load<F32>(row + k)));
  const int32_t bits = reduce_max(largest);
  return bits < 0x7f800000 ? load<float>(&bits) : __builtin_nanf("");
}

struct Norm {
  enum class Kind : int64_t { kNone, kRms, kLayer, kRmsOnePlusWeight } kind;
  const void *weight, *bias;  // Either may be null.
  double epsilon;
};

// In place, on a row whose last vector ends in zeros, as it does afterwards.
inline void normalise_row(const Norm& norm, DType parameter_type, float* row, int64_t cols) {
  if (norm.kind == Norm::Kind::kNone) return;
  if (norm.kind == Norm::Kind::kLayer) {
    F32 sum = {};
    for (int64_t k = 0; k < cols; k += kLanes) sum += load<F32>(row + k);
    const float mean = reduce_sum(sum) / cols;
    for (int64_t k = 0; k < cols; k += kLanes)
      store_floats(row + k, load<F32>(row + k) - mean, cols - k);
  }
  F32 squares = {};
  for (int64_t k = 0; k < cols; k += kLanes) squares += load<F32>(row + k) * load<F32>(row + k);
  const float scale = 1 / __builtin_sqrtf(reduce_sum(squares) / cols + float(norm.epsilon));
  with_type(parameter_type, norm.weight, [&](auto* weight) {
    const auto* const bias = static_cast<decltype(weight)>(norm.bias);
    const float offset = norm.kind == Norm::Kind::kRmsOnePlusWeight;
    for (int64_t k = 0; k < cols; k += kLanes) {
      F32 value = load<F32>(row + k) * scale;
      if (weight) value *= load_floats(weight + k, cols - k) + offset;
      if (bias) value += load_floats(bias + k, cols - k);
      store(row + k, value);
    }
  });
}

enum class Activation : int64_t { kNone, kRelu, kSilu, kGelu, kGeluTanh };

FXLATHE_INLINE F32 activate(Activation activation, F32 x) {
  switch (activation) {
    case Activation::kRelu:
      return max(F32{}, x);
    case Activation::kSilu:
      return x / (1.f + exp(-x));
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is the logistic function of 2u.
      return x / (1.f + exp(x * mul_add(x * x, splat(-0.0713548163f), splat(-1.59576912f))));
    case Activation::kGelu: {  // The normal tail by Abramowitz and Stegun 7.1.26: within 1e-7.
      const F32 t = 1.f / mul_add(abs(x), splat(0.231641888f), splat(1.f));
      F32 series = splat(0.530702714f);
      for (const float term : {-0.726576014f, 0.710706871f, -0.142248368f, 0.127414796f})
        series = mul_add(series, t, splat(term));
      const F32 tail = series * t * exp(x * x * -0.5f);
      return x * (x < 0.f ? tail : 1.f - tail);
    }
    default:
      return x;
  }
}

}  // namespace fxlathe::FXLATHE_ISA
