// Reads a NUQ weight: gemma.cpp's interleaved stream of the padded, row-major matrix, then a scale.
#pragma once

#include "formats.h"

namespace fxlathe::FXLATHE_ISA {

constexpr int kNuqGroup = 256, kNuqTable = 16, kNuqGroupBytes = kNuqTable + kNuqGroup / 2;
constexpr int kStepVectors = kStep / kLanes;

// An SFP code as the bits of a float.
template <class T>
FXLATHE_INLINE T sfp_bits(T code) {
  const T c = code & 0x7f;
  return (c != 0 ? (0x340 + c + min(c, 64 - T{})) << 20 : T{}) | (code & 0x80) << 24;
}

// A group's 16 centres. `decode` gives a step's 32 weights in whatever order is cheapest: slot i
// holds the step's column `column(i)`, and the activations are put in the same order once.
class Centres {
 public:
#if defined(FXLATHE_AVX512)
  explicit FXLATHE_INLINE Centres(const uint8_t* codes) : values_(sfp_bits(widen(codes))) {}
  static constexpr int column(int slot) { return slot % 16 * 2 + slot / 16; }
  FXLATHE_INLINE void decode(const uint8_t* nibbles, F32* to) const {
    const U32 bytes = widen(nibbles);
    to[0] = (F32)_mm512_permutexvar_epi32((__m512i)bytes, (__m512i)values_);
    to[1] = (F32)_mm512_permutexvar_epi32((__m512i)(bytes >> 4), (__m512i)values_);
  }

 private:
  static FXLATHE_INLINE U32 widen(const uint8_t* bytes) {
#if defined(FXLATHE_SIMDE)
    return __builtin_convertvector((load<Vector<uint8_t, 16>>(bytes)), U32);
#else
    return (U32)_mm512_cvtepu8_epi32(load<__m128i>(bytes));
#endif
  }
  U32 values_;

#elif defined(FXLATHE_AVX2) || defined(FXLATHE_NEON)
  // Two byte shuffles look up the halves of each centre's bfloat16.
  explicit FXLATHE_INLINE Centres(const uint8_t* table) {
    const U8 codes = repeated(table), c = codes & 0x7f, sum = c + min(c, 64 - U8{});
    low_ = (U8)((U16)(sum & 15) << 4);
    high_ = (field(sum, 4, 15) + ((U8)(c != 0) & 0x34)) | (codes & 0x80);
  }
  static constexpr int column(int slot) {
    const int vector = slot / kLanes % 4, nibble = kLanes == 8 ? slot / 4 % 2 : slot / 16;
    return 2 * (vector / 2 * 8 + slot % 4 * 2 + vector % 2) + nibble;
  }
  FXLATHE_INLINE void decode(const uint8_t* nibbles, F32* to) const {
    const U8 bytes = repeated(nibbles);
#if defined(FXLATHE_AVX2)
    look_up((U8)((U32)bytes >> U32{0, 0, 0, 0, 4, 4, 4, 4}) & 15, to);
#else
    look_up(bytes & 15, to);
    look_up(bytes >> 4, to + 4);
#endif
  }

 private:
  static FXLATHE_INLINE U8 repeated(const uint8_t* bytes) {
#if defined(FXLATHE_AVX2)
    return (U8)_mm256_broadcastsi128_si256(load<__m128i>(bytes));
#else
    return load<U8>(bytes);
#endif
  }
  FXLATHE_INLINE void look_up(U8 indices, F32* to) const {
#if defined(FXLATHE_AVX2)
    const __m256i low = _mm256_shuffle_epi8((__m256i)low_, (__m256i)indices);
    const __m256i high = _mm256_shuffle_epi8((__m256i)high_, (__m256i)indices);
    const U16 first = (U16)_mm256_unpacklo_epi8(low, high);
    const U16 second = (U16)_mm256_unpackhi_epi8(low, high);
#else
    const U8 low = vqtbl1q_u8(low_, indices), high = vqtbl1q_u8(high_, indices);
    const U16 first = (U16)vzip1q_u8(low, high), second = (U16)vzip2q_u8(low, high);
#endif
    to[0] = low_halves(first), to[1] = high_halves(first);
    to[2] = low_halves(second), to[3] = high_halves(second);
  }
  U8 low_, high_;

#else
  explicit Centres(const uint8_t* codes) {
    for (int i = 0; i < kNuqTable; ++i) values_[i] = sfp_bits<uint32_t>(codes[i]);
  }
  static constexpr int column(int slot) { return slot; }
  FXLATHE_INLINE void decode(const uint8_t* nibbles, F32* to) const {
    FXLATHE_UNROLL for (int v = 0; v < kStepVectors; ++v) {
      const int a = nibbles[2 * v], b = nibbles[2 * v + 1];
      to[v] = (F32)U32{values_[a & 15], values_[a >> 4], values_[b & 15], values_[b >> 4]};
    }
  }

 private:
  uint32_t values_[kNuqTable];
#endif
};

// Calls body(column, weights) for each step of a panel's row, which has `cols` columns with its
// padding. Groups take no notice of row ends.
template <class Body>
FXLATHE_INLINE void for_nuq_steps(const uint8_t* panel, int64_t cols, int64_t row, Body&& body) {
  const uint8_t* group = panel + row * cols / kNuqGroup * kNuqGroupBytes;
  int64_t first = row * cols % kNuqGroup;
  for (int64_t k = 0; k < cols; group += kNuqGroupBytes, first = 0) {
    FXLATHE_UNROLL for (int at = 0; at < kNuqGroupBytes; at += kLine)
      __builtin_prefetch(group + 2048 + at);
    const Centres centres(group);
    const auto step = [&](int64_t at) __attribute__((always_inline)) {
      F32 weights[kStepVectors];
      centres.decode(group + kNuqTable + at / 2, weights);
      body(k, weights);
      k += kStep;
    };
    if (first == 0 && k + kNuqGroup <= cols) {
      FXLATHE_UNROLL for (int at = 0; at < kNuqGroup; at += kStep) step(at);
    } else {
      for (int64_t at = first; at < kNuqGroup && k < cols; at += kStep) step(at);
    }
  }
}

}  // namespace fxlathe::FXLATHE_ISA
