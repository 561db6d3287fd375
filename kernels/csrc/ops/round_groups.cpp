// Rounds groups of weights to an integer format's levels, with the scale of least squared error.
// Given the directions along which a layer's inputs are largest, each step of a row also offsets
// what the steps before it have erred along those.
#include "formats.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

constexpr int kDirections = 8, kLargestGroup = 128;
using Drift = Vector<float, 4 * kDirections>;  // A row's error so far, along each direction.

struct Args {
  const float* weights;  // [rows][cols]
  uint8_t* codes;
  BF16* scales;
  int64_t rows, cols;
  int64_t size;  // Of a group: a multiple of kStep, and at most kLargestGroup unless it is `cols`.
  Format format;
  const float* reaches;  // The levels at which to try a group's largest weight.
  int64_t reach_count;
  const float* directions;  // [cols][kDirections], or null.
  const float* gains;       // [cols / kStep][kDirections][kStep]: what a weight adds for a drift.
};

Needs needs(const Args& a, int) { return {a.rows * a.cols >= 1 << 13, 0}; }

// Twice the midpoint below each level. The first is 0, as `lookup` needs for a lane's upper bytes.
struct Thresholds {
  uint8_t doubled[16] = {};
  constexpr Thresholds() {
    for (int i = 1; i < 16; ++i) doubled[i] = Int4::kLevels[i - 1] + Int4::kLevels[i];
  }
};
constexpr Thresholds kThresholds;

template <class F>
constexpr bool kConsecutive = !std::is_same_v<F, Int4>;

template <class F>
FXLATHE_INLINE I32 nearest_code(F32 ratio) {
  const F32 top = splat(2.f * F::kCentre - 1);
  const F32 level = min(max(ratio + float(F::kCentre), F32{}), top);  // NaN becomes 0.
  if constexpr (kConsecutive<F>) return round_to_int(level);
  const I32 doubled = __builtin_convertvector(level + level, I32);
  I32 code = {};
  for (const int bit : {8, 4, 2, 1})
    code = doubled >= (I32)lookup(kThresholds.doubled, (U8)(code | bit)) ? code | bit : code;
  return code;
}

template <class F>
FXLATHE_INLINE F32 level_of(I32 code) {
  static_assert(Int4::kLevels[0] == 0, "a lane's upper bytes must look up zero");
  return to_float((kConsecutive<F> ? code : (I32)lookup(Int4::kLevels, (U8)code)) - F::kCentre);
}

template <class F>
float best_scale(const Args& a, const float* w) {
  F32 high = load<F32>(w), low = high;
  for (int64_t k = kLanes; k < a.size; k += kLanes) {
    high = max(high, load<F32>(w + k));
    low = min(low, load<F32>(w + k));
  }
  const float above = reduce_max(high), below = reduce_max(-low);
  const float peak = above > below ? above : -below;
  const float to_unit = __builtin_fabsf(peak) > 0x1p-110f ? 1 / peak : 0;

  float best = 0, scale = 0;
  for (int64_t i = 0; i < a.reach_count; ++i) {
    F32 overlaps = {}, norms = {};
    for (int64_t k = 0; k < a.size; k += kLanes) {
      const F32 unit = load<F32>(w + k) * to_unit;
      const F32 level = level_of<F>(nearest_code<F>(unit * a.reaches[i]));
      overlaps = mul_add(level, unit, overlaps);
      norms = mul_add(level, level, norms);
    }
    const float overlap = reduce_sum(overlaps), fitted = overlap / max(reduce_sum(norms), 1.f);
    scale = overlap * fitted > best ? fitted * peak : scale;
    best = max(overlap * fitted, best);
  }
  return scale;
}

// What the weights from `column` on should be rounded toward.
FXLATHE_INLINE F32 target(const Args& a, const float* w, int64_t column, const Drift& drift) {
  F32 sum = load<F32>(w + column);
  if (!a.directions) return sum;
  const float* const gains = a.gains + column / kStep * kStep * kDirections + column % kStep;
  FXLATHE_UNROLL for (int d = 0; d < kDirections; ++d)
    sum = mul_add(load<F32>(gains + d * kStep), splat(drift[d]), sum);
  return sum;
}

template <class F>
void round_row(const Args& a, int64_t row) {
  const float* const w = a.weights + row * a.cols;
  Drift drift = {};
  for (int64_t first = 0; first < a.cols; first += a.size) {
    float targets[kLargestGroup];
    for (int64_t k = 0; first && k < a.size; k += kLanes)
      store(targets + k, target(a, w, first + k, drift));
    BF16* const stored = a.scales + (row * a.cols + first) / a.size;
    store_floats(stored, splat(best_scale<F>(a, first ? targets : w)), 1);
    const float scale = load_floats(stored, 1)[0], inverse = scale ? 1 / scale : 0;

    for (int64_t step = first; step < first + a.size; step += kStep) {
      float errors[kStep];
      FXLATHE_UNROLL for (int i = 0; i < kStep; i += kLanes) {
        const I32 code = nearest_code<F>(target(a, w, step + i, drift) * inverse);
        store_bytes(a.codes + row * a.cols + step + i, (code ^ 128) - 128);
        store(errors + i, load<F32>(w + step + i) - level_of<F>(code) * scale);
      }
      if (!a.directions) continue;
      Drift sums[4] = {};  // Apart, so that the additions overlap.
      FXLATHE_UNROLL for (int i = 0; i < kStep; ++i)
        sums[i % 4] += load<Drift>(a.directions + (step + i) * kDirections) * errors[i];
      drift += sums[0] + sums[1] + sums[2] + sums[3];
    }
  }
}

void run(const Args& a, Team& team) {
  const Range mine = team.share(a.rows);
  with_integer_format(a.format, [&](auto format) {
    for (int64_t row = mine.begin; row < mine.end; ++row) round_row<decltype(format)>(a, row);
  });
}

}  // namespace

FXLATHE_KERNEL(round_groups, Args, "pwwiiiipipp");

}  // namespace fxlathe::FXLATHE_ISA
