// s = a * s + b, or s = max(s + a, b), for each element by itself. It gives s before each token.
#include "rows/rowwise.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Operand {
  const float* data;
  int64_t strides[2];  // The second is 1 or 0.
  FXLATHE_FIELDS(data, strides)

  F32 at(int64_t row, int64_t col, int64_t count) const {
    const float* const start = data + row * strides[0];
    return strides[1] ? load_floats(start + col, count) : splat(*start);
  }
};

struct Args {
  void *y, *state;  // [batch * tokens, cols] and [batch, cols].
  DType y_type, state_type;
  Operand a, b;
  int64_t batch, tokens, cols, maximum;
  FXLATHE_FIELDS(y, state, y_type, state_type, a, b, batch, tokens, cols, maximum)
};

Needs needs(const Args& a, int) { return {a.batch * a.tokens * a.cols >= 1 << 14}; }

void run(const Args& a, Team& team) {
  team.for_ranges(a.cols, 4 * kLanes, [&](Range columns) {
    for (int64_t n = 0; n < a.batch * a.tokens; ++n) {
      const int64_t start = n / a.tokens * a.cols;
      for (int64_t col = columns.begin; col < columns.end; col += kLanes) {
        const int64_t count = a.cols - col;
        const F32 s = load_as(a.state_type, a.state, start + col, count);
        const F32 first = a.a.at(n, col, count), second = a.b.at(n, col, count), sum = s + first;
        const F32 larger = sum == sum ? max(sum, second) : sum;
        store_as(a.y_type, a.y, n * a.cols + col, s, count);
        store_as(a.state_type, a.state, start + col, a.maximum ? larger : first * s + second, count);
      }
    }
  });
}

}  // namespace

FXLATHE_KERNEL(running, Args);

}  // namespace fxlathe::FXLATHE_ISA
