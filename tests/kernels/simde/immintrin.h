// Stands in for the compiler's header when AVX-512 is emulated: SIMDe, and what that lacks.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

namespace emulated {

template <class T>
using Lanes [[gnu::vector_size(16 * sizeof(T))]] = T;

template <class From, class To, class Result, class Vector>
Result convert(Vector x) {
  return (Result)__builtin_convertvector((Lanes<From>)x, Lanes<To>);
}

// SIMDe's rounds twice.
inline __m512 fused(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

}  // namespace emulated

#undef _mm512_fmadd_ps
#undef _mm512_cvtph_ps
#undef _mm512_cvtepu16_epi32
#define _mm512_fmadd_ps emulated::fused
#define _mm512_cvtph_ps emulated::convert<_Float16, float, __m512>
#define _mm512_cvtps_ph(x, rounding) emulated::convert<float, _Float16, __m256i>(x)
#define _mm512_cvtepi8_epi32 emulated::convert<int8_t, int32_t, __m512i>
#define _mm512_cvtepu8_epi32 emulated::convert<uint8_t, int32_t, __m512i>
#define _mm512_cvtepu16_epi32 emulated::convert<uint16_t, int32_t, __m512i>
