// Dot products of 4 weight bytes with 4 activation bytes, added to 32-bit lanes.
#pragma once

#include "vec.h"

namespace fxlathe::FXLATHE_ISA {

// With VNNI an unsigned byte of any size can be a factor. Elsewhere int8 weights stay signed.
#if defined(FXLATHE_AVX512_VNNI)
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
FXLATHE_INLINE I32 settled(I32 sum) {
#if defined(__AVX2__)
  asm("" : "+v"(sum));
#endif
  return sum;
}

// Weights are unsigned: under 64, unless kDotTakesUnsigned. Activations are at most 127 in size.
FXLATHE_INLINE I32 dot(I32 sum, U8 weights, I8 x) {
#if defined(__AVX512VNNI__)
  // With the intrinsic, GCC copies every accumulator on every use.
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(x));
  return sum;
#elif defined(FXLATHE_AVX512_VNNI)  // Emulated.
  return (I32)_mm512_dpbusd_epi32((Whole)sum, (Whole)weights, (Whole)x);
#elif defined(FXLATHE_NEON)
  return vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)x);
#else
  return settled(sum + pair_sums(pair_products(weights, x)));
#endif
}

// Two dot products of weights under 64, widened once: 4 * 63 * 127 fits in 16 bits.
FXLATHE_INLINE I32 dot_twice(I32 sum, U8 w0, I8 x0, U8 w1, I8 x1) {
  return settled(sum + pair_sums(pair_products(w0, x0) + pair_products(w1, x1)));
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

}  // namespace fxlathe::FXLATHE_ISA
