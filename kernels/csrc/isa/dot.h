// Dot products of 4 weight bytes with 4 activation bytes, added to 32-bit lanes.
#pragma once

#include "vec.h"

namespace fxlathe::FXLATHE_ISA {

// Whether `dot` is one instruction, and whether that takes weights of any size.
#if defined(FXLATHE_AVX512_VNNI) || defined(FXLATHE_AVX_VNNI)
constexpr bool kHasDot = true, kDotTakesUnsigned = true;
#elif defined(FXLATHE_NEON)
constexpr bool kHasDot = true, kDotTakesUnsigned = false;
#else
constexpr bool kHasDot = false, kDotTakesUnsigned = false;
#endif

// Neighbouring products of unsigned and signed bytes, added in 16 bits with saturation.
#if defined(FXLATHE_X86)
FXLATHE_INLINE I16 pair_products(U8 a, I8 b) {
  return (I16)FXLATHE_X86(maddubs_epi16)((Whole)a, (Whole)b);
}
FXLATHE_INLINE I32 pair_sums(I16 x) {
  return (I32)FXLATHE_X86(madd_epi16)((Whole)x, (Whole)(1 - I16{}));
}
#else
FXLATHE_INLINE I16 pair_products(U8 a, I8 b) {
  return (I16)((U16)a & 0xff) * ((I16)((U16)b << 8) >> 8) + (I16)((U16)a >> 8) * ((I16)b >> 8);
}
FXLATHE_INLINE I32 pair_sums(I16 x) { return ((I32)((U32)x << 16) >> 16) + ((I32)x >> 16); }
#endif

// Stops the compiler from reordering a long sum, which would spill its terms from the registers.
FXLATHE_INLINE auto settled(auto sum) {
#if defined(__AVX2__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// In assembly, since with the intrinsics GCC copies every accumulator on every use.
#if defined(__AVX512VNNI__)
#define FXLATHE_VNNI(name, sum, a, b) asm(name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#elif defined(FXLATHE_AVX_VNNI)
#define FXLATHE_VNNI(name, sum, a, b) asm("%{vex%} " name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

// Weights are at most 128, unless kDotTakesUnsigned; NEON takes them as signed. Activations are at
// most 127 in size.
FXLATHE_INLINE I32 dot(I32 sum, U8 weights, I8 x) {
#if defined(FXLATHE_VNNI)
  FXLATHE_VNNI("vpdpbusd", sum, weights, x);
  return sum;
#elif defined(FXLATHE_AVX512_VNNI)  // Emulated.
  return (I32)_mm512_dpbusd_epi32((Whole)sum, (Whole)weights, (Whole)x);
#elif defined(FXLATHE_NEON)
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)x);
#else
  return settled(sum + pair_sums(pair_products(weights, x)));
#endif
}

// Signed weights. Their signs move to the activations, so that 2 * 128 * 127 is the largest pair.
FXLATHE_INLINE I32 dot_signed(I32 sum, I8 weights, I8 x) {
#if defined(FXLATHE_NEON)
  return dot(sum, (U8)weights, x);
#elif defined(FXLATHE_AVX2)
  return dot(sum, (U8)_mm256_abs_epi8((__m256i)weights),
             (I8)_mm256_sign_epi8((__m256i)x, (__m256i)weights));
#else
  return dot(sum, weights < 0 ? -(U8)weights : (U8)weights, weights < 0 ? -x : x);
#endif
}

// The sum plus both products of each lane's halves.
FXLATHE_INLINE I32 dot(I32 sum, I16 a, I16 b) {
#if defined(FXLATHE_VNNI)
  FXLATHE_VNNI("vpdpwssd", sum, a, b);
  return sum;
#elif defined(FXLATHE_X86)
  return settled(sum + (I32)FXLATHE_X86(madd_epi16)((Whole)a, (Whole)b));
#else
  const auto low = [](I16 x) { return (I32)((U32)x << 16) >> 16; };
  return sum + low(a) * low(b) + ((I32)a >> 16) * ((I32)b >> 16);
#endif
}

// The 4 bytes at x + 4 * q, in every lane.
FXLATHE_INLINE I8 splat_quad(const void* x, int q) {
  return (I8)splat(load<int32_t>(as<char>(x) + 4 * q));
}

// `dot` with those. NEON picks them out of a vector, so it reads all of their 16 bytes.
FXLATHE_INLINE I32 dot_quad(I32 sum, U8 weights, const void* x, int q) {
#if defined(FXLATHE_NEON)
  const int8x16_t w = (int8x16_t)weights, quads = load<int8x16_t>(as<char>(x) + q / 4 * 16);
  if (q % 4 < 2) return q % 2 ? vdotq_laneq_s32(sum, w, quads, 1) : vdotq_laneq_s32(sum, w, quads, 0);
  return q % 2 ? vdotq_laneq_s32(sum, w, quads, 3) : vdotq_laneq_s32(sum, w, quads, 2);
#else
  return dot(sum, weights, splat_quad(x, q));
#endif
}

}  // namespace fxlathe::FXLATHE_ISA
