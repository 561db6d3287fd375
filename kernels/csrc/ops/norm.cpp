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
  a.extent.for_rows(team, [&](const int64_t (&index)[3]) {
    read_row(a.x.type, a.x.data, a.x.at(index), cols, cols, row);
    normalise_row(a.norm, a.parameter_type, row, cols);
    with_type(a.y.type, a.y.data, [&](auto* y) {
      y += a.y.at(index);
      for (int64_t k = 0; k < cols; k += kLanes) store_floats(y + k, load<F32>(row + k), cols - k);
    });
  });
}

}  // namespace

FXLATHE_KERNEL(norm, Args, "piiii" "piiii" "iiii" "ippr" "i");

}  // namespace fxlathe::FXLATHE_ISA
