// Encodes f32 or bf16 values as gemma.cpp's 8-bit floats.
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

// Returns the largest code before its sign. The compiler vectorises this in lanes of 16 bits.
int16_t encode(const auto* __restrict x, uint8_t* __restrict codes, Range range) {
  int16_t largest = 0;
  for (int64_t i = range.begin; i < range.end; ++i) {
    const uint16_t bits = x[i] >> 8 * (sizeof *x - 2);  // The format truncates to bf16, then rounds.
    const int16_t kept = bits >> 1 & 0x3fff;            // The exponent and six bits of mantissa.
    // A mantissa that rounds up carries into the exponent. The two ranges' lines cross at code 64,
    // and on either side the higher one applies.
    const int16_t large = int16_t(kept + (3 - 64 * (127 - 15)) + (kept >> 3 & 1)) >> 3;
    const int16_t small = int16_t(kept + (7 - 64 * (127 - 23)) + (kept >> 4 & 1)) >> 4;
    const int16_t code = max(large, small), with_sign = max(code, 1) | (bits >> 8 & 0x80);
    largest = max(largest, code);
    codes[i] = with_sign & ~(code >> 15);
  }
  return largest;
}

void run(const Args& a, Team& team) {
  const Range mine = team.share(a.count);
  const int largest = a.type == DType::kFloat32 ? encode(as<uint32_t>(a.x), a.codes, mine)
                                                : encode(as<uint16_t>(a.x), a.codes, mine);
  if (largest > 127) __atomic_store_n(a.out_of_range, 1, __ATOMIC_RELAXED);
}

}  // namespace

FXLATHE_KERNEL(sfp_encode, Args);

}  // namespace fxlathe::FXLATHE_ISA
