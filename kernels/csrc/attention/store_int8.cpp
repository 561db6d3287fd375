// Writes rows to an int8 cache with one scale each, as `to_int8` in attention.py defines it.
#include "rows/strided.h"
#include "rows/walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  Strided<int8_t, Stored> codes;
  Strided<float> scales;
  Strided<const void> x;
  Sizes sizes;
  int64_t block;  // Of the Hadamard transform; 1 for none.
  FXLATHE_FIELDS(codes, scales, x, sizes, block)
};

Needs needs(const Args& a, int) { return {worth_threads(a.sizes), row_bytes(a.sizes[3])}; }

void run(const Args& a, Team& team) {
  const int64_t cols = a.sizes[3], padded = round_up(cols, kLanes);
  float* const row = as<float>(team.own);
  for_rows(a.sizes, team, [&](Row index) {
    read_row(a.x.type, a.x.data, start_of(a.x, index), cols, padded, row);
    if (a.block > 1) walsh(row, padded, a.block);
    const float peak = largest_magnitude(row, padded), inverse = 127 / peak;
    a.scales.data[start_of(a.scales, index)] = peak / (127 * __builtin_sqrtf(a.block));
    int8_t* const codes = a.codes.data + start_of(a.codes, index);
    for (int64_t k = 0; k < cols; k += kLanes) {
      int8_t rounded[kLanes];
      store_bytes(rounded, peak == peak ? round_to_int(load<F32>(row + k) * inverse) : I32{});
      __builtin_memcpy(codes + k, rounded, min<int64_t>(kLanes, cols - k));
    }
  });
}

}  // namespace

FXLATHE_KERNEL(store_int8, Args);

}  // namespace fxlathe::FXLATHE_ISA
