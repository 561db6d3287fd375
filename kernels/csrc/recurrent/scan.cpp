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
  int64_t strides[4];  // The last two are 1 or 0.
  FXLATHE_FIELDS(data, sharing, strides)
};

struct Args {
  float* y;            // [batch * tokens, heads, cols].
  void* state;         // [batch, heads, rows, cols], with the last two swapped if `transposed`.
  const float* rates;  // Null, or laid out like a row of the batch's state.
  Operand decay, key, value, query, weight, scale, probe, gain;  // The last four may be null.
  DType type;
  int64_t transposed, batch, tokens, heads, rows, cols;
  FXLATHE_FIELDS(y, state, rates, decay, key, value, query, weight, scale, probe, gain, type,
                 transposed, batch, tokens, heads, rows, cols)
};

// Some columns of one head's matrix, in the state itself or in a copy padded to whole vectors.
struct Tile {
  int64_t head, col, count;
  float* held;
  const float* rates;
  int64_t stride;  // From row to row, or from column to column if they are transposed.
  float* spare;
  const char* later;  // The state of a later tile, for memory to fetch meanwhile.
};

// An operand's values for one tile, token by token.
struct Cursor {
  const float* at;
  int64_t token_stride, has_rows, has_cols;

  Cursor(const Operand& x, const Tile& tile, int64_t token)
      : at(x.data), token_stride(x.strides[0]), has_rows(x.strides[2]), has_cols(x.strides[3]) {
    if (at) at += token * token_stride + tile.head / x.sharing * x.strides[1] + tile.col * has_cols;
  }

  FXLATHE_INLINE F32 cols(int v, int64_t count) const {
    return has_cols ? load_floats(at + v * kLanes, count - v * kLanes) : splat(*at);
  }

  FXLATHE_INLINE F32 times(F32 x, int v, int64_t count) const { return at ? x * cols(v, count) : x; }

  // In whole vectors, for which they may have to move to the `slot`-th row of `spare`.
  FXLATHE_INLINE const float* rows(int64_t count, float* spare, int slot) const {
    const int64_t padded = round_up(count, kLanes);
    if (count == padded) return at;
    read_row(DType::kFloat32, at, 0, count, padded, spare + slot * padded);
    return spare + slot * padded;
  }

  FXLATHE_INLINE void prefetch(int64_t tokens, int64_t rows) const {
    if (at) prefetch_lines(at + tokens * token_stride, 4 * (has_rows ? rows : has_cols ? kWidth : 1));
  }
};

template <bool kProbes>
struct Tokens {
  Cursor decay, key, value, query, weight, scale, probe, gain;
  float* y;
  int64_t y_stride, rows, left;

  Tokens(const Args& a, const Tile& tile, Range range)
      : decay(a.decay, tile, range.begin), key(a.key, tile, range.begin),
        value(a.value, tile, range.begin), query(a.query, tile, range.begin),
        weight(a.weight, tile, range.begin), scale(a.scale, tile, range.begin),
        probe(a.probe, tile, range.begin), gain(a.gain, tile, range.begin),
        y(a.y + (range.begin * a.heads + tile.head) * a.cols + tile.col),
        y_stride(a.heads * a.cols), rows(a.rows), left(range.end - range.begin) {}

  FXLATHE_INLINE F32 added(int v, int64_t count, F32 probed) const {
    const F32 given = weight.times(value.cols(v, count), v, count);
    return kProbes ? mul_add(gain.cols(v, count), probed, given) : given;
  }

  FXLATHE_INLINE void give(int v, int64_t count, F32 sum) const {
    store_floats(y + v * kLanes, scale.times(sum, v, count), count - v * kLanes);
  }

  FXLATHE_INLINE bool advance() {
    if (!--left) return false;
    const auto step = [](auto&... each) { ((each.at += each.token_stride), ...); };
    step(decay, key, value, query, weight, scale), y += y_stride;
    if (kProbes) step(probe, gain);
    // A tile's tokens lie too far apart for the hardware to foresee.
    if (const int64_t far = rows < 64 ? 8 : 3; left > far) {
      decay.prefetch(far, rows), key.prefetch(far, rows);
      value.prefetch(far, rows), query.prefetch(far, rows);
      weight.prefetch(far, rows), scale.prefetch(far, rows);
      if (kProbes) gain.prefetch(far, rows);
      if (kProbes && probe.at != key.at) probe.prefetch(far, rows);
      prefetch_lines<1>(y + far * y_stride, sizeof(Line));
    }
    return true;
  }
};

FXLATHE_INLINE void fetch_vectors(const char*& at, int count) {
  FXLATHE_UNROLL for (int i = 0; i < count * kVectorBytes; i += kCacheLine)
    __builtin_prefetch(at + i, 0, 2);
  at += count * kVectorBytes;
}

enum class Decay { kOfColumns, kOfRows, kOfRates };

template <Decay kDecay>
FXLATHE_INLINE F32 updated(const Tile& tile, int64_t at, F32 decay, F32 key, F32 added) {
  if (kDecay == Decay::kOfRates) decay = exp(decay * load<F32>(tile.rates + at));
  const F32 s = mul_add(decay, load<F32>(tile.held + at), key * added);
  store(tile.held + at, s);
  return s;
}

// Even and odd rows have sums of their own, which hides the latency of the additions.
FXLATHE_INLINE void for_rows(int64_t rows, auto&& body) {
  int64_t i = 0;
  for (; i + 1 < rows; i += 2) body(i, 0), body(i + 1, 1);
  if (i < rows) body(i, 0);
}

// Where a vector holds a part of a row.
template <Decay kDecay, bool kProbes>
void run_rows(const Args& a, Tile tile, Range range) {
  Tokens<kProbes> t(a, tile, range);
  Line probed[2] = {};
  if constexpr (kProbes)
    for_rows(t.rows, [&](int64_t i, int odd) __attribute__((always_inline)) {
      if (odd && tile.later) fetch_vectors(tile.later, kVectors);
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 s = load<F32>(tile.held + i * tile.stride + v * kLanes);
        probed[odd][v] = mul_add(splat(t.probe.at[i]), s, probed[odd][v]);
      }
    });
  do {
    Line added, decays = {}, sums[2] = {};
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      added[v] = t.added(v, tile.count, probed[0][v] + probed[1][v]);
      if (kDecay != Decay::kOfRows) decays[v] = t.decay.cols(v, tile.count);
      probed[0][v] = probed[1][v] = F32{};
    }
    // One pass updates the state and reads it, for this token's result and the next one's update.
    const float* const probe = t.probe.at + (kProbes && t.left > 1 ? t.probe.token_stride : 0);
    for_rows(t.rows, [&](int64_t i, int odd) __attribute__((always_inline)) {
      if (odd && tile.later) fetch_vectors(tile.later, kProbes ? kVectors : 2 * kVectors);
      const F32 key = splat(t.key.at[i]), query = splat(t.query.at[i]);
      const F32 next = kProbes ? splat(probe[i]) : key;
      const F32 of_row = kDecay == Decay::kOfRows ? splat(t.decay.at[i]) : key;
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
        const F32 decay = kDecay == Decay::kOfRows ? of_row : decays[v];
        const F32 s = updated<kDecay>(tile, i * tile.stride + v * kLanes, decay, key, added[v]);
        sums[odd][v] = mul_add(query, s, sums[odd][v]);
        if (kProbes) probed[odd][v] = mul_add(next, s, probed[odd][v]);
      }
    });
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) t.give(v, tile.count, sums[0][v] + sums[1][v]);
    tile.later = nullptr;
  } while (t.advance());
}

template <int kDistance, bool kHigh>
constexpr int swapped(int lane) {
  return (lane & kDistance ? kLanes : 0) + (kHigh ? lane | kDistance : lane & ~kDistance);
}

// Lane i is the sum of vector i.
template <int kDistance = kLanes / 2>
FXLATHE_INLINE F32 sums_of(F32 (&x)[kLanes]) {
  FXLATHE_UNROLL for (int i = 0; i < kDistance; ++i)
    x[i] = shuffle<swapped<kDistance, false>>(x[i], x[i + kDistance]) +
           shuffle<swapped<kDistance, true>>(x[i], x[i + kDistance]);
  if constexpr (kDistance > 1) return sums_of<kDistance / 2>(x);
  return x[0];
}

// Columns that go through their rows together. Each has three registers: its sum, its decay and
// what is added to it.
constexpr int kAtOnce = 4;

// For kLanes columns, the sums over their rows of `weights` times `element(row)(column)`.
FXLATHE_INLINE F32 contract(const float* weights, int64_t rows, auto&& element) {
  F32 all[kLanes];
  FXLATHE_UNROLL for (int first = 0; first < kLanes; first += kAtOnce) {
    F32 sums[kAtOnce] = {};
    for (int64_t i = 0; i < rows; i += kLanes) {
      const F32 weight = load<F32>(weights + i);
      const auto of_column = element(i);
      FXLATHE_UNROLL for (int j = 0; j < kAtOnce; ++j)
        sums[j] = mul_add(weight, of_column(first + j), sums[j]);
    }
    FXLATHE_UNROLL for (int j = 0; j < kAtOnce; ++j) all[first + j] = sums[j];
  }
  return sums_of(all);
}

// Where a vector holds a part of a column.
template <Decay kDecay, bool kProbes>
void run_columns(const Args& a, Tile tile, Range range) {
  Tokens<kProbes> t(a, tile, range);
  do {
    const float *const keys = t.key.rows(t.rows, tile.spare, 0);
    const float *const queries = t.query.rows(t.rows, tile.spare, 1);
    const float *const of_rows = kDecay == Decay::kOfRows ? t.decay.rows(t.rows, tile.spare, 2) : keys;
    for (int v = 0; v * kLanes < tile.count; ++v) {
      const int64_t start = v * kLanes * tile.stride;
      F32 probed = {};
      if constexpr (kProbes)
        probed = contract(t.probe.rows(t.rows, tile.spare, 3), t.rows, [&](int64_t i) {
          return [&, i](int j) { return load<F32>(tile.held + start + j * tile.stride + i); };
        });
      float added[kLanes], decays[kLanes];
      store(added, t.added(v, tile.count, probed));
      if (kDecay != Decay::kOfRows) store(decays, t.decay.cols(v, tile.count));
      const auto update = [&](int64_t i) __attribute__((always_inline)) {
        if (tile.later) fetch_vectors(tile.later, kAtOnce);
        const F32 key = load<F32>(keys + i), of_row = load<F32>(of_rows + i);
        return [&, i, key, of_row](int j) __attribute__((always_inline)) {
          const F32 decay = kDecay == Decay::kOfRows ? of_row : splat(decays[j]);
          return updated<kDecay>(tile, start + j * tile.stride + i, decay, key, splat(added[j]));
        };
      };
      t.give(v, tile.count, contract(queries, t.rows, update));
    }
    tile.later = nullptr;
  } while (t.advance());
}

template <Decay kDecay>
auto runner(const Args& a) {
  if (a.transposed) return a.probe.data ? run_columns<kDecay, true> : run_columns<kDecay, false>;
  return a.probe.data ? run_rows<kDecay, true> : run_rows<kDecay, false>;
}

Needs needs(const Args& a, int) {
  return {a.batch * a.tokens * a.heads * a.rows * a.cols >= 1 << 13,
          4 * (2 * kWidth + 4) * round_up(a.rows, kLanes)};
}

void run(const Args& a, Team& team) {
  const auto run_tokens = a.rates              ? runner<Decay::kOfRates>(a)
                          : a.decay.strides[2] ? runner<Decay::kOfRows>(a)
                                               : runner<Decay::kOfColumns>(a);
  const int64_t tiles = ceil_div(a.cols, kWidth), size = a.rows * a.cols;
  const int64_t padded = round_up(a.rows, kLanes), stride = a.transposed ? a.rows : a.cols;
  float *const held = as<float>(team.own), *const rates = held + kWidth * padded;
  // Rows far apart would fall in few of the cache's sets, which matters from a few tokens on.
  const bool direct = a.type == DType::kFloat32 && (a.transposed ? a.rows == padded : a.tokens <= 4);
  // A 16-bit state is rounded after each token, as it would be between calls.
  const int64_t at_once = a.type == DType::kFloat32 ? a.tokens : 1;
  const int64_t items = a.batch * a.heads * tiles;
  team.for_each(items, [&](int64_t item) {
    const int64_t matrix = item / tiles, head = matrix % a.heads, col = item % tiles * kWidth;
    const int64_t count = std::min<int64_t>(kWidth, a.cols - col), first = matrix / a.heads * a.tokens;
    const int64_t within = a.transposed ? col * a.rows : col, start = matrix * size + within;
    Tile tile{head, col, count, held, rates, a.transposed ? padded : kWidth, rates + kWidth * padded};
    if (direct && count == kWidth) {
      tile.held = as<float>(a.state) + start, tile.stride = stride;
      if (a.rates) tile.rates = a.rates + head * size + within;
      // A head's first tile reads from all of its rows, so those are fetched a head before.
      if (const int64_t later = item + (a.transposed ? 1 : tiles); later < items)
        tile.later = as<char>(a.state) + 4 * (later / tiles * size + later % tiles * kWidth * a.rows);
      run_tokens(a, tile, {first, first + a.tokens});
      return;
    }
    const int64_t lines = a.transposed ? count : a.rows, length = a.transposed ? a.rows : count;
    const auto read = [&](DType type, const void* data, int64_t at, float* to) {
      for (int64_t i = 0; i < lines; ++i)
        read_row(type, data, at + i * stride, length, tile.stride, to + i * tile.stride);
      std::fill(to + lines * tile.stride, to + kWidth * padded, 0.f);
    };
    if (a.rates) read(DType::kFloat32, a.rates, head * size + within, rates);
    for (int64_t token = first; token < first + a.tokens; token += at_once) {
      read(a.type, a.state, start, held);
      run_tokens(a, tile, {token, token + at_once});
      for (int64_t i = 0; i < lines; ++i)
        write_row(a.type, a.state, start + i * stride, length, held + i * tile.stride);
    }
  });
}

}  // namespace

FXLATHE_KERNEL(scan, Args);

}  // namespace fxlathe::FXLATHE_ISA
