// Rounds groups of weights to an integer format's levels, with the scale of least squared error.
#include "formats.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  const float* weights;  // [count][size], where size is a multiple of kStep.
  uint8_t* codes;
  BF16* scales;
  int64_t count, size;
  Format format;
  const float* reaches;  // The levels at which to try a group's largest weight.
  int64_t reach_count;
};

Needs needs(const Args& a, int) { return {a.count * a.size >= 1 << 13, 0}; }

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
void round_group(const Args& a, int64_t group) {
  const float* const w = a.weights + group * a.size;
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

  store_floats(a.scales + group, splat(scale), 1);
  scale = load_floats(a.scales + group, 1)[0];
  const float inverse = scale ? 1 / scale : 0;
  for (int64_t k = 0; k < a.size; k += kLanes) {
    const I32 code = nearest_code<F>(load<F32>(w + k) * inverse);
    store_bytes(a.codes + group * a.size + k, (code ^ 128) - 128);
  }
}

void run(const Args& a, Team& team) {
  const Range mine = team.share(a.count);
  with_integer_format(a.format, [&](auto format) {
    for (int64_t group = mine.begin; group < mine.end; ++group)
      round_group<decltype(format)>(a, group);
  });
}

}  // namespace

FXLATHE_KERNEL(round_groups, Args, "pwwiiipi");

}  // namespace fxlathe::FXLATHE_ISA
