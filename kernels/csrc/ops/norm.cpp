// RMSNorm or LayerNorm over the last dimension.
#include "strided.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  Strided y, x;
  Extent extent;
  Norm norm;
  DType parameter_type;
};

int64_t row_floats(const Args& a) { return round_up(a.extent.cols, 16); }

Needs needs(const Args& a, int threads) {
  return {a.extent.worth_threads(), threads * 4 * row_floats(a)};
}

void run(const Args& a, Team& team) {
  const int64_t cols = a.extent.cols;
  float* const row = reinterpret_cast<float*>(team.scratch) + team.rank * row_floats(a);
  const bool direct = a.x.type == DType::kF32 && a.y.type == DType::kF32 && cols % kLanes == 0;
  const int64_t ahead = a.extent.rows() > 1 && cols <= 1024 ? cols : 0;  // The next row, if dense.
  a.extent.for_rows(team, [&](const int64_t (&index)[3]) {
    if (direct) {
      const float* const x = static_cast<const float*>(a.x.data) + a.x.at(index);
      float* const y = static_cast<float*>(a.y.data) + a.y.at(index);
      prefetch_lines(x + ahead, 4 * ahead);
      prefetch_lines<1>(y + ahead, 4 * ahead);
      return normalise_row(a.norm, a.parameter_type, x, cols, y);
    }
    read_row(a.x.type, a.x.data, a.x.at(index), cols, cols, row);
    normalise_row(a.norm, a.parameter_type, row, cols);
    with_type(a.y.type, a.y.data, [&](auto* y) {
      y += a.y.at(index);
      for (int64_t k = 0; k < cols; k += kLanes) store_floats(y + k, load<F32>(row + k), cols - k);
    });
  });
}

}  // namespace

FXLATHE_KERNEL(norm, Args, "wiiii" "piiii" "iiii" "ippr" "i");

}  // namespace fxlathe::FXLATHE_ISA
