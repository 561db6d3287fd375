// Norms and activation functions, which run alone or fused around a product.
#pragma once

#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {

FXLATHE_INLINE F32 load_as(auto type, const void* data, int64_t index, int64_t count) {
  return with_type(type, data, [&](auto* typed) { return load_floats(typed + index, count); });
}

FXLATHE_INLINE void store_as(DType type, void* data, int64_t index, F32 value, int64_t count) {
  with_type(type, data, [&](auto* typed) { store_floats(typed + index, value, count); });
}

// Asks for every line of a range, which is to be read, or with kWrite written.
template <int kWrite = 0>
FXLATHE_INLINE void prefetch_lines(const void* data, int64_t bytes) {
  for (int64_t at = 0; at < bytes; at += kCacheLine)
    __builtin_prefetch(as<char>(data) + at, kWrite);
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

inline void write_row(DType type, void* data, int64_t index, int64_t cols, const float* row) {
  with_type(type, data, [&](auto* typed) {
    for (int64_t k = 0; k < cols; k += kLanes)
      store_floats(typed + index + k, load<F32>(row + k), cols - k);
  });
}

// The memory for a row of floats, padded to whole vectors.
inline int64_t row_bytes(int64_t cols) { return round_up(4 * cols, kCacheLine); }

// What rounding to int8 scales a padded row by: never zero, and NaN if any value is not finite.
inline float largest_magnitude(const float* row, int64_t padded) {
  // Compared as integers, a NaN is the largest value, where a float comparison would drop it.
  const auto size = [=](int64_t k) { return (I32)abs(load<F32>(row + k)); };
  I32 largest = (I32)splat(0x1p-100f);
  int64_t k = 0;
  for (; k + 4 * kLanes <= padded; k += 4 * kLanes)
    largest = max(largest, max(max(size(k), size(k + kLanes)),
                               max(size(k + 2 * kLanes), size(k + 3 * kLanes))));
  for (; k < padded; k += kLanes) largest = max(largest, size(k));
  const int32_t bits = reduce_max(largest);
  return bits < 0x7f800000 ? load<float>(&bits) : __builtin_nanf("");
}

FXLATHE_ENUM(NormKind, kNone, kRms, kLayer, kRmsOnePlusWeight)

struct Norm {
  NormKind kind;
  const void *weight, *bias;  // Either may be null.
  double epsilon;
  FXLATHE_FIELDS(kind, weight, bias, epsilon)
};

// The sum of `term` over a row's whole vectors, in four chains that hide the additions' latency.
FXLATHE_INLINE F32 sum_over(const float* row, int64_t whole, auto term) {
  F32 sums[4] = {};
  int64_t k = 0;
  for (; k + 4 * kLanes <= whole; k += 4 * kLanes)
    FXLATHE_UNROLL for (int i = 0; i < 4; ++i) sums[i] += term(load<F32>(row + k + i * kLanes));
  for (; k < whole; k += kLanes) sums[0] += term(load<F32>(row + k));
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// Writes the norm of `row` to `to`, which may be the same. Its last vector is padded with zeros.
inline void normalise_row(const Norm& norm, DType parameter_type, const float* row, int64_t cols,
                          float* to) {
  const int64_t whole = cols / kLanes * kLanes, rest = cols - whole;
  const F32 last = load_floats(row + whole, rest);
  float mean = 0;
  if (norm.kind == NormKind::kLayer)
    mean = reduce_sum(sum_over(row, whole, [](F32 x) { return x; }) + last) / cols;
  const auto square = [=](F32 x) { return (x - mean) * (x - mean); };
  const I32 inside = iota() < int32_t(rest);
  const F32 squares = sum_over(row, whole, square) + (inside ? square(last) : F32{});
  const float scale = 1 / __builtin_sqrtf(reduce_sum(squares) / cols + float(norm.epsilon));
  with_type(parameter_type, norm.weight, [&](auto* weight) {
    const auto* const bias = static_cast<decltype(weight)>(norm.bias);
    const float offset = norm.kind == NormKind::kRmsOnePlusWeight;
    const auto normalised = [=](F32 x, int64_t k, int64_t count) {
      x = (x - mean) * scale;
      if (weight) x *= load_floats(weight + k, count) + offset;
      return bias ? x + load_floats(bias + k, count) : x;
    };
    for (int64_t k = 0; k < whole; k += kLanes)
      store(to + k, normalised(load<F32>(row + k), k, kLanes));
    if (rest) store(to + whole, inside ? normalised(last, whole, rest) : F32{});
  });
}

FXLATHE_ENUM(Activation, kNone, kRelu, kSilu, kGelu, kGeluTanh)

// Horner's rule on several vectors in step, since each product waits for the one before.
template <int kCount, int kTerms>
FXLATHE_INLINE void polynomial(const float (&terms)[kTerms], const F32 (&x)[kCount],
                               F32 (&y)[kCount]) {
  FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) y[i] = splat(terms[0]);
  FXLATHE_UNROLL for (int term = 1; term < kTerms; ++term)
    FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) y[i] = mul_add(y[i], x[i], splat(terms[term]));
}

// max(x, 0) - |x| Q(|x|), for the normal distribution's tail Q. The two polynomials are minimax
// fits, of log2 Q and of 2^fraction, and the result is within 1e-7 before rounding.
template <int kCount>
FXLATHE_INLINE void gelu(F32 (&x)[kCount]) {
  constexpr float kLogTail[] = {-1.38706014e-6f, 2.29129366e-5f, -1.12758478e-4f,
                                -3.0074214e-4f,  7.2565621e-3f,  -5.26127184e-2f,
                                -0.459176486f,   -1.15110796f,   -1.f};
  constexpr float kPower[] = {1.32647423e-3f, 9.67151798e-3f, 5.55073376e-2f,
                              0.24022242f,    0.693146978f,   1.f};
  constexpr float kNoTail = 8;
  F32 size[kCount], exponent[kCount], fraction[kCount], tail[kCount];
  FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) size[i] = abs(x[i]);
  polynomial(kLogTail, size, fraction);
  FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) {
    exponent[i] = fraction[i] + kRounder;
    fraction[i] -= exponent[i] - kRounder;
  }
  polynomial(kPower, fraction, tail);
  FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) {
    const F32 scaled = (F32)((U32)tail[i] + ((U32)exponent[i] << 23)), size = abs(x[i]);
    x[i] = max(F32{}, x[i]) - (size < kNoTail ? size * scaled : F32{});
  }
}

template <int kCount>
FXLATHE_INLINE void activate(Activation activation, F32 (&values)[kCount]) {
  if (activation == Activation::kGelu) {
    gelu(values);
  } else if (activation == Activation::kRelu) {
    FXLATHE_UNROLL for (F32& x : values) x = max(F32{}, x);
  } else if (activation != Activation::kNone) {
    // Both are x times a logistic function: (1 + tanh(u)) / 2 is that of 2u.
    const bool silu = activation == Activation::kSilu;
    const F32 cubic = splat(-0.0713548163f), linear = splat(-1.59576912f);
    FXLATHE_UNROLL for (F32& x : values)
      x /= 1.f + exp(silu ? -x : x * mul_add(x * x, cubic, linear));
  }
}

FXLATHE_INLINE F32 activate(Activation activation, F32 x) {
  F32 values[] = {x};
  activate(activation, values);
  return values[0];
}

}  // namespace fxlathe::FXLATHE_ISA
