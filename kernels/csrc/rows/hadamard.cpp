// y = (x * before) H * after along each row, where H is block-diagonal and normalised.
#include "rowwise.h"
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
  FXLATHE_FIELDS(x, y, before, after, rows, width, block, x_stride, y_stride, type)
};

Needs needs(const Args& a, int) {
  return {a.rows > 1 && a.rows * a.width >= 1 << 15, row_bytes(a.width)};
}

FXLATHE_INLINE F32 factors_at(const float* factors, int64_t column, int64_t block) {
  if (block >= kLanes) return load<F32>(factors + (column & (block - 1)));
  F32 repeated;
  for (int i = 0; i < kLanes; ++i) repeated[i] = factors[i & (block - 1)];
  return repeated;
}

// Transforms one row, but for the factors after. Reading inside the first butterflies saves a pass.
void transform(const auto* x, float* row, const float* before, int64_t width, int64_t block) {
  const float norm = 1 / __builtin_sqrt(double(block));
  if (block < kWalshFirstBlock) {
    for (int64_t k = 0; k < width; k += kLanes) {
      const F32 value = load_floats(x + k, width - k) * norm;
      store(row + k, before ? value * factors_at(before, k, block) : value);
    }
    return walsh(row, round_up(width, kLanes), block);
  }
  const auto plain = [=](int64_t k) { return load_floats(x + k) * norm; };
  const auto scaled = [=](int64_t k) { return plain(k) * load<F32>(before + (k & (block - 1))); };
  if (before) walsh_first<8>(row, width, scaled);
  else walsh_first<8>(row, width, plain);
  walsh_rest(row, width, block);
}

void run(const Args& a, Team& team) {
  float* const row = as<float>(team.own);
  const int64_t width = a.width, block = a.block;
  const float* const after = a.after;
  with_type(a.type, a.y, [&]<class T>(T* ys) {
    // Whole vectors of floats need no scratch row, which would crowd the first-level cache.
    const bool direct = std::is_same_v<T, float> && !after && width % kLanes == 0;
    team.for_each(a.rows, [&](int64_t r) {
      const T* const x = as<T>(a.x) + r * a.x_stride;
      T* const y = ys + r * a.y_stride;
      transform(x, direct ? as<float>(y) : row, a.before, width, block);
      for (int64_t k = 0; !direct && k < width; k += kLanes) {
        const F32 value = load<F32>(row + k);
        store_floats(y + k, after ? value * factors_at(after, k, block) : value, width - k);
      }
    });
  });
}

}  // namespace

FXLATHE_KERNEL(hadamard, Args);

}  // namespace fxlathe::FXLATHE_ISA
