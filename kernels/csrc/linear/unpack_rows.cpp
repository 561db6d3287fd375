// Rows of a packed weight as floats, with the rotation undone: an embedding's lookup.
#include "nuq.h"
#include "rows/rowwise.h"
#include "rows/walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const int64_t* ids;  // Null for every row in order. An index out of range gives a row of NaN.
  int64_t count;
  void* y;
  DType type;
  const uint8_t* data;
  int64_t rows;
  Shape shape;
  Fault fault;
  FXLATHE_FIELDS(ids, count, y, type, data, rows, shape, fault)
};

Needs needs(const Args& a, int) {
  require<AnyFormat>(a.shape.format);
  return {a.count > 1 && a.count * a.shape.cols >= 1 << 13, row_bytes(a.shape.padded_cols())};
}

// A panel's decoders work on kLanes rows at once; these keep one lane of each result.
template <std::derived_from<IntegerFormat> F>
void decode_row(F, const Args& a, const uint8_t* panel, int64_t id, float* row) {
  const int64_t cols = a.shape.padded_cols(), span = a.shape.group ? a.shape.group : cols;
  const uint8_t* codes = panel + id % kPanelRows / kLanes * kVectorBytes;
  const BF16* const scales = as<BF16>(a.shape.scales(a.data, a.rows)) +
                             id / kPanelRows * a.shape.groups() * kPanelRows + id % kPanelRows;
  const float norm = 1 / __builtin_sqrtf(a.shape.block);
  for (int64_t k = 0; k < cols; k += kStep, codes += kStepBytes<F>) {
    int32_t levels[kQuads];
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q)
      levels[q] = ((I32)(F::quad(codes, q) - uint8_t(F::kCentre)))[id % kLanes];
    const uint32_t scale = uint32_t{load<uint16_t>(scales + k / span * kPanelRows)} << 16;
    for (int i = 0; i < kStep; i += kLanes)
      store(row + k + i, load_floats(as<int8_t>(levels) + i) * load<float>(&scale) * norm);
  }
  if (a.shape.block > 1) walsh(row, cols, a.shape.block);
  const BF16* const channels = a.shape.channels(a.data, a.rows);
  for (int64_t k = 0; k < cols; k += kLanes)
    store(row + k, load<F32>(row + k) * load_floats(channels + k));
}

template <std::derived_from<GridFormat> F>
void decode_row(F, const Args& a, const uint8_t* panel, int64_t id, float* row) {
  const Shape& shape = a.shape;
  const int64_t cols = shape.padded_cols(), span = shape.group ? shape.group : cols, lane = id % kPanelRows;
  const char* const scales = as<char>(shape.scales(a.data, a.rows)) + (id - lane) * shape.row_scale_bytes();
  const int32_t* const order = shape.order(a.data, a.rows);
  const uint8_t* codes = panel + 4 * lane;
  for (int64_t k = 0; k < cols; k += kStep, codes += kStepBytes<F>) {
    const int64_t at = (k / span * kPanelRows << shape.zeros) + lane;
    const float scale = load_as(shape.scale_type, scales, at, 1)[0];
    const float zero = shape.zeros ? load_as(shape.scale_type, scales, at + kPanelRows, 1)[0] : 0;
    FXLATHE_UNROLL for (int i = 0; i < kStep; ++i) {
      const int bit = i / 4 * F::kBits, code = codes[bit / 8 * kLine + i % 4] >> bit % 8 & ((1 << F::kBits) - 1);
      row[order ? shape.column(order, k + i) : k + i] = (F::level(code) - zero) * scale;
    }
  }
}

template <std::derived_from<FloatFormat> F>
void decode_row(F, const Args& a, const uint8_t* panel, int64_t id, float* row) {
  const uint8_t* codes = panel + id % kPanelRows / kLanes * kVectorBytes;
  const float scale = F::kUnit * a.shape.scale(a.data, a.rows);
  for (int64_t k = 0; k < a.shape.cols; k += 4, codes += kStepBytes<F> / kQuads) {
    const Floats w = F::quad(codes, 0);
    for (int i = 0; i < 4; ++i) row[k + i] = w[i][id % kLanes] * scale;
  }
}

void decode_row(Nuq, const Args& a, const uint8_t* panel, int64_t id, float* row) {
  const float scale = a.shape.scale(a.data, a.rows);
  const auto place = [&](int64_t k, const F32* weights) __attribute__((noinline)) {
    for (int slot = 0; slot < kStep; ++slot)
      row[k + Centres::column(slot)] = weights[slot / kLanes][slot % kLanes] * scale;
  };
  for_nuq_steps(panel, a.shape.padded_cols(), id % kPanelRows, place);
}

void run(const Args& a, Team& team) {
  const int64_t cols = a.shape.cols;
  float* const row = as<float>(team.own);
  team.for_each(a.count, [&](int64_t i) {
    const int64_t id = a.ids ? a.ids[i] : i;
    if (a.fault.check(id, a.rows))
      with_format<AnyFormat>(a.shape.format, [&](auto f) {
        decode_row(f, a, a.data + id / kPanelRows * a.shape.panel_bytes(), id, row);
      });
    else
      for (int64_t k = 0; k < cols; ++k) row[k] = __builtin_nanf("");
    write_row(a.type, a.y, i * cols, cols, row);
  });
}

}  // namespace

FXLATHE_KERNEL(unpack_rows, Args);

}  // namespace fxlathe::FXLATHE_ISA
