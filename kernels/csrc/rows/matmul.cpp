// Products of small dense matrices, such as a router's: y[m, n] = sum of x[m, k] w[n, k] over k.
// The order of each sum depends on k and on w's layout alone, so no row depends on the others.
#include "strided.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// The first two axes are batches. x and y are float32, and w is dense along n or along k.
struct Args {
  Strided<void> y;
  Strided<const void> x, w;
  Sizes sizes;  // Of y.
  int64_t depth;
  FXLATHE_FIELDS(y, x, w, sizes, depth)
};

// A tile's sums, with a vector of w for each column and one of x, fill the registers.
constexpr int kTileRows = kRegisters == 32 ? 4 : 2, kTileCols = 4, kBlockRows = 32;

// Each sum is a vector along k. Columns past the last repeat it, and are dropped.
template <int kRows, class T>
void dot_tile(const Args& a, const float* x, const T* w, int64_t cols, float* y) {
  F32 sums[kRows][kTileCols] = {};
  const auto add = [&](int64_t k, int64_t count) __attribute__((always_inline)) {
    FXLATHE_UNROLL for (int n = 0; n < kTileCols; ++n) {
      const F32 weights = load_floats(w + min<int64_t>(n, cols - 1) * a.w.strides[2] + k, count);
      FXLATHE_UNROLL for (int m = 0; m < kRows; ++m)
        sums[m][n] = mul_add(load_floats(x + m * a.x.strides[2] + k, count), weights, sums[m][n]);
    }
  };
  int64_t k = 0;
  for (; k + kLanes <= a.depth; k += kLanes) add(k, kLanes);
  if (k < a.depth) add(k, a.depth - k);
  FXLATHE_UNROLL for (int m = 0; m < kRows; ++m)
    FXLATHE_UNROLL for (int n = 0; n < kTileCols; ++n)
      if (n < cols) y[m * a.y.strides[2] + n] = reduce_sum(sums[m][n]);
}

// Each sum is a vector along n.
template <int kRows, int kVectors, class T>
FXLATHE_INLINE void broadcast_tile(const Args& a, const float* x, const T* w, int64_t cols, float* y) {
  F32 sums[kRows][kVectors] = {};
  for (int64_t k = 0; k < a.depth; ++k)
    FXLATHE_UNROLL for (int n = 0; n < kVectors; ++n) {
      const F32 weights = load_floats(w + k * a.w.strides[3] + n * kLanes, cols - n * kLanes);
      FXLATHE_UNROLL for (int m = 0; m < kRows; ++m)
        sums[m][n] = mul_add(splat(x[m * a.x.strides[2] + k]), weights, sums[m][n]);
    }
  FXLATHE_UNROLL for (int m = 0; m < kRows; ++m)
    FXLATHE_UNROLL for (int n = 0; n < kVectors; ++n)
      store_floats(y + m * a.y.strides[2] + n * kLanes, sums[m][n], cols - n * kLanes);
}

template <int kRows, class T>
void tile(const Args& a, const float* x, const T* w, int64_t cols, float* y) {
  if (a.w.strides[3] == 1) return dot_tile<kRows>(a, x, w, cols, y);
  if (cols == kTileCols * kLanes) return broadcast_tile<kRows, kTileCols>(a, x, w, kTileCols * kLanes, y);
  for (int64_t n = 0; n < cols; n += kLanes) broadcast_tile<kRows, 1>(a, x, w + n, cols - n, y + n);
}

Needs needs(const Args& a, int) { return {rows_of(a.sizes) * a.sizes[3] * a.depth >= 1 << 14}; }

void run(const Args& a, Team& team) {
  const int64_t width = kTileCols * (a.w.strides[3] == 1 ? 1 : kLanes), across = ceil_div(a.sizes[3], width);
  const Sizes blocks = {a.sizes[0], a.sizes[1], ceil_div(a.sizes[2], kBlockRows) * across, 1};
  with_type(a.w.type, a.w.data, [&](auto* weights) {
    for_rows(blocks, 1, team, [&](Row block) {
      const int64_t n = block.position % across * width, cols = min(width, a.sizes[3] - n);
      const int64_t first = block.position / across * kBlockRows, end = min(first + kBlockRows, a.sizes[2]);
      const auto* const w = weights + start_of(a.w, {block.batch, block.head, n});
      for (Row row = {block.batch, block.head, first}; row.position < end;) {
        const float* const x = as<float>(a.x.data) + start_of(a.x, row);
        float* const y = as<float>(a.y.data) + start_of(a.y, row) + n;
        const bool whole = row.position + kTileRows <= end;
        whole ? tile<kTileRows>(a, x, w, cols, y) : tile<1>(a, x, w, cols, y);
        row.position += whole ? kTileRows : 1;
      }
    });
  });
}

}  // namespace

FXLATHE_KERNEL(matmul, Args);

}  // namespace fxlathe::FXLATHE_ISA
