// Rounds groups of weights to an integer format's levels, with the scale of least squared error.
// Given the directions along which a layer's inputs are largest, each step of a row also offsets
// what the steps before it have erred along those.
#include "linear/formats.h"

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
  FXLATHE_FIELDS(weights, codes, scales, rows, cols, size, format, reaches, reach_count, directions,
                 gains)
};

Needs needs(const Args& a, int) {
  require<ScalarFormat>(a.format);
  return {a.rows * a.cols >= 1 << 13};
}

// Twice the midpoint below each level of an uneven grid. No ratio reaches those past its end.
template <class F>
constexpr auto kThresholds = [] {
  std::array<uint8_t, 16> doubled = {};
  for (int i = 1; i < 16; ++i) doubled[i] = i < 1 << F::kBits ? F::kLevels[i - 1] + F::kLevels[i] : 127;
  return doubled;
}();

template <class F>
constexpr bool kConsecutive = !std::is_array_v<decltype(F::kLevels)>;

// The code nearest to each ratio, and its level.
template <class F, int kCount>
FXLATHE_INLINE void nearest(const F32 (&ratios)[kCount], I32 (&codes)[kCount], F32 (&levels)[kCount]) {
  I32 doubled = {};
  FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) {
    const F32 top = splat(2.f * F::kCentre - 1);
    const F32 level = min(max(ratios[i] + float(F::kCentre), F32{}), top);  // NaN becomes 0.
    if constexpr (kConsecutive<F>) levels[i] = to_float((codes[i] = round_to_int(level)) - F::kCentre);
    else doubled |= __builtin_convertvector(level + level, I32) << 8 * i;
  }
  if constexpr (!kConsecutive<F>) {
    // One binary search serves up to four ratios, each in a byte of the lane.
    U8 code = {};
    for (const uint8_t bit : {8, 4, 2, 1})
      code |= (U8)((I8)doubled >= (I8)lookup(repeated(kThresholds<F>.data()), code | bit)) & bit;
    const I32 found = (I32)(lookup(repeated(F::kLevels), code) - F::kCentre);
    FXLATHE_UNROLL for (int i = 0; i < kCount; ++i) {
      codes[i] = (I32)code >> 8 * i & 15;
      levels[i] = to_float((I32)((U32)found << (24 - 8 * i)) >> 24);
    }
  }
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
  for (int64_t first = 0; first < a.reach_count; first += 4) {
    F32 reaches[4], overlaps[4] = {}, norms[4] = {};
    for (int i = 0; i < 4; ++i) reaches[i] = splat(a.reaches[min(first + i, a.reach_count - 1)]);
    for (int64_t k = 0; k < a.size; k += kLanes) {
      const F32 unit = load<F32>(w + k) * to_unit;
      F32 levels[4];
      I32 codes[4];
      nearest<F>({unit * reaches[0], unit * reaches[1], unit * reaches[2], unit * reaches[3]}, codes,
                 levels);
      FXLATHE_UNROLL for (int i = 0; i < 4; ++i) {
        overlaps[i] = mul_add(levels[i], unit, overlaps[i]);
        norms[i] = mul_add(levels[i], levels[i], norms[i]);
      }
    }
    FXLATHE_UNROLL for (int i = 0; i < 4; ++i) {
      const float overlap = reduce_sum(overlaps[i]), fitted = overlap / max(reduce_sum(norms[i]), 1.f);
      scale = overlap * fitted > best ? fitted * peak : scale;
      best = max(overlap * fitted, best);
    }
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
  float targets[kLargestGroup] = {};
  for (int64_t first = 0; first < a.cols; first += a.size) {
    for (int64_t k = 0; first && k < a.size; k += kLanes)
      store(targets + k, target(a, w, first + k, drift));
    BF16* const stored = a.scales + (row * a.cols + first) / a.size;
    store_floats(stored, splat(best_scale<F>(a, first ? targets : w)), 1);
    const float scale = load_floats(stored, 1)[0], inverse = scale ? 1 / scale : 0;

    for (int64_t step = first; step < first + a.size; step += kStep) {
      float errors[kStep];
      FXLATHE_UNROLL for (int i = 0; i < kStep; i += kLanes) {
        I32 code[1];
        F32 level[1];
        nearest<F>({target(a, w, step + i, drift) * inverse}, code, level);
        store_bytes(a.codes + row * a.cols + step + i, (code[0] ^ 128) - 128);
        store(errors + i, load<F32>(w + step + i) - level[0] * scale);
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
  with_format<ScalarFormat>(a.format, [&]<class F>(F) {
    team.for_each(a.rows, [&](int64_t row) { round_row<F>(a, row); });
  });
}

}  // namespace

FXLATHE_KERNEL(round_groups, Args);

}  // namespace fxlathe::FXLATHE_ISA
