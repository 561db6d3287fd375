// `unpack_rows` for a NUQ weight.
#include "nuq.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

Needs needs(const RowsArgs& a, int) { return {a.count > 1 && a.count * a.shape.cols >= 1 << 15, 0}; }

template <class T>
void write_row(const NuqMatrix& matrix, int64_t id, T* y, int64_t cols) {
  if (id < 0 || id >= matrix.rows) {
    for (int64_t k = 0; k < cols; k += kLanes) store_floats(y + k, splat(__builtin_nanf("")), cols - k);
    return;
  }
  const float scale = matrix.scale();
  matrix.for_each_step(id, [&](int64_t k, const F32* weights) __attribute__((noinline)) {
    float values[kStep];
    for (int slot = 0; slot < kStep; ++slot)
      values[Centres::column(slot)] = weights[slot / kLanes][slot % kLanes];
    for (int i = 0; i < kStep; i += kLanes)
      store_floats(y + k + i, load<F32>(values + i) * scale, cols - k - i);
  });
}

void run(const RowsArgs& a, Team& team) {
  const NuqMatrix matrix{a.data, a.rows, a.shape.padded_cols()};
  const Range mine = team.share(a.count);
  with_type(a.type, a.y, [&](auto* y) {
    for (int64_t i = mine.begin; i < mine.end; ++i)
      write_row(matrix, a.ids ? a.ids[i] : i, y + i * a.shape.cols, a.shape.cols);
  });
}

}  // namespace

FXLATHE_KERNEL(nuq_rows, RowsArgs, FXLATHE_ROWS_SIGNATURE);

}  // namespace fxlathe::FXLATHE_ISA
