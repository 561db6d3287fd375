// The vector layer. Arithmetic, comparisons and shifts are the compiler's vector operators; only
// what those cannot say is spelled per instruction set.
#pragma once

#include <utility>

#include "runtime/kernel.h"

#if defined(FXLATHE_AVX512) || defined(FXLATHE_AVX2)
#include <immintrin.h>
#elif defined(FXLATHE_NEON)
#include <arm_neon.h>
#endif

#define FXLATHE_INLINE inline __attribute__((always_inline))
#define FXLATHE_UNROLL _Pragma("GCC unroll 32")

namespace fxlathe::FXLATHE_ISA {

// FXLATHE_X86 names an intrinsic of either width, whose integers are `Whole` or `Half` vectors.
#if defined(FXLATHE_AVX512)
#define FXLATHE_X86(name) _mm512_##name
using Whole = __m512i;
using Half = __m256i;
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(FXLATHE_AVX2)
#define FXLATHE_X86(name) _mm256_##name
using Whole = __m256i;
using Half = __m128i;
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(FXLATHE_NEON)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif
constexpr int kLanes = kVectorBytes / 4;
constexpr bool kPortable = kVectorBytes == 16 && kRegisters == 16;

template <class T, int kBytes = kVectorBytes>
using Vector [[gnu::vector_size(kBytes)]] = T;
using F32 = Vector<float>;
using I32 = Vector<int32_t>;
using U32 = Vector<uint32_t>;
using I16 = Vector<int16_t>;
using U16 = Vector<uint16_t>;
using I8 = Vector<int8_t>;
using U8 = Vector<uint8_t>;

enum class BF16 : uint16_t {};
enum class F16 : uint16_t {};

// Memory as elements of type T.
template <class T>
FXLATHE_INLINE T* as(void* data) { return static_cast<T*>(data); }
template <class T>
FXLATHE_INLINE const T* as(const void* data) { return static_cast<const T*>(data); }

template <class V>
FXLATHE_INLINE V load(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

FXLATHE_INLINE void store(void* to, auto value) { __builtin_memcpy(to, &value, sizeof value); }

// Subtracting zero keeps every bit, the sign of a zero included, and compiles to a broadcast.
FXLATHE_INLINE F32 splat(float value) { return value - F32{}; }
FXLATHE_INLINE I32 splat(int32_t value) { return value - I32{}; }

// These give `b` if either is NaN.
template <class V>
FXLATHE_INLINE V min(V a, std::type_identity_t<V> b) { return a < b ? a : b; }
template <class V>
FXLATHE_INLINE V max(V a, std::type_identity_t<V> b) { return a > b ? a : b; }

FXLATHE_INLINE F32 abs(F32 x) { return (F32)((U32)x & 0x7fffffff); }
FXLATHE_INLINE F32 to_float(I32 x) { return __builtin_convertvector(x, F32); }

// a * b + c, rounded once where the instruction set can.
FXLATHE_INLINE F32 mul_add(F32 a, F32 b, F32 c) {
#if defined(FXLATHE_X86)
  return FXLATHE_X86(fmadd_ps)(a, b, c);
#elif defined(FXLATHE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Adding this to a float under 2^22 leaves its nearest integer, ties to even, in the low bits.
constexpr float kRounder = 0x1.8p23f;
FXLATHE_INLINE I32 round_to_int(F32 x) { return (I32)(x + kRounder) - (I32)splat(kRounder); }

// Lane i takes lane kSource(i) of `a` and `b` in a row.
template <int (*kSource)(int), class V>
FXLATHE_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
    return __builtin_shufflevector(a, b, kSource(kLane)...);
  }(std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance>
constexpr int exchanged(int lane) { return lane ^ kDistance; }

constexpr int32_t kLaneNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
FXLATHE_INLINE I32 iota() { return load<I32>(kLaneNumbers); }

template <int kDistance = kLanes / 2>
FXLATHE_INLINE auto reduce_sum(auto x) {
  if constexpr (kDistance == 0) return x[0];
  else return reduce_sum<kDistance / 2>(x + shuffle<exchanged<kDistance>>(x, x));
}

template <int kDistance = kLanes / 2>
FXLATHE_INLINE auto reduce_max(auto x) {
  if constexpr (kDistance == 0) return x[0];
  else return reduce_max<kDistance / 2>(max(x, shuffle<exchanged<kDistance>>(x, x)));
}

FXLATHE_INLINE bool any_bit(U32 x) {
#if defined(FXLATHE_AVX512)
  return _mm512_test_epi32_mask((__m512i)x, (__m512i)x);
#elif defined(FXLATHE_AVX2)
  return !_mm256_testz_si256((__m256i)x, (__m256i)x);
#else
  return ((Vector<uint64_t>)x)[0] | ((Vector<uint64_t>)x)[1];
#endif
}

// Reads kLanes elements of any stored type as floats.
FXLATHE_INLINE F32 load_floats(const float* from) { return load<F32>(from); }

FXLATHE_INLINE U32 load_halves(const void* from) {
#if defined(FXLATHE_X86)
  return (U32)FXLATHE_X86(cvtepu16_epi32)(load<Half>(from));
#elif defined(FXLATHE_NEON)
  return vmovl_u16(load<uint16x4_t>(from));
#else
  return __builtin_convertvector((load<Vector<uint16_t, 2 * kLanes>>(from)), U32);
#endif
}

FXLATHE_INLINE F32 load_floats(const BF16* from) { return (F32)(load_halves(from) << 16); }

FXLATHE_INLINE F32 load_floats(const F16* from) {
#if defined(FXLATHE_X86)
  return FXLATHE_X86(cvtph_ps)(load<Half>(from));
#elif defined(FXLATHE_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const U32 bits = load_halves(from), magnitude = bits & 0x7fff;
  const U32 finite = (U32)((F32)(magnitude << 13) * 0x1p112f);
  return (F32)((magnitude >= 0x7c00 ? finite | 0x7f800000 : finite) | (bits ^ magnitude) << 16);
#endif
}

FXLATHE_INLINE F32 load_floats(const int8_t* from) {
#if defined(FXLATHE_AVX512)
  return to_float((I32)_mm512_cvtepi8_epi32(load<__m128i>(from)));
#elif defined(FXLATHE_AVX2)
  return to_float((I32)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from))));
#else
  return to_float(__builtin_convertvector((load<Vector<int8_t, kLanes>>(from)), I32));
#endif
}

// Writes kLanes floats as any stored type, rounded to nearest, ties to even.
FXLATHE_INLINE void store_floats(float* to, F32 x) { store(to, x); }

FXLATHE_INLINE void store_halves(void* to, U32 x) {
#if defined(FXLATHE_AVX2)
  store(to, _mm_packus_epi32(_mm256_castsi256_si128((__m256i)x),
                             _mm256_extracti128_si256((__m256i)x, 1)));
#else
  store(to, __builtin_convertvector(x, Vector<uint16_t, 2 * kLanes>));
#endif
}

FXLATHE_INLINE void store_floats(BF16* to, F32 x) {
  const U32 bits = (U32)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store_halves(to, x == x ? rounded : 0x7fc0 - U32{});
}

FXLATHE_INLINE void store_floats(F16* to, F32 x) {
#if defined(FXLATHE_X86)
  store(to, FXLATHE_X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(FXLATHE_NEON)
  store(to, vcvt_f16_f32(x));
#else
  const U32 magnitude = (U32)abs(x);
  const U32 normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  const U32 subnormal = (U32)(abs(x) + 0.5f) - (U32)splat(0.5f);
  const U32 finite = abs(x) < 0x1p-14f ? subnormal : min(normal, 0x7c00 - U32{});
  store_halves(to, (x == x ? finite : 0x7e00 - U32{}) | ((U32)x ^ magnitude) >> 16);
#endif
}

// Writes the low byte of each lane. The values must fit in int8.
FXLATHE_INLINE void store_bytes(void* to, I32 x) {
#if defined(FXLATHE_AVX2)
  const __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                         _mm256_extracti128_si256((__m256i)x, 1));
  store(to, _mm_cvtsi128_si64(_mm_packs_epi16(halves, halves)));
#else
  store(to, __builtin_convertvector(x, Vector<int8_t, kLanes>));
#endif
}

// The same for the first `count` elements of a row's end; further lanes read as zero.
template <class T>
FXLATHE_INLINE F32 load_floats(const T* from, int64_t count) {
  if (count >= kLanes) return load_floats(from);
  T padded[kLanes] = {};
  if (count > 0) __builtin_memcpy(padded, from, count * sizeof(T));
  return load_floats(padded);
}

template <class T>
FXLATHE_INLINE void store_floats(T* to, F32 x, int64_t count) {
  if (count >= kLanes) return store_floats(to, x);
  T padded[kLanes];
  store_floats(padded, x);
  if (count > 0) __builtin_memcpy(to, padded, count * sizeof(T));
}

// Calls `body` with `data` as a pointer to its element type.
FXLATHE_INLINE auto with_type(DType type, auto* data, auto&& body) {
  if (type == DType::kFloat32) return body(as<float>(data));
  return type == DType::kBfloat16 ? body(as<BF16>(data)) : body(as<F16>(data));
}

// The same for a cache or a mask.
FXLATHE_INLINE auto with_type(Stored type, const void* data, auto&& body) {
  return type > Stored::kFloat16 ? body(as<int8_t>(data)) : with_type(DType(type), data, body);
}

// Calls `body` with `count`, which must be at least 1, as a compile-time constant of at most kMost.
template <int kMost>
FXLATHE_INLINE void with_count(int64_t count, auto&& body) {
  if constexpr (kMost > 1)
    if (count < kMost) return with_count<kMost - 1>(count, body);
  body(std::integral_constant<int, kMost>{});
}

// 16 bytes, repeated.
FXLATHE_INLINE U8 repeated(const uint8_t* bytes) {
#if defined(FXLATHE_AVX512)
  return (U8)_mm512_broadcast_i32x4(load<__m128i>(bytes));
#elif defined(FXLATHE_AVX2)
  return (U8)_mm256_broadcastsi128_si256(load<__m128i>(bytes));
#else
  return load<U8>(bytes);
#endif
}

// Each byte of `indices`, under 16, picks one of 16 repeated bytes. From 128 on it gives 0.
FXLATHE_INLINE U8 lookup(U8 table, U8 indices) {
#if defined(FXLATHE_X86)
  return (U8)FXLATHE_X86(shuffle_epi8)((Whole)table, (Whole)indices);
#elif defined(FXLATHE_NEON)
  return vqtbl1q_u8(table, indices);
#else
  U8 picked = {};
  for (uint8_t i = 0; i < 16; ++i) picked |= (U8)(indices == i) & table[i];
  return picked;
#endif
}

// For each byte of `choices`.
FXLATHE_INLINE U8 by_top_bit(U8 choices, U8 where_set, U8 elsewhere) {
#if defined(FXLATHE_AVX2)
  return (U8)_mm256_blendv_epi8((__m256i)elsewhere, (__m256i)where_set, (__m256i)choices);
#else
  return (I8)choices < 0 ? where_set : elsewhere;
#endif
}

// e^x within 2 ulp. Under -87 it is exactly zero, over 88 it stays at e^88, and NaN is kept.
FXLATHE_INLINE F32 exp(F32 x) {
  const F32 bounded = min(splat(88.f), max(splat(-87.f), x));
  const F32 shifted = mul_add(bounded, splat(1.44269504f), splat(kRounder));
  const F32 n = shifted - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const F32 r = mul_add(n, splat(-1.42860677e-6f), mul_add(n, splat(-0.693145752f), bounded));
  F32 series = splat(1.f / 5040);
  for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
    series = mul_add(series, r, splat(term));
  return x < -87.f ? F32{} : series * (F32)(((U32)shifted + 127) << 23);
}

}  // namespace fxlathe::FXLATHE_ISA
