// Copies, activations, arithmetic and the rotary embedding, between strided tensors of any type.
#include "strided.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

enum class Op : int64_t { kActivate, kAdd, kSubtract, kMultiply, kDivide, kRotary };

struct Args {
  Strided y, a, b, c;  // Without b's data, `scalar` stands for it. b and c are cos and sin.
  Extent extent;
  Op op;
  Activation activation;
  double scalar;
  const int64_t* places;  // If not null, where in y's third dimension each row goes.
  int64_t place_limit;    // Rows placed outside [0, this) are dropped: check_indices reports them.
};

Needs needs(const Args& a, int) { return {a.extent.worth_threads(), 0}; }

template <bool kWholeFloats>
FXLATHE_INLINE void row(const Args& a, const int64_t (&index)[3], int64_t y_at) {
  const int64_t a_at = a.a.at(index), b_at = a.b.at(index), c_at = a.c.at(index);
  const auto read = [](const Strided& from, int64_t at, int64_t count) {
    return kWholeFloats ? load<F32>(static_cast<const float*>(from.data) + at)
                        : load_as(from.type, from.data, at, count);
  };
  const auto write = [&](int64_t k, F32 value, int64_t count) {
    if (kWholeFloats) store(static_cast<float*>(a.y.data) + y_at + k, value);
    else store_as(a.y.type, a.y.data, y_at + k, value, count);
  };
  if (a.op == Op::kRotary) {
    const int64_t half = a.extent.cols / 2;
    for (int64_t k = 0; k < half; k += kLanes) {
      const int64_t count = half - k, j = half + k;
      const F32 low = read(a.a, a_at + k, count), high = read(a.a, a_at + j, count);
      write(k, low * read(a.b, b_at + k, count) - high * read(a.c, c_at + k, count), count);
      write(j, high * read(a.b, b_at + j, count) + low * read(a.c, c_at + j, count), count);
    }
    return;
  }
  for (int64_t k = 0; k < a.extent.cols; k += kLanes) {
    const int64_t count = a.extent.cols - k;
    const F32 x = read(a.a, a_at + k, count);
    const F32 other = a.b.data ? read(a.b, b_at + k, count) : splat(float(a.scalar));
    write(k,
          a.op == Op::kActivate   ? activate(a.activation, x)
          : a.op == Op::kAdd      ? x + other
          : a.op == Op::kSubtract ? x - other
          : a.op == Op::kMultiply ? x * other
                                  : x / other,
          count);
  }
}

void run(const Args& shared, Team& team) {
  const Args a = shared;  // A local copy cannot alias the stores.
  const int64_t cols = a.extent.cols, width = size_of(a.y.type);
  const bool bytes_only =
      a.op == Op::kActivate && a.activation == Activation::kNone && a.a.type == a.y.type;
  bool whole_floats = cols % (a.op == Op::kRotary ? 2 * kLanes : kLanes) == 0;
  for (const Strided* each : {&a.y, &a.a, &a.b, &a.c}) whole_floats &= each->type == DType::kF32;
  a.extent.for_rows(team, [&](const int64_t (&index)[3]) {
    const int64_t place = a.places ? a.places[index[2]] : index[2];
    if (a.places && (place < 0 || place >= a.place_limit)) return;
    const int64_t y_at = a.y.at({index[0], index[1], place});
    if (bytes_only)
      __builtin_memcpy(static_cast<char*>(a.y.data) + y_at * width,
                       static_cast<char*>(a.a.data) + a.a.at(index) * width, cols * width);
    else if (whole_floats) row<true>(a, index, y_at);
    else row<false>(a, index, y_at);
  });
}

}  // namespace

FXLATHE_KERNEL(pointwise, Args, "wiiii" "piiii" "piiii" "piiii" "iiii" "iirpi");

}  // namespace fxlathe::FXLATHE_ISA
