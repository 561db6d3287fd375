// Encodes f32 or bf16 values as gemma.cpp's 8-bit floats, a vector of 16-bit lanes at a time.
#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const void* x;
  uint8_t* codes;
  int32_t* out_of_range;  // Set to 1 if a magnitude is 1.9375 or more, or NaN.
  int64_t count;
  DType type;  // f32 or bf16.
  FXLATHE_FIELDS(x, codes, out_of_range, count, type)
};

Needs needs(const Args& a, int) { return {a.count >= 1 << 16}; }

template <int kFirst>
constexpr int every_second(int lane) { return 2 * lane + kFirst; }

// The format truncates to bf16 before it rounds.
FXLATHE_INLINE U16 top_halves(const float* x) {
  return shuffle<every_second<1>>(load<U16>(x), load<U16>(x + kLanes));
}
FXLATHE_INLINE U16 top_halves(const BF16* x) { return load<U16>(x); }

FXLATHE_INLINE U8 encode_halves(U16 bits, I16& largest) {
  const I16 kept = (I16)(bits >> 1 & 0x3fff);  // The exponent and six bits of mantissa.
  // A mantissa that rounds up carries into the exponent. The two ranges' lines cross at code 64,
  // and on either side the higher one applies.
  const I16 large = (kept + (3 - 64 * (127 - 15)) + (kept >> 3 & 1)) >> 3;
  const I16 small = (kept + (7 - 64 * (127 - 23)) + (kept >> 4 & 1)) >> 4;
  const I16 code = max(large, small);
  largest = max(largest, code);
  const I16 with_sign = max(code, 1 - I16{}) | (I16)(bits >> 8 & 0x80);
  return (U8)(with_sign & (code >= 0));
}

template <class T>
FXLATHE_INLINE U8 encode_vector(const T* x, I16& largest) {
  const U8 first = encode_halves(top_halves(x), largest);
  const U8 second = encode_halves(top_halves(x + kVectorBytes / 2), largest);
  return shuffle<every_second<0>>(first, second);
}

template <class T>
bool encode(const T* x, uint8_t* codes, int64_t count) {
  I16 largest = {};
  int64_t i = 0;
  for (; i + kVectorBytes <= count; i += kVectorBytes)
    store(codes + i, encode_vector(x + i, largest));
  if (i < count) {
    T padded[kVectorBytes] = {};
    std::memcpy(padded, x + i, (count - i) * sizeof(T));
    const U8 last = encode_vector(padded, largest);
    std::memcpy(codes + i, &last, count - i);
  }
  return !any_bit((U32)(largest > 127));
}

void run(const Args& a, Team& team) {
  team.for_ranges(a.count, 1 << 13, [&](Range range) {
    const int64_t begin = range.begin, count = range.end - begin;
    const bool in_range = a.type == DType::kFloat32
                              ? encode(as<float>(a.x) + begin, a.codes + begin, count)
                              : encode(as<BF16>(a.x) + begin, a.codes + begin, count);
    if (!in_range) __atomic_store_n(a.out_of_range, 1, __ATOMIC_RELAXED);
  });
}

}  // namespace

FXLATHE_KERNEL(sfp_encode, Args);

}  // namespace fxlathe::FXLATHE_ISA
