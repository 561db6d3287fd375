// A causal convolution of each channel by itself, which goes on from the inputs in `state`.
#include "rows/rowwise.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

struct Args {
  void *y, *state;                // [batch * tokens, channels] and [batch, channels, history].
  const void *x, *weight, *bias;  // The weight is [channels, taps]. The bias may be null.
  DType y_type, state_type, x_type, weight_type, bias_type;
  int64_t x_stride, batch, tokens, channels, history, taps, dilation;
  Activation activation;
  FXLATHE_FIELDS(y, state, x, weight, bias, y_type, state_type, x_type, weight_type, bias_type,
                 x_stride, batch, tokens, channels, history, taps, dilation, activation)
};

// The channels that a thread takes through all tokens, and the vectors that it computes at once.
constexpr int64_t kBlock = 256;
constexpr int kVectors = 4, kMostShuffled = 4;
using Line = float[kBlock];

// Lane by lane, what vector kTo of a transposed matrix takes from its vector kFrom.
template <int kRows, int kCols, int kTo, int kFrom>
constexpr int taken(int lane) {
  const int to = kTo * kLanes + lane, from = to % kRows * kCols + to / kRows;
  return from / kLanes == kFrom ? kLanes + from % kLanes : lane;
}

template <int kRows, int kCols, int kCount, int kPair = 0>
FXLATHE_INLINE void transpose(const F32 (&from)[kCount], F32 (&to)[kCount]) {
  constexpr int kTo = kPair / kCount, kFrom = kPair % kCount;
  to[kTo] = shuffle<taken<kRows, kCols, kTo, kFrom>>(kFrom ? to[kTo] : from[0], from[kFrom]);
  if constexpr (kPair + 1 < kCount * kCount) transpose<kRows, kCols, kCount, kPair + 1>(from, to);
}

// Column j of a matrix of [count, width] becomes line j, with zeros after it.
template <class T>
void read_columns(const T* matrix, int64_t count, int64_t width, Line* lines) {
  int64_t c = 0;
  if (width <= kMostShuffled)
    with_count<kMostShuffled>(width, [&](auto constant) {
      constexpr int kWidth = constant;
      for (F32 from[kWidth], to[kWidth]; c + kLanes <= count; c += kLanes) {
        for (int j = 0; j < kWidth; ++j) from[j] = load_floats(matrix + c * kWidth + j * kLanes);
        transpose<kLanes, kWidth>(from, to);
        for (int j = 0; j < kWidth; ++j) store(lines[j] + c, to[j]);
      }
    });
  for (; c < round_up(count, kVectors * kLanes); ++c)
    for (int64_t j = 0; j < width; ++j)
      lines[j][c] = c < count ? load_floats(matrix + c * width + j, 1)[0] : 0;
}

// The reverse, from `line(j)`.
template <class T>
void write_columns(T* matrix, int64_t count, int64_t width, auto line) {
  int64_t c = 0;
  if (width <= kMostShuffled)
    with_count<kMostShuffled>(width, [&](auto constant) {
      constexpr int kWidth = constant;
      const float* lines[kWidth];
      for (int j = 0; j < kWidth; ++j) lines[j] = line(j);
      for (F32 from[kWidth], to[kWidth]; c + kLanes <= count; c += kLanes) {
        for (int j = 0; j < kWidth; ++j) from[j] = load<F32>(lines[j] + c);
        transpose<kWidth, kLanes>(from, to);
        for (int j = 0; j < kWidth; ++j) store_floats(matrix + c * kWidth + j * kLanes, to[j]);
      }
    });
  for (int64_t j = 0; j < width; ++j) {
    const float* const from = line(j);
    for (int64_t at = c; at < count; ++at) store_floats(matrix + at * width + j, splat(from[at]), 1);
  }
}

Needs needs(const Args& a, int) {
  const int64_t lines = a.history + a.taps + 3;
  return {a.batch * (a.tokens + 3) * a.channels >= 1 << 13,
          int64_t(lines * sizeof(Line) + a.taps * sizeof(float*))};
}

void run_block(const Args& a, int64_t row, int64_t first, Line* ring) {
  constexpr int64_t kAhead = 4;  // Tokens. A block's rows lie too far apart for the hardware.
  const int64_t count = std::min(kBlock, a.channels - first), slots = a.history + 1;
  const int64_t padded = round_up(count, kVectors * kLanes);
  const int64_t state_at = (row * a.channels + first) * a.history;
  Line *const weights = ring + slots, &bias = weights[a.taps], &result = weights[a.taps + 1];
  const float** const inputs = as<const float*>(weights + a.taps + 2);
  with_type(a.state_type, a.state,
            [&](auto* state) { read_columns(state + state_at, count, a.history, ring); });
  with_type(a.weight_type, a.weight,
            [&](auto* weight) { read_columns(weight + first * a.taps, count, a.taps, weights); });
  if (a.bias) read_row(a.bias_type, a.bias, first, count, padded, bias);
  else std::fill_n(bias, padded, 0.f);

  for (int64_t t = 0, slot = a.history; t < a.tokens; ++t, slot = slot == a.history ? 0 : slot + 1) {
    const int64_t n = row * a.tokens + t, x_at = n * a.x_stride + first, y_at = n * a.channels + first;
    if (const int64_t x_size = size_of(a.x_type), y_size = size_of(a.y_type); t + kAhead < a.tokens) {
      prefetch_lines(as<char>(a.x) + (x_at + kAhead * a.x_stride) * x_size, count * x_size);
      prefetch_lines<1>(as<char>(a.y) + (y_at + kAhead * a.channels) * y_size, count * y_size);
    }
    read_row(a.x_type, a.x, x_at, count, padded, ring[slot]);
    for (int64_t j = 0; j < a.taps; ++j) {
      const int64_t back = slot - (a.taps - 1 - j) * a.dilation;
      inputs[j] = ring[back < 0 ? back + slots : back];
    }
    const bool direct = a.y_type == DType::kFloat32 && count == padded;
    float* const y = direct ? as<float>(a.y) + y_at : result;
    for (int64_t c = 0; c < padded; c += kVectors * kLanes) {
      F32 sums[kVectors];
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = load<F32>(bias + c + v * kLanes);
      for (int64_t j = 0, taps = a.taps; j < taps; ++j)
        FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
          const int64_t at = c + v * kLanes;
          sums[v] = mul_add(load<F32>(weights[j] + at), load<F32>(inputs[j] + at), sums[v]);
        }
      activate(a.activation, sums);
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) store(y + c + v * kLanes, sums[v]);
    }
    if (!direct) write_row(a.y_type, a.y, y_at, count, result);
    if (a.state_type != DType::kFloat32) {  // Later tokens see this one as a later call would.
      write_row(a.state_type, result, 0, padded, ring[slot]);
      read_row(a.state_type, result, 0, padded, padded, ring[slot]);
    }
  }
  const auto line = [&](int64_t j) { return ring[(a.tokens + j) % slots]; };
  with_type(a.state_type, a.state,
            [&](auto* state) { write_columns(state + state_at, count, a.history, line); });
}

void run(const Args& a, Team& team) {
  const int64_t blocks = ceil_div(a.channels, kBlock);
  team.for_each(a.batch * blocks, [&](int64_t item) {
    run_block(a, item / blocks, item % blocks * kBlock, as<Line>(team.own));
  });
}

}  // namespace

FXLATHE_KERNEL(short_conv, Args);

}  // namespace fxlathe::FXLATHE_ISA
