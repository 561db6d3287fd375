// Rounds one group of columns by GPTQ, from the last column to the first. Each row
// runs the whole group under every candidate scale, and keeps the one that loses least.
#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

constexpr int kMaxColumns = 128;
constexpr int kTogether = 4;  // Candidates in flight: one column's rounding waits for the last's.

// Matrices are stored by column, with `rows` a multiple of 16, so a lane is a row.
struct Args {
  const float* weights;     // [columns][rows]
  const float* targets;     // The weights plus their shares of other groups' errors.
  const float* shares;      // [j][i]: how much of column i's error column j takes on, for i > j.
  const float* costs;       // [columns]: the loss for a unit miss of each column's target.
  const float* candidates;  // [count][rows], where count is a multiple of kTogether or is 1.
  const float* levels;      // Ascending; consecutive integers, if there are more than 16.
  uint8_t* codes;           // [columns][rows]
  float* scales;            // [rows]
  float* errors;            // [columns][rows]: weight minus rounded weight.
  int64_t rows, columns, count, level_count;  // `columns` is even.
  FXLATHE_FIELDS(weights, targets, shares, costs, candidates, levels, codes, scales, errors, rows,
                 columns, count, level_count)
};

Needs needs(const Args& a, int) { return {a.rows * a.count >= 256}; }

struct Grid {
  const float* levels;
  int count;
  float midpoints[15] = {}, above[15] = {};  // A shorter grid repeats its top level.

  Grid(const float* levels, int count) : levels(levels), count(count) {
    for (int i = 0; i < 15; ++i) {
      above[i] = levels[min(i + 1, count - 1)];
      midpoints[i] = (levels[min(i, count - 1)] + above[i]) / 2;
    }
  }

  FXLATHE_INLINE F32 nearest(F32 x) const {
    F32 level = splat(levels[0]);
    if (count > 16) return to_float(round_to_int(min(max(x, level), splat(levels[count - 1]))));
    FXLATHE_UNROLL for (int i = 0; i < 15; ++i) level = x > midpoints[i] ? splat(above[i]) : level;
    return level;
  }

  I32 code_of(F32 level) const {
    if (count > 16) return round_to_int(level - levels[0]);
    I32 code = {};
    for (const float midpoint : midpoints) code -= level > midpoint;
    return code;
  }
};

// Calls `rounded(candidate, column, target, level, error)` for each of `kCount` scales.
template <int kCount>
FXLATHE_INLINE void sweep(const Args& a, const Grid& grid, const F32* weights, const F32* targets,
                          const F32* scales, auto&& rounded) {
  F32 errors[kMaxColumns][kCount], inverses[kCount];
  for (int c = 0; c < kCount; ++c) inverses[c] = scales[c] != 0.f ? 1.f / scales[c] : F32{};
  const int columns = a.columns;
  // Two columns a step, so that each error is loaded once for two products.
  for (int j = columns - 1; j > 0; j -= 2) {
    const float *const to_first = a.shares + j * columns, *const to_second = to_first - columns;
    F32 first[kCount], second[kCount];
    for (int c = 0; c < kCount; ++c) first[c] = targets[j], second[c] = targets[j - 1];
    for (int i = columns - 1; i > j; --i) {
      FXLATHE_UNROLL for (int c = 0; c < kCount; ++c) {
        first[c] = mul_add(errors[i][c], splat(to_first[i]), first[c]);
        second[c] = mul_add(errors[i][c], splat(to_second[i]), second[c]);
      }
    }
    const auto round = [&](int c, int column, F32 target) {
      const F32 level = grid.nearest(target * inverses[c]);
      errors[column][c] = mul_add(-level, scales[c], weights[column]);
      rounded(c, column, target, level, errors[column][c]);
    };
    FXLATHE_UNROLL for (int c = 0; c < kCount; ++c) round(c, j, first[c]);
    FXLATHE_UNROLL for (int c = 0; c < kCount; ++c)
      round(c, j - 1, mul_add(errors[j][c], splat(to_second[j]), second[c]));
  }
}

void round_rows(const Args& a, const Grid& grid, int64_t row) {
  F32 weights[kMaxColumns], targets[kMaxColumns];
  for (int j = 0; j < a.columns; ++j) {
    weights[j] = load<F32>(a.weights + j * a.rows + row);
    targets[j] = load<F32>(a.targets + j * a.rows + row);
  }
  F32 best = load<F32>(a.candidates + row), least = splat(__builtin_inff());
  for (int64_t first = 0; first + kTogether <= a.count; first += kTogether) {
    F32 scales[kTogether], losses[kTogether] = {};
    for (int c = 0; c < kTogether; ++c)
      scales[c] = load<F32>(a.candidates + (first + c) * a.rows + row);
    sweep<kTogether>(a, grid, weights, targets, scales, [&](int c, int j, F32 target, F32 level, F32) {
      const F32 miss = mul_add(-level, scales[c], target);
      losses[c] = mul_add(miss * a.costs[j], miss, losses[c]);
    });
    for (int c = 0; c < kTogether; ++c) {
      best = losses[c] < least ? scales[c] : best;
      least = min(losses[c], least);
    }
  }
  store(a.scales + row, best);
  sweep<1>(a, grid, weights, targets, &best, [&](int, int j, F32, F32 level, F32 error) {
    store_bytes(a.codes + j * a.rows + row, (grid.code_of(level) ^ 128) - 128);
    store(a.errors + j * a.rows + row, error);
  });
}

void run(const Args& a, Team& team) {
  const Grid grid(a.levels, a.level_count);
  team.for_each(a.rows / 16, [&](int64_t panel) {
    for (int lane = 0; lane < 16; lane += kLanes) round_rows(a, grid, panel * 16 + lane);
  });
}

}  // namespace

FXLATHE_KERNEL(round_gptq, Args);

}  // namespace fxlathe::FXLATHE_ISA
