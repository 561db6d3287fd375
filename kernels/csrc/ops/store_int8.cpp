// Writes rows to an int8 cache with one scale each, as `to_int8` in attention.py defines it.
#include "strided.h"
#include "walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  Strided codes, scales, x;  // The types of the first two are int8 and float, whatever they say.
  Extent extent;
  int64_t block;  // Of the Hadamard transform; 1 for none.
};

int64_t row_floats(const Args& a) { return round_up(a.extent.cols, 16); }

Needs needs(const Args& a, int threads) {
  return {a.extent.worth_threads(), threads * 4 * row_floats(a)};
}

void run(const Args& a, Team& team) {
  const int64_t cols = a.extent.cols, padded = round_up(cols, kLanes);
  float* const row = reinterpret_cast<float*>(team.scratch) + team.rank * row_floats(a);
  a.extent.for_rows(team, [&](const int64_t (&index)[3]) {
    read_row(a.x.type, a.x.data, a.x.at(index), cols, padded, row);
    if (a.block > 1) walsh(row, padded, a.block);
    const float peak = largest_magnitude(row, padded), inverse = 127 / peak;
    static_cast<float*>(a.scales.data)[a.scales.at(index)] = peak / (127 * __builtin_sqrtf(a.block));
    int8_t* const codes = static_cast<int8_t*>(a.codes.data) + a.codes.at(index);
    for (int64_t k = 0; k < cols; k += kLanes) {
      int8_t rounded[kLanes];
      store_bytes(rounded, peak == peak ? round_to_int(load<F32>(row + k) * inverse) : I32{});
      __builtin_memcpy(codes + k, rounded, min<int64_t>(kLanes, cols - k));
    }
  });
}

}  // namespace

FXLATHE_KERNEL(store_int8, Args, "wiiii" "wiiii" "piiii" "iiii" "i");

}  // namespace fxlathe::FXLATHE_ISA
