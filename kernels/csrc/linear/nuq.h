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
struct Centres {
#if defined(FXLATHE_AVX512)
  U32 values;

  static FXLATHE_INLINE U32 widen(const uint8_t* bytes) {
    return (U32)_mm512_cvtepu8_epi32(load<__m128i>(bytes));
  }
  explicit FXLATHE_INLINE Centres(const uint8_t* codes) : values(sfp_bits(widen(codes))) {}
  static constexpr int column(int slot) { return slot % 16 * 2 + slot / 16; }
  FXLATHE_INLINE void decode(const uint8_t* nibbles, F32* to) const {
    const U32 bytes = widen(nibbles);
    to[0] = (F32)_mm512_permutexvar_epi32((Whole)bytes, (Whole)values);
    to[1] = (F32)_mm512_permutexvar_epi32((Whole)(bytes >> 4), (Whole)values);
  }

#elif defined(FXLATHE_AVX2) || defined(FXLATHE_NEON)
  U8 low, high;  // Two byte shuffles look up the halves of each centre's bfloat16.

  explicit FXLATHE_INLINE Centres(const uint8_t* table) {
    const U8 codes = repeated(table), c = codes & 0x7f, sum = c + min(c, 64 - U8{});
    low = (U8)((U16)(sum & 15) << 4);
    high = (field(sum, 4, 15) + ((U8)(c != 0) & 0x34)) | (codes & 0x80);
  }
  static constexpr int column(int slot) {
    const int vector = slot / kLanes % 4, nibble = kLanes == 8 ? slot / 4 % 2 : slot / 16;
    return 2 * (vector / 2 * 8 + slot % 4 * 2 + vector % 2) + nibble;
  }
  // Interleaves 8 of each 16 bytes of two vectors.
  template <int kFrom>
  static constexpr int zip(int i) { return i % 2 * kVectorBytes + i / 16 * 16 + kFrom + i % 16 / 2; }
  FXLATHE_INLINE void decode(const uint8_t* nibbles, F32* to) const {
    // The low nibbles fill 16 bytes, and the high ones the next 16.
    FXLATHE_UNROLL for (int lane = 0; lane < 8; lane += kLanes, to += 4) {
      const U8 indices = (U8)((U32)repeated(nibbles) >> (U32)((iota() + lane) & 4)) & 15;
      const U8 lows = lookup(low, indices), highs = lookup(high, indices);
      const U16 first = (U16)shuffle<zip<0>>(lows, highs), second = (U16)shuffle<zip<8>>(lows, highs);
      to[0] = low_halves(first), to[1] = high_halves(first);
      to[2] = low_halves(second), to[3] = high_halves(second);
    }
  }

#else
  uint32_t values[kNuqTable];

  explicit Centres(const uint8_t* codes) {
    for (int i = 0; i < kNuqTable; ++i) values[i] = sfp_bits<uint32_t>(codes[i]);
  }
  static constexpr int column(int slot) { return slot; }
  FXLATHE_INLINE void decode(const uint8_t* nibbles, F32* to) const {
    FXLATHE_UNROLL for (int v = 0; v < kStepVectors; ++v) {
      const int a = nibbles[2 * v], b = nibbles[2 * v + 1];
      to[v] = (F32)U32{values[a & 15], values[a >> 4], values[b & 15], values[b >> 4]};
    }
  }
#endif
};

// Calls body(column, weights) for each step of a panel's row, which has `cols` columns with its
// padding. Groups take no notice of row ends.
FXLATHE_INLINE void for_nuq_steps(const uint8_t* panel, int64_t cols, int64_t row, auto&& body) {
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
    };
    // Portable steps are long enough as they are, and unrolled they take half a minute to compile.
    if (!kPortable && first == 0 && k + kNuqGroup <= cols) {
      FXLATHE_UNROLL for (int at = 0; at < kNuqGroup; at += kStep, k += kStep) step(at);
    } else {
      for (int64_t at = first; at < kNuqGroup && k < cols; at += kStep, k += kStep) step(at);
    }
  }
}

}  // namespace fxlathe::FXLATHE_ISA
