// The rotary embedding that turns the two halves of each row against each other.
#include "strided.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  Strided<void> y;
  Strided<const void> x, cos, sin;
  Sizes sizes;
  FXLATHE_FIELDS(y, x, cos, sin, sizes)
};

template <bool kWholeFloats>
FXLATHE_INLINE void rotate(const Args& a, Row row) {
  const int64_t half = a.sizes[3] / 2;
  for (int64_t k = 0; k < half; k += kLanes) {
    const auto read = [&](const Strided<const void>& from, int64_t at) __attribute__((always_inline)) {
      at += start_of(from, row);
      return kWholeFloats ? load<F32>(as<float>(from.data) + at)
                          : load_as(from.type, from.data, at, half - k);
    };
    const auto write = [&](int64_t at, F32 value) __attribute__((always_inline)) {
      at += start_of(a.y, row);
      if (kWholeFloats) store(as<float>(a.y.data) + at, value);
      else store_as(a.y.type, a.y.data, at, value, half - k);
    };
    const int64_t j = half + k;
    const F32 low = read(a.x, k), high = read(a.x, j);
    write(k, low * read(a.cos, k) - high * read(a.sin, k));
    write(j, high * read(a.cos, j) + low * read(a.sin, j));
  }
}

Needs needs(const Args& a, int) { return {worth_threads(a.sizes)}; }

void run(const Args& shared, Team& team) {
  const Args a = shared;  // A local copy cannot alias the stores.
  bool whole_floats = a.sizes[3] % (2 * kLanes) == 0;
  for (const DType type : {a.y.type, a.x.type, a.cos.type, a.sin.type})
    whole_floats &= type == DType::kFloat32;
  for_rows(a.sizes, team, [&](Row row) { whole_floats ? rotate<true>(a, row) : rotate<false>(a, row); });
}

}  // namespace

FXLATHE_KERNEL(rotary, Args);

}  // namespace fxlathe::FXLATHE_ISA
