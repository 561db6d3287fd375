// Rows of a packed weight as floats, with the rotation undone: an embedding's lookup.
#include "formats.h"
#include "walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

Needs needs(const RowsArgs& a, int threads) {
  return {a.count > 1 && a.count * a.shape.cols >= 1 << 13, threads * 4 * a.shape.padded_cols()};
}

// The decoders work on kLanes rows at once; these keep one lane of each result.
template <class F>
void integer_row(const RowsArgs& a, const uint8_t* codes, int64_t id, float* row) {
  const int64_t cols = a.shape.padded_cols(), span = a.shape.group ? a.shape.group : cols;
  const BF16* const scales = static_cast<const BF16*>(a.shape.scales(a.data, a.rows)) +
                             id / kPanelRows * a.shape.groups() * kPanelRows + id % kPanelRows;
  const float norm = 1 / __builtin_sqrtf(a.shape.block);
  for (int64_t k = 0; k < cols; k += kStep, codes += kStepBytes<F>) {
    int32_t levels[kQuads];
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q)
      levels[q] = ((I32)(F::quad(codes, q) - uint8_t(F::kCentre)))[id % kLanes];
    const uint32_t scale = uint32_t{load<uint16_t>(scales + k / span * kPanelRows)} << 16;
    for (int i = 0; i < kStep; i += kLanes)
      store(row + k + i, load_floats(reinterpret_cast<int8_t*>(levels) + i) * load<float>(&scale) * norm);
  }
  if (a.shape.block > 1) walsh(row, cols, a.shape.block);
  const BF16* const channels = a.shape.channels(a.data, a.rows);
  for (int64_t k = 0; k < cols; k += kLanes)
    store(row + k, load<F32>(row + k) * load_floats(channels + k));
}

template <class F>
void float_row(const RowsArgs& a, const uint8_t* codes, int64_t id, float* row) {
  const float scale = F::kUnit * load<float>(a.shape.scales(a.data, a.rows));
  for (int64_t k = 0; k < a.shape.cols; k += 4, codes += kStepBytes<F> / kQuads) {
    const Floats w = F::quad(codes, 0);
    for (int i = 0; i < 4; ++i) row[k + i] = w.column[i][id % kLanes] * scale;
  }
}

void run(const RowsArgs& a, Team& team) {
  const int64_t cols = a.shape.cols;
  float* const row = reinterpret_cast<float*>(team.scratch) + team.rank * a.shape.padded_cols();
  const Range mine = team.share(a.count);
  for (int64_t i = mine.begin; i < mine.end; ++i) {
    const int64_t id = a.ids ? a.ids[i] : i;
    if (id < 0 || id >= a.rows) {
      for (int64_t k = 0; k < cols; ++k) row[k] = __builtin_nanf("");
    } else {
      const uint8_t* const codes = a.data + id / kPanelRows * a.shape.panel_bytes() +
                                   id % kPanelRows / kLanes * kVectorBytes;
      if (a.shape.format >= Format::kInt8)
        with_integer_format(a.shape.format, [&](auto f) { integer_row<decltype(f)>(a, codes, id, row); });
      else
        with_float_format(a.shape.format, [&](auto f) { float_row<decltype(f)>(a, codes, id, row); });
    }
    with_type(a.type, a.y, [&](auto* y) {
      for (int64_t k = 0; k < cols; k += kLanes)
        store_floats(y + i * cols + k, load<F32>(row + k), cols - k);
    });
  }
}

}  // namespace

FXLATHE_KERNEL(unpack_rows, RowsArgs, FXLATHE_ROWS_SIGNATURE);

}  // namespace fxlathe::FXLATHE_ISA
