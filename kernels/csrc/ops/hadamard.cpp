// y = (x * before) H * after along each row, where H is block-diagonal and normalised.
#include "walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const void* x;  // Rows may be y's own.
  void* y;
  const float *before, *after;  // One factor per column of a block, or null.
  int64_t rows, width, block;   // `block` divides `width`.
  int64_t x_stride, y_stride;
  DType type;
};

int64_t row_floats(const Args& a) { return round_up(a.width, 16); }

Needs needs(const Args& a, int threads) {
  return {a.rows > 1 && a.rows * a.width >= 1 << 15, threads * row_floats(a) * 4};
}

FXLATHE_INLINE F32 factors_at(const float* factors, int64_t column, int64_t block) {
  if (block >= kLanes) return load<F32>(factors + (column & (block - 1)));
  F32 repeated;
  for (int i = 0; i < kLanes; ++i) repeated[i] = factors[i & (block - 1)];
  return repeated;
}

void run(const Args& a, Team& team) {
  float* const row = reinterpret_cast<float*>(team.scratch) + team.rank * row_floats(a);
  const int64_t width = a.width, block = a.block;
  const float *const before = a.before, *const after = a.after;
  const float norm = 1 / __builtin_sqrt(double(block));
  const Range mine = team.share(a.rows);
  with_type(a.type, a.y, [&](auto* ys) {
    using T = std::remove_pointer_t<decltype(ys)>;
    for (int64_t r = mine.begin; r < mine.end; ++r) {
      const T* const x = static_cast<const T*>(a.x) + r * a.x_stride;
      T* const y = ys + r * a.y_stride;
      for (int64_t k = 0; k < width; k += kLanes) {
        const F32 value = load_floats(x + k, width - k) * norm;
        store(row + k, before ? value * factors_at(before, k, block) : value);
      }
      walsh(row, round_up(width, kLanes), block);
      for (int64_t k = 0; k < width; k += kLanes) {
        const F32 value = load<F32>(row + k);
        store_floats(y + k, after ? value * factors_at(after, k, block) : value, width - k);
      }
    }
  });
}

}  // namespace

FXLATHE_KERNEL(hadamard, Args, "ppppiiiiii");

}  // namespace fxlathe::FXLATHE_ISA
