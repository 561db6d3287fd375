// The packed formats, as decode policies. Each has a record of its name in formats/table.py.
#pragma once

#include <array>
#include <tuple>

#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {

// A line holds 4 bytes of each of a panel's 16 rows, so a vector of it serves kLanes rows.
constexpr int kPanelRows = 16, kLine = 64, kPanelVectors = kPanelRows / kLanes;
// A step is the 32 columns after which every format's pattern repeats: 8 quads of 4 columns.
constexpr int kStep = 32, kQuads = 8;

FXLATHE_INLINE U8 line(const uint8_t* step, int index) { return load<U8>(step + index * kLine); }

// Each byte shifted right, then masked. The mask also drops what the 16-bit shift carries over.
FXLATHE_INLINE U8 field(U8 bytes, int shift, uint8_t mask) { return (U8)((U16)bytes >> shift) & mask; }

struct AnyFormat {};

// An integer format's `quad` gives each row's 4 levels, plus kCentre, as unsigned bytes. Where
// they stay below 64, a whole step's products can be added in 16 bits.
struct IntegerFormat : AnyFormat {
  static constexpr bool kLevels = false;  // An uneven grid lists them, plus kCentre, the largest last.
};

// Each weight takes its nearest level.
struct ScalarFormat : IntegerFormat {};

struct Int8 : ScalarFormat {
  static constexpr int kBits = 8, kCentre = 128;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) { return line(step, q) ^ 0x80; }
};

struct Int6 : ScalarFormat {
  static constexpr int kBits = 6, kCentre = 32;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) {
    const uint8_t* const at = step + q / 4 * 3 * kLine;
    if (q % 4 < 3) return line(at, q % 4) & 0x3f;
    return field(line(at, 0), 6, 0x03) | field(line(at, 1), 4, 0x0c) | field(line(at, 2), 2, 0x30);
  }
};

struct Int5 : ScalarFormat {
  static constexpr int kBits = 5, kCentre = 16;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) {
    if (q < 5) return line(step, q) & 0x1f;
    const U8 low = field(line(step, q - 5), 5, 0x07);
    if (q < 7) return low | field(line(step, q - 2), 2, 0x18);
    return low | field(line(step, 3), 4, 0x08) | field(line(step, 4), 3, 0x10);
  }
};

struct Int4 : ScalarFormat {
  static constexpr int kBits = 4, kCentre = 32;
  static constexpr uint8_t kLevels[16] = {0,  9,  14, 18, 21, 24, 27, 30,
                                          33, 36, 39, 42, 45, 49, 54, 60};
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) {
    return lookup(repeated(kLevels), field(line(step, q / 2), q % 2 * 4, 0x0f));
  }
};

// A step's 32 weights are a ring. Bit 1 of a level's index is not stored: it is the parity of bit 0
// at the places 2 and 1 ahead and 2 behind. Place 8j + 4h + i is byte j of quad 2i + h.
struct TrellisFormat : IntegerFormat {
  static constexpr int kCentre = 32;
};

// A row's word, rotated toward its low end.
FXLATHE_INLINE U32 turned(U32 word, int bits) { return word >> (bits & 31) | word << (-bits & 31); }

// Bits 0 and 1 of the even or the odd places. Line 0 has bit 0 of every place, so a few rotations
// give all the parities.
FXLATHE_INLINE U32 low_pairs(const uint8_t* step, bool odd) {
  // Each place's parity takes the bit above it, and that bit is one of its three terms.
  const U32 low = (U32)line(step, 0), other_terms = turned(low, 1) ^ turned(low, -3);
  return odd ? turned(low ^ (other_terms & 0x55555555), 1) : low ^ (other_terms & 0xaaaaaaaa);
}

// A second round of interleaving makes nibbles of the indices.
template <class F>
FXLATHE_INLINE U8 quad_of_planes(const uint8_t* step, int q) {
  const int odd = q / 2 % 2, upper = q / 4;
  const U32 pairs = low_pairs(step, odd);
  const U32 high = F::kBits == 3 ? (U32)line(step, 1 + odd) : (U32)line(step, 1) >> odd;
  const U32 swapped = (pairs >> 2 ^ high) & 0x33333333, indices = upper ? high ^ swapped : pairs ^ swapped << 2;
  return lookup(repeated(F::kLevels), field((U8)indices, q % 2 * 4, 0x0f));
}

// Its levels are there twice, since the top bit of an index is then another weight's.
struct Int2 : TrellisFormat {
  static constexpr int kBits = 2;
  static constexpr uint8_t kLevels[16] = {2, 15, 23, 29, 35, 41, 49, 62, 2, 15, 23, 29, 35, 41, 49, 62};
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) { return quad_of_planes<Int2>(step, q); }
};

struct Int3 : TrellisFormat {
  static constexpr int kBits = 3;
  static constexpr uint8_t kLevels[16] = {0, 9, 15, 19, 22, 25, 28, 30, 33, 35, 38, 41, 44, 48, 54, 63};
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) { return quad_of_planes<Int3>(step, q); }
};

// A nibble has bit 0 of the index on top, so that the parity lands where a blend looks for it.
struct Int4t : TrellisFormat {
  static constexpr int kBits = 4;
  static constexpr uint8_t kLevels[32] = {3,  8,  12, 15, 17, 19, 21, 23, 24, 25, 26, 27, 28, 29, 30, 31,
                                          32, 33, 34, 35, 36, 37, 38, 39, 40, 42, 44, 46, 48, 51, 55, 61};
  static constexpr auto kByParity = [] {
    std::array<uint8_t, 32> tables = {};
    for (int i = 0; i < 32; ++i) tables[i / 2 % 2 * 16 + i % 2 * 8 + i / 4] = kLevels[i];
    return tables;
  }();
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) {
    const auto ahead = [&](int places) __attribute__((always_inline)) {
      return turned((U32)line(step, (q / 2 + places) & 3), 4 * ((q / 2 + places) >> 2));
    };
    const U32 parities = ahead(2) ^ ahead(1) ^ ahead(-2);
    const U8 code = field(line(step, q / 2), q % 2 * 4, 0x0f);
    return by_top_bit((U8)(q % 2 ? parities : parities << 4), lookup(repeated(&kByParity[16]), code),
                      lookup(repeated(&kByParity[0]), code));
  }
};

// Its code is 55 minus the index, modulo 64. So the levels fall evenly up to code 47, and the last 16
// fit one shuffle. A key is minus the level, which that shuffle ignores, or else a place in it.
struct Int5t : TrellisFormat {
  static constexpr int kBits = 5, kCentre = 64;
  static constexpr uint8_t kLevels[16] = {7, 17, 23, 28, 31, 34, 36, 38, 89, 91, 93, 96, 99, 104, 110, 120};  // Those 16.
  static constexpr auto kTables = [] {
    std::array<uint8_t, 32> tables = {};
    for (int i = 0; i < 16; ++i) tables[i] = 4 * i - (i < 12 ? 87 : 48), tables[16 + i] = kLevels[i ^ 7] + i;
    return tables;
  }();
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) {
    const U8 low = field((U8)low_pairs(step, q / 2 % 2), q / 4 * 2 + q % 2 * 4, 0x03);
    const U8 key = lookup(repeated(&kTables[0]), field(line(step, 1 + q / 2), q % 2 * 4, 0x0f)) + low;
    return lookup(repeated(&kTables[16]), key) - key;
  }
};

// The grid of another quantiser. Its `quad` gives each row's 4 levels, plus `added`, as bytes.
struct GridFormat : AnyFormat {};

struct Q8 : GridFormat {
  static constexpr int kBits = 8, kCentre = 128;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q, uint8_t added) { return line(step, q) ^ added; }
  static float level(int code) { return int8_t(code); }
};

struct Q4 : GridFormat {
  static constexpr int kBits = 4, kCentre = 8;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q, uint8_t added) {
    return field(line(step, q / 2), q % 2 * 4, 0x0f) + uint8_t(added - kCentre);
  }
  static float level(int code) { return code - kCentre; }
};

template <int kCentreOfTable, int8_t... kLevel>
struct Table : GridFormat {
  static constexpr int kBits = 4, kCentre = kCentreOfTable;
  static constexpr uint8_t kLevels[16] = {uint8_t(kLevel)...};
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q, uint8_t added) {
    return lookup(repeated(kLevels) + added, field(line(step, q / 2), q % 2 * 4, 0x0f));
  }
  static float level(int code) { return int8_t(kLevels[code]); }
};

struct Fp4 : Table<16, 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12> {};
struct Iq4 : Table<128, -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113> {};

// Products take its levels in 127ths, as they do the activations.
struct Nf4 : Table<128, -127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127> {
  static float level(int code) {
    static constexpr float kExact[16] = {
        -1.f,         -0.6961928f, -0.52507305f, -0.3949175f, -0.28444138f, -0.18477343f,
        -0.091050036f, 0.f,        0.0795803f,   0.1609302f,  0.2461123f,   0.33791524f,
        0.44070983f,  0.562617f,   0.72295684f,  1.f};
    return kExact[code];
  }
};

// A float format's `quad` gives the 4 columns as floats, in units of kUnit.
struct FloatFormat : AnyFormat {};

using Floats = std::array<F32, 4>;

FXLATHE_INLINE F32 low_halves(U16 x) { return (F32)((U32)x << 16); }
FXLATHE_INLINE F32 high_halves(U16 x) { return (F32)((U32)x & 0xffff0000); }

struct Bf16 : FloatFormat {
  static constexpr int kBits = 16;
  static constexpr float kUnit = 1;
  static FXLATHE_INLINE Floats quad(const uint8_t* step, int q) {
    const U16 first = (U16)line(step, 2 * q), second = (U16)line(step, 2 * q + 1);
    return {low_halves(first), high_halves(first), low_halves(second), high_halves(second)};
  }
};

struct Sfp : FloatFormat {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 0x1p-24f;
  // In units of kUnit, a magnitude c other than 0 is the bfloat16 0x4000 + 16 * (c + min(c, 64)).
  // That unit lets one AVX2 instruction give the sign, the zero and the offset, as -0x40 is 0xc0.
  static FXLATHE_INLINE Floats quad(const uint8_t* step, int q) {
    const U8 codes = line(step, q), c = codes & 0x7f, low = c + min(c, 64 - U8{});
#if defined(FXLATHE_AVX2)
    const U16 high = (U16)_mm256_sign_epi8(_mm256_set1_epi8(0x40), (__m256i)codes);
    const U16 low_even = (U16)_mm256_maddubs_epi16((__m256i)low, _mm256_set1_epi16(16));
    const U16 low_odd = (U16)_mm256_maddubs_epi16((__m256i)low, _mm256_set1_epi16(16 << 8));
#else
    const U16 high = (U16)(codes == 0 ? U8{} : (codes & 0x80) | 0x40);
    const U16 low_even = ((U16)low & 0xff) << 4, low_odd = (U16)low >> 4 & 0xff0;
#endif
    const U16 even = low_even + (high << 8), odd = low_odd + (high & 0xff00);
    return {low_halves(even), low_halves(odd), high_halves(even), high_halves(odd)};
  }
};

// Its panels hold a stream, which nuq.h reads.
struct Nuq : AnyFormat {
  static constexpr double kBits = 4.5;
};

template <class F>
constexpr int kStepBytes = kStep * kPanelRows * F::kBits / 8;
template <class... F>
constexpr int kAllStepBytes[] = {kStepBytes<F>...};

// Python gives a format as its struct's name in lower case.
#define FXLATHE_FORMATS(...) FXLATHE_ENUM(Format, __VA_ARGS__) using Formats = std::tuple<__VA_ARGS__>;

FXLATHE_FORMATS(Bf16, Sfp, Int8, Int6, Int5, Int4, Nuq, Q8, Q4, Fp4, Iq4, Nf4, Int5t, Int4t, Int3, Int2)

// Calls `body` with the format's struct, if it is of the family.
template <class Family, size_t kPlace = 0>
FXLATHE_INLINE bool with_format(Format format, auto&& body) {
  using F = std::tuple_element_t<kPlace, Formats>;
  if constexpr (std::is_base_of_v<Family, F>)
    if (format == Format(kPlace)) return body(F{}), true;
  if constexpr (kPlace + 1 == std::tuple_size_v<Formats>) return false;
  else return with_format<Family, kPlace + 1>(format, body);
}

template <class... F>
constexpr int step_bytes(Format format, std::tuple<F...>) { return kAllStepBytes<F...>[int(format)]; }

template <class Family>
bool is(Format format) { return with_format<Family>(format, [](auto) {}); }

// For a kernel's `needs`.
template <class Family>
void require(Format format) {
  if (!is<Family>(format)) refuse("this kernel does not read that format.");
}

// Where a packed weight's sections lie, as in formats/layout.py.
struct Shape {
  Format format;
  int64_t cols, group, block;
  DType scale_type;
  int64_t zeros, ordered;
  FXLATHE_FIELDS(format, cols, group, block, scale_type, zeros, ordered)

  int64_t padded_cols() const { return round_up(cols, max(max(group, block), kStep)); }
  int64_t groups() const { return group ? padded_cols() / group : 1; }
  int64_t row_scale_bytes() const { return groups() * size_of(scale_type) << zeros; }
  int64_t panel_bytes() const { return padded_cols() / kStep * step_bytes(format, Formats{}); }
  const void* scales(const uint8_t* data, int64_t rows) const {
    return data + ceil_div(rows, kPanelRows) * panel_bytes();
  }
  float scale(const uint8_t* data, int64_t rows) const { return load<float>(scales(data, rows)); }
  // The last section has something for each column: a factor, or the input that it takes.
  const char* columns(const uint8_t* data, int64_t rows) const {
    return as<char>(scales(data, rows)) + round_up(round_up(rows, kPanelRows) * row_scale_bytes(), kLine);
  }
  int64_t columns_bytes() const { return padded_cols() * (ordered ? 4 : is<IntegerFormat>(format) ? 2 : 0); }
  const BF16* channels(const uint8_t* data, int64_t rows) const { return as<BF16>(columns(data, rows)); }
  const int32_t* order(const uint8_t* data, int64_t rows) const {
    return ordered ? as<int32_t>(columns(data, rows)) : nullptr;
  }
  // Within the row, whatever a file holds.
  int64_t column(const int32_t* order, int64_t k) const {
    return min<int64_t>(load<uint32_t>(order + k), padded_cols() - 1);
  }
};

}  // namespace fxlathe::FXLATHE_ISA
