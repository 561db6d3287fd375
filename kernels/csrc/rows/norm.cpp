// RMSNorm or LayerNorm over the last dimension.
#include "strided.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  Strided<void> y;
  Strided<const void> x;
  Sizes sizes;
  Norm norm;
  DType parameter_type;
  FXLATHE_FIELDS(y, x, sizes, norm, parameter_type)
};

Needs needs(const Args& a, int) { return {worth_threads(a.sizes), row_bytes(a.sizes[3])}; }

void run(const Args& a, Team& team) {
  const int64_t cols = a.sizes[3];
  float* const row = as<float>(team.own);
  const bool direct = a.x.type == DType::kFloat32 && a.y.type == a.x.type && cols % kLanes == 0;
  const int64_t ahead = rows_of(a.sizes) > 1 && cols <= 1024 ? cols : 0;  // The next row, if dense.
  for_rows(a.sizes, team, [&](Row index) {
    if (direct) {
      const float* const x = as<float>(a.x.data) + start_of(a.x, index);
      float* const y = as<float>(a.y.data) + start_of(a.y, index);
      prefetch_lines(x + ahead, 4 * ahead);
      prefetch_lines<1>(y + ahead, 4 * ahead);
      return normalise_row(a.norm, a.parameter_type, x, cols, y);
    }
    read_row(a.x.type, a.x.data, start_of(a.x, index), cols, cols, row);
    normalise_row(a.norm, a.parameter_type, row, cols, row);
    write_row(a.y.type, a.y.data, start_of(a.y, index), cols, row);
  });
}

}  // namespace

FXLATHE_KERNEL(norm, Args);

}  // namespace fxlathe::FXLATHE_ISA
