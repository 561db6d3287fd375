// A linear recurrence on a matrix for each head, as kernels/recurrent.py defines it.
//
// Columns do not meet, so a tile of them stays in the first cache through all tokens. Every sum has
// one order, and a token's result does not depend on where the calls begin and end.
#include "rows/rowwise.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// 128 rows of two vectors take 16 KB at most, and leave registers for eight sums.
constexpr int kVectors = 2, kWidth = kVectors * kLanes;
using Line = F32[kVectors];

// [batch * tokens, groups, rows, cols], with a stride of 0 where it is broadcast.
struct Operand {
  const float* data;
  int64_t sharing;     // The heads in a group.
  int64_t strides[4];  // The last is 1 or 0.
  FXLATHE_FIELDS(data, sharing, strides)
};

struct Args {
  float* y;            // [batch * tokens, heads, cols].
  void* state;         // [batch, heads, rows, cols], with the last two swapped if `transposed`.
  const float* rates;  // Null, or laid out like a row of the batch's state.
  Operand decay, key, value, query, probe, gain;  // The last two may be null.
  DType type;
  int64_t transposed, batch, tokens, heads, rows, cols;
  FXLATHE_FIELDS(y, state, rates, decay, key, value, query, probe, gain, type, transposed, batch,
                 tokens, heads, rows, cols)
};

template <int kDistance, bool kHigh>
constexpr int swapped(int lane) {
  return (lane & kDistance ? kLanes : 0) + (kHigh ? lane | kDistance : lane & ~kDistance);
}

template <int kDistance = kLanes / 2>
FXLATHE_INLINE void transpose(F32 (&block)[kLanes]) {
  FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i)
    if (!(i & kDistance)) {
      const F32 low = block[i], high = block[i + kDistance];
      block[i] = shuffle<swapped<kDistance, false>>(low, high);
      block[i + kDistance] = shuffle<swapped<kDistance, true>>(low, high);
    }
  if constexpr (kDistance > 1) transpose<kDistance / 2>(block);
}

// Asks for the state of later tiles a little at a time, so that memory works while this one does.
struct Prefetcher {
  const char *at, *end;

  FXLATHE_INLINE void take(int64_t bytes) {
    if (at >= end) return;
    FXLATHE_UNROLL for (int64_t i = 0; i < bytes; i += kCacheLine) __builtin_prefetch(at + i, 0, 2);
    at += bytes;
  }
};

// Some columns of one head's matrix. Its lines are padded with zeros, to a multiple of kLanes.
struct Tile {
  int64_t head, col, count;
  Line *lines, *rates;
};

template <bool kWrites>
FXLATHE_INLINE void move(auto* data, F32& value, int64_t count) {
  if constexpr (kWrites) store_floats(data, value, count);
  else value = load_floats(data, count);
}

// Reads the tile's part of a matrix into `lines`, or writes it back.
template <bool kWrites, class T>
void move_tile(const Args& a, const Tile& tile, T* matrix, Line* lines, Prefetcher& shared) {
  const int64_t rows = a.rows, cols = a.cols, count = tile.count;
  Prefetcher ahead = shared;
  const auto walk = [&](auto whole) __attribute__((always_inline)) {
    if (!a.transposed) {
      T* at = matrix + tile.col;
      for (int64_t i = 0; i < rows; ++i, at += cols) {
        if (i % 2) ahead.take(sizeof(Line) / 2);
        FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
          move<kWrites>(at + v * kLanes, lines[i][v], whole ? kLanes : count - v * kLanes);
      }
      return;
    }
    for (int v = 0; v < kVectors; ++v)
      for (int64_t i = 0; i < rows; i += kLanes) {
        T* const at = matrix + (tile.col + v * kLanes) * rows + i;
        F32 block[kLanes];
        ahead.take(sizeof block / 4);
        if constexpr (kWrites) {
          FXLATHE_UNROLL for (int j = 0; j < kLanes; ++j) block[j] = lines[i + j][v];
          transpose(block);
        }
        if constexpr (whole) {
          FXLATHE_UNROLL for (int j = 0; j < kLanes; ++j) move<kWrites>(at + j * rows, block[j], kLanes);
        } else {
          for (int j = 0; j < kLanes; ++j)
            move<kWrites>(at + j * rows, block[j], v * kLanes + j < count ? rows - i : 0);
        }
        if constexpr (!kWrites) {
          transpose(block);
          FXLATHE_UNROLL for (int j = 0; j < kLanes; ++j) lines[i + j][v] = block[j];
        }
      }
  };
  if (count == kWidth && !(a.transposed && rows % kLanes)) walk(std::true_type{});
  else walk(std::false_type{});
  shared = ahead;
}

// An operand's values for one tile, token by token.
struct Cursor {
  const float* at;
  int64_t token_stride, row_stride, col_stride;

  Cursor(const Operand& x, const Tile& tile, int64_t token)
      : at(x.data), token_stride(x.strides[0]), row_stride(x.strides[2]), col_stride(x.strides[3]) {
    if (at) at += token * token_stride + tile.head / x.sharing * x.strides[1] + tile.col * col_stride;
  }

  FXLATHE_INLINE F32 row(int64_t i) const { return splat(at[i * row_stride]); }

  FXLATHE_INLINE F32 cols(int v, int64_t count) const {
    return col_stride ? load_floats(at + v * kLanes, count - v * kLanes) : splat(*at);
  }

  // A tile's tokens lie too far apart for the hardware to foresee.
  FXLATHE_INLINE void prefetch(int64_t tokens, int64_t rows) const {
    prefetch_lines(at + tokens * token_stride, 4 * (row_stride ? rows : col_stride ? kWidth : 1));
  }
};

// Even and odd rows have sums of their own, which hides the latency of the additions.
FXLATHE_INLINE void for_rows(int64_t rows, auto&& body) {
  int64_t i = 0;
  for (; i + 1 < rows; i += 2) body(i, 0), body(i + 1, 1);
  if (i < rows) body(i, 0);
}

enum class Decay { kOfColumns, kOfRows, kOfRates };

template <Decay kDecay, bool kProbes>
void run_tokens(const Args& a, const Tile& tile, Range tokens, Prefetcher& shared) {
  const int64_t rows = a.rows, count = tile.count, y_stride = a.heads * a.cols;
  const auto cursor = [&](const Operand& x) { return Cursor(x, tile, tokens.begin); };
  Cursor decay = cursor(a.decay), key = cursor(a.key), value = cursor(a.value);
  Cursor query = cursor(a.query), probe = cursor(a.probe), gain = cursor(a.gain);
  Line *const lines = tile.lines, *const rates = tile.rates, probed[2] = {};
  float* y = a.y + tokens.begin * y_stride + tile.head * a.cols + tile.col;
  Prefetcher ahead = shared;
  if constexpr (kProbes)
    for_rows(rows, [&](int64_t i, int odd) __attribute__((always_inline)) {
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
        probed[odd][v] = mul_add(probe.row(i), lines[i][v], probed[odd][v]);
    });

  for (int64_t left = tokens.end - tokens.begin; left; --left, y += y_stride) {
    if (const int64_t far = rows < 64 ? 8 : 3; left > far) {
      for (const Cursor* each : {&decay, &key, &value, &query}) each->prefetch(far, rows);
      if (kProbes) gain.prefetch(far, rows);
      if (kProbes && probe.at != key.at) probe.prefetch(far, rows);
      prefetch_lines<1>(y + far * y_stride, sizeof(Line));
    }
    Line added, factors = {}, sums[2] = {};
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      added[v] = value.cols(v, count);
      if (kProbes) added[v] = mul_add(gain.cols(v, count), probed[0][v] + probed[1][v], added[v]);
      if (kDecay != Decay::kOfRows) factors[v] = decay.cols(v, count);
      probed[0][v] = probed[1][v] = F32{};
    }
    // One pass updates the state and reads it, for this token's result and the next one's update.
    const float* const next_probe = probe.at + (kProbes && left > 1 ? probe.token_stride : 0);
    const auto update = [&](int64_t i, int odd) __attribute__((always_inline)) {
      const F32 k = splat(key.at[i]), q = splat(query.at[i]);
      const F32 p = kProbes ? splat(next_probe[i]) : k, d = kDecay == Decay::kOfRows ? decay.row(i) : k;
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 kept = kDecay == Decay::kOfRows      ? d
                         : kDecay == Decay::kOfColumns ? factors[v]
                                                       : exp(factors[v] * rates[i][v]);
        const F32 s = lines[i][v] = mul_add(kept, lines[i][v], k * added[v]);
        sums[odd][v] = mul_add(q, s, sums[odd][v]);
        if (kProbes) probed[odd][v] = mul_add(p, s, probed[odd][v]);
      }
    };
    if (ahead.at < ahead.end)
      for_rows(rows, [&](int64_t i, int odd) __attribute__((always_inline)) {
        if (odd) ahead.take(sizeof(Line));
        update(i, odd);
      });
    else for_rows(rows, update);
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
      store_floats(y + v * kLanes, sums[0][v] + sums[1][v], count - v * kLanes);
    for (Cursor* each : {&decay, &key, &value, &query}) each->at += each->token_stride;
    if (kProbes) probe.at = next_probe, gain.at += gain.token_stride;
  }
  shared = ahead;
}

template <bool kProbes>
auto runner(const Args& a) {
  if (a.rates) return run_tokens<Decay::kOfRates, kProbes>;
  return a.decay.strides[2] ? run_tokens<Decay::kOfRows, kProbes> : run_tokens<Decay::kOfColumns, kProbes>;
}

Needs needs(const Args& a, int) {
  return {a.batch * a.tokens * a.heads * a.rows * a.cols >= 1 << 13,
          2 * round_up(a.rows, kLanes) * int64_t(sizeof(Line))};
}

void run(const Args& a, Team& team) {
  const auto run_tokens = a.probe.data ? runner<true>(a) : runner<false>(a);
  const int64_t tiles = ceil_div(a.cols, kWidth), size = a.rows * a.cols;
  const int64_t padded = round_up(a.rows, kLanes);
  Line* const lines = as<Line>(team.own);
  std::fill_n(as<float>(lines + a.rows), (padded - a.rows) * kWidth, 0.f);
  // A 16-bit state is rounded after each token, as it would be between calls.
  const int64_t at_once = a.type == DType::kFloat32 ? a.tokens : 1;
  const auto start_of = [&](int64_t item) {
    const int64_t element = item / tiles * size + item % tiles * kWidth * a.rows;
    return as<char>(a.state) + element * size_of(a.type);
  };
  const auto [begin, end] = team.share(a.batch * a.heads * tiles);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t matrix = item / tiles, col = item % tiles * kWidth, first = matrix / a.heads * a.tokens;
    const Tile tile{matrix % a.heads, col, std::min<int64_t>(kWidth, a.cols - col), lines, lines + padded};
    const int64_t later = item + (a.transposed ? 1 : tiles);
    Prefetcher ahead{start_of(std::min(later, end)), start_of(std::min(later + 1, end))};
    if (a.rates) move_tile<false>(a, tile, a.rates + tile.head * size, tile.rates, ahead);
    for (int64_t token = first; token < first + a.tokens; token += at_once)
      with_type(a.type, a.state, [&](auto* state) {
        move_tile<false>(a, tile, state + matrix * size, lines, ahead);
        run_tokens(a, tile, {token, token + at_once}, ahead);
        move_tile<true>(a, tile, state + matrix * size, lines, ahead);
      });
  }
}

}  // namespace

FXLATHE_KERNEL(scan, Args);

}  // namespace fxlathe::FXLATHE_ISA
