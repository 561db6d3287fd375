// Rounds columns to a trellis code by Viterbi's search, a ring of 32 at a time, from the last column
// to the first. With `shares`, GPTQ's feedback runs inside the search: each surviving path has its own.
#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

constexpr int kRing = 32, kStates = 16;
constexpr float kNever = __builtin_inff();

// A branch is bit 0 of five neighbouring codes, the last first. It leaves the state of its upper four
// bits, enters that of its lower four, and gives the middle code a level of this index modulo 4.
constexpr int subset_of(int branch) { return (branch >> 2 & 1) | ((branch ^ branch >> 3 ^ branch >> 4) & 1) << 1; }

// Matrices are stored by column, with `rows` a multiple of 16, so a lane is a row.
struct Args {
  const float* weights;  // [columns][rows], with each ring's columns in the order of their places.
  const float* targets;  // The weights plus their shares of other columns' errors.
  const float* shares;   // [j][i]: how much of column i's error column j takes on, for i > j. Or null.
  const float* costs;    // [columns]: the loss for a unit miss of each column's target.
  const float* scales;   // [rows]
  const float* levels;   // 8, 16, 32 or 64, ascending.
  uint8_t* codes;        // [columns][rows]
  float* errors;         // [columns][rows]: weight minus rounded weight.
  int64_t rows, columns, level_count;  // `columns` is a multiple of kRing.
  FXLATHE_FIELDS(weights, targets, shares, costs, scales, levels, codes, errors, rows, columns, level_count)
};

Needs needs(const Args& a, int) {
  return {a.rows >= 32};
}

// Everything is in units of the rows' scales. A subset is every fourth level, and has kSize.
template <int kSize>
class Ring {
 public:
  Ring(const Args& a, int64_t first) : a_(a), first_(first) {
    for (int i = 0; i < 4 * kSize; ++i) {
      levels_[i] = a.levels[i];
      midpoints_[i] = i < 4 ? 0 : (a.levels[i - 4] + a.levels[i]) / 2;
    }
  }

  // Gives each column's index of a level.
  void search(const F32* weights, const F32* targets, I32* codes) const {
    const I32 start = best_start(targets);
    F32 losses[kStates], taken[kRing][kStates], owed[2][kStates][kRing];
    I32 from_upper[kRing] = {};  // A bit for each state.
    for (int state = 0; state < kStates; ++state) {
      losses[state] = start == state ? F32{} : splat(kNever);
      for (int j = 0; j < kRing; ++j) owed[1][state][j] = targets[j];
    }
    for (int j = kRing - 1; j >= 0; --j) {
      const auto &before = owed[j & 1];
      auto& after = owed[~j & 1];
      F32 next[kStates];
      float shares[kRing];
      for (int i = 0; a_.shares && i < j; ++i) shares[i] = a_.shares[(first_ + i) * a_.columns + first_ + j];
      FXLATHE_UNROLL for (int state = 0; state < kStates; ++state) {
        F32 level[2], loss[2];
        FXLATHE_UNROLL for (int upper = 0; upper < 2; ++upper) {
          const int branch = state + upper * kStates;
          const F32 target = a_.shares ? before[branch >> 1][j] : targets[j];
          level[upper] = nearest(target, subset_of(branch));
          const F32 miss = target - level[upper];
          loss[upper] = mul_add(miss * a_.costs[first_ + j], miss, losses[branch >> 1]);
        }
        const I32 is_upper = loss[1] < loss[0];
        next[state] = is_upper ? loss[1] : loss[0];
        taken[j][state] = is_upper ? level[1] : level[0];
        from_upper[j] |= is_upper & 1 << state;
        const F32 error = weights[j] - taken[j][state];
        const F32 *const low = before[state >> 1], *const high = before[(state + kStates) >> 1];
        if (a_.shares)
          for (int i = 0; i < j; ++i) after[state][i] = mul_add(error, splat(shares[i]), is_upper ? high[i] : low[i]);
      }
      for (int state = 0; state < kStates; ++state) losses[state] = next[state];
    }
    I32 state = start;
    for (int j = 0; j < kRing; ++j) {
      F32 level = taken[j][0];
      FXLATHE_UNROLL for (int each = 1; each < kStates; ++each) level = state == each ? taken[j][each] : level;
      codes[j] = I32{};
      FXLATHE_UNROLL for (int i = 1; i < 4 * kSize; ++i) codes[j] -= level >= levels_[i];
      state = (state | (from_upper[j] >> state & 1) << 4) >> 1;
    }
  }

 private:
  FXLATHE_INLINE F32 nearest(F32 x, int subset) const {
    F32 level = splat(levels_[subset]);
    FXLATHE_UNROLL for (int i = 1; i < kSize; ++i)
      level = x > midpoints_[4 * i + subset] ? splat(levels_[4 * i + subset]) : level;
    return level;
  }

  // A path must end in the state in which it began. This tries them all, without the ring's feedback.
  I32 best_start(const F32* targets) const {
    F32 misses[kRing][4], least = splat(kNever);
    for (int j = 0; j < kRing; ++j)
      FXLATHE_UNROLL for (int subset = 0; subset < 4; ++subset) {
        const F32 miss = targets[j] - nearest(targets[j], subset);
        misses[j][subset] = miss * miss * a_.costs[first_ + j];
      }
    I32 best = {};
    for (int start = 0; start < kStates; ++start) {
      F32 losses[kStates], next[kStates];
      FXLATHE_UNROLL for (int state = 0; state < kStates; ++state) losses[state] = splat(state == start ? 0 : kNever);
      for (int j = kRing - 1; j >= 0; --j) {
        FXLATHE_UNROLL for (int state = 0; state < kStates; ++state)
          next[state] = min(losses[state >> 1] + misses[j][subset_of(state)],
                            losses[(state + kStates) >> 1] + misses[j][subset_of(state + kStates)]);
        FXLATHE_UNROLL for (int state = 0; state < kStates; ++state) losses[state] = next[state];
      }
      F32 closed = {};
      FXLATHE_UNROLL for (int state = 0; state < kStates; ++state) closed = state == start ? losses[state] : closed;
      best = closed < least ? splat(start) : best;
      least = min(closed, least);
    }
    return best;
  }

  const Args& a_;
  const int64_t first_;
  float levels_[4 * kSize], midpoints_[4 * kSize];
};

template <int kSize>
void round_rows(const Args& a, int64_t row) {
  const F32 scale = load<F32>(a.scales + row), inverse = abs(scale) > 0x1p-120f ? 1.f / scale : F32{};
  for (int64_t first = a.columns - kRing; first >= 0; first -= kRing) {
    F32 weights[kRing], targets[kRing];
    for (int j = 0; j < kRing; ++j) {
      weights[j] = load<F32>(a.weights + (first + j) * a.rows + row) * inverse;
      targets[j] = load<F32>(a.targets + (first + j) * a.rows + row);
    }
    for (int64_t i = first + kRing; a.shares && i < a.columns; ++i)
      FXLATHE_UNROLL for (int j = 0; j < kRing; ++j)
        targets[j] = mul_add(load<F32>(a.errors + i * a.rows + row), splat(a.shares[(first + j) * a.columns + i]), targets[j]);
    for (F32& target : targets) target *= inverse;
    I32 codes[kRing];
    Ring<kSize>(a, first).search(weights, targets, codes);
    for (int j = 0; j < kRing; ++j) {
      const int64_t at = (first + j) * a.rows + row;
      F32 level = splat(a.levels[0]);
      FXLATHE_UNROLL for (int i = 1; i < 4 * kSize; ++i) level = codes[j] == i ? splat(a.levels[i]) : level;
      store_bytes(a.codes + at, codes[j]);
      store(a.errors + at, mul_add(-level, scale, load<F32>(a.weights + at)));
    }
  }
}

void run(const Args& a, Team& team) {
  constexpr decltype(&round_rows<2>) kBySize[] = {round_rows<2>, round_rows<4>, round_rows<8>, round_rows<16>};
  const auto round = kBySize[__builtin_ctzll(a.level_count / 8)];
  team.for_each(a.rows / 16, [&](int64_t panel) {
    for (int lane = 0; lane < 16; lane += kLanes) round(a, panel * 16 + lane);
  });
}

}  // namespace

FXLATHE_KERNEL(round_trellis, Args);

}  // namespace fxlathe::FXLATHE_ISA
