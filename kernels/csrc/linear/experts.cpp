// Multiplies each row by the packed weight of its own expert, and reads no other expert.
#include "layer.h"

namespace fxlathe::FXLATHE_BASE_ISA {
extern const Kernel float_linear_kernel, nuq_linear_kernel;
}

namespace fxlathe::FXLATHE_ISA {

extern const Kernel int_linear_kernel;

namespace {

struct ExpertsArgs {
  const char* x;
  int64_t rows;
  DType type;
  Shape shape;
  const uint8_t* data;  // `count` weights of `outputs` rows, `bytes` apart.
  int64_t outputs, count, bytes;
  const int64_t* experts;  // One for each row. A row with none in the stack gives zeros.
  char* y;
  FXLATHE_FIELDS(x, rows, type, shape, data, outputs, count, bytes, experts, y)
};

const Kernel& linear_kernel(Format format) {
  if (is<IntegerFormat>(format)) return int_linear_kernel;
  using namespace FXLATHE_BASE_ISA;
  return is<FloatFormat>(format) ? float_linear_kernel : nuq_linear_kernel;
}

LinearArgs layer(const ExpertsArgs& a, int64_t expert, int64_t first, int64_t rows) {
  const int64_t cols = a.shape.cols, size = size_of(a.type);
  const Weight weight{a.data + expert * a.bytes, a.outputs, nullptr, a.y + first * a.outputs * size};
  return {.x = a.x + first * cols * size, .rows = rows, .x_stride = cols, .x_type = a.type,
          .y_type = a.type, .shape = a.shape, .weights = {weight}};
}

// More rows never need less scratch.
Needs needs(const ExpertsArgs& a, int threads) {
  const LinearArgs most = layer(a, 0, 0, a.rows);
  return linear_kernel(a.shape.format).needs(&most, threads);
}

void run(const ExpertsArgs& a, Team& team) {
  const int64_t row_bytes = a.outputs * size_of(a.type);
  for (int64_t first = 0, rows; first < a.rows; first += rows) {
    const int64_t expert = a.experts[first];
    for (rows = 1; first + rows < a.rows && a.experts[first + rows] == expert;) ++rows;
    if (expert >= 0 && expert < a.count) {
      if (first) team.barrier();  // The scratch is laid out anew.
      const LinearArgs one = layer(a, expert, first, rows);
      linear_kernel(a.shape.format).run(&one, team);
    } else if (team.rank == 0) {
      std::memset(a.y + first * row_bytes, 0, rows * row_bytes);
    }
  }
}

}  // namespace

FXLATHE_KERNEL(experts, ExpertsArgs);

}  // namespace fxlathe::FXLATHE_ISA
