// Attention for many rows per KV head. Each lane of a vector is a row, so softmax needs no step
// across lanes, both products are the same loop, and keys and values are never transposed.
#pragma once

#include "pairs.h"
#include "rows.h"

namespace fxlathe::FXLATHE_ISA::attention::prefill {

// A product keeps 4 x kTileVectors accumulators, kTileVectors operands and one broadcast in
// registers: all 16 of AVX2's. A tile of one vector takes longer steps, to keep the multipliers
// busy.
constexpr int kTileVectors = kRegisters >= 32 ? 4 : 3, kLongestStep = std::min(kLanes, 8);
constexpr int64_t kTileRows = kTileVectors * kLanes;

// An item of work is up to this many tiles, which share each block of keys and values they read.
constexpr int64_t kItemTiles = 512 / kTileRows;

// Under these, packing pairs would cost about what it saves.
constexpr int64_t kFewestPairedRows = 64, kFewestPairedKeys = 128;

// Fetches the next block's keys and values, a position at a time between products. A block is
// read in one burst, which the processor does not foresee.
struct Ahead {
  Entries keys, values;
  Range left;
  // A short text is done before that gains much. So all of its next head is fetched too.
  Entries next[4] = {};
  Range next_left = {};

  void add_next(const Unit& unit) {
    constexpr int64_t kLongest = 256;
    const Args& a = unit.a;
    if (unit.index == a.units() || a.rows() != a.keys || a.queries != a.keys || a.keys > kLongest) return;
    const auto rows = [&](const auto& x, int64_t width) {
      return Entries{Stored(x.type), as<char>(x.data) + start_of(x, unit.row(0)) * size_of(x.type),
                     x.strides[2], width};
    };
    next[0] = unit.keys(), next[1] = unit.values();
    next[2] = rows(a.q, a.key_dim), next[3] = rows(a.out, a.value_dim);
    next_left = {0, a.keys};
  }

  __attribute__((noinline)) void fetch_next() {
    const int64_t stop = min(next_left.begin + 3, next_left.end);
    for (const Entries& each : next) {
      const int64_t size = size_of(each.type);
      const char* row = each.address(next_left.begin);
      for (int64_t j = next_left.begin; j < stop; ++j, row += each.stride * size)
        for (int64_t at = 0; at < each.width * size; at += kCacheLine) __builtin_prefetch(row + at, 0, 2);
    }
    next_left.begin = stop;
  }

  FXLATHE_INLINE void fetch() {
    if (next_left.begin < next_left.end) fetch_next();
    if (left.begin >= left.end) return;
    for (const Entries* each : {&keys, &values})
      for (auto *at = each->address(left.begin), *end = at + each->width * size_of(each->type);
           at < end; at += kCacheLine)
        __builtin_prefetch(at, 0, 2);
    ++left.begin;
  }
};

// Calls `done(n, v, sum)` with vector v of the sum over i of a[n * a_outer + i * a_inner] * b[i].
// The rows of b are a tile wide, and `outer` is rounded up to a whole step. V is F32, or I32 for
// words that hold pairs.
template <int kVectors, class V>
FXLATHE_INLINE void multiply(const float* a, int64_t a_outer, int64_t a_inner, const float* b,
                             int64_t outer, int64_t inner, Ahead& ahead, auto done) {
  // Without VNNI, a product of pairs takes one more register.
  constexpr bool kCramped = kRegisters < 32 && kVectors == 3 && std::is_same_v<V, I32> && !kHasDot;
  constexpr int kStep = kVectors == 1 ? kLongestStep : kCramped ? 2 : 4;
  for (int64_t n = 0; n < outer; n += kStep, a += kStep * a_outer) {
    ahead.fetch();
    V sums[kStep][kVectors] = {};
    const float *from_a = a, *from_b = b;
    int64_t left = inner;
    do {  // From a loop that may not run, GCC copies the sums out at every turn.
      V rows[kVectors];
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) rows[v] = load<V>(from_b + v * kLanes);
      FXLATHE_UNROLL for (int s = 0; s < kStep; ++s) {
        const V factor = splat(load<std::decay_t<decltype(V{}[0])>>(from_a + s * a_outer));
        FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
          if constexpr (std::is_same_v<V, F32>) sums[s][v] = mul_add(factor, rows[v], sums[s][v]);
          else sums[s][v] = dot(sums[s][v], (I16)factor, (I16)rows[v]);
      }
      from_a += a_inner;
      from_b += kTileRows;
    } while (--left);
    FXLATHE_UNROLL for (int s = 0; s < kStep; ++s)
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) done(n + s, v, sums[s][v]);
  }
}

// Writes the columns of kLanes rows as rows. The strides are those between rows.
inline void transpose_square(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  F32 square[kLanes];
  FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load<F32>(from + i * from_stride);
  transpose(square);
  FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, square[i]);
}

// The span of every distinct row of the mask, found once for all the heads that share it.
struct Spans {
  const Args& a;
  Span* const spans;
  const Sizes sizes = {distinct(0, a.batch), distinct(1, a.heads), distinct(2, a.queries)};
  const int64_t strides[3] = {sizes[0] > 1 ? sizes[1] * sizes[2] : 0, sizes[1] > 1 ? sizes[2] : 0,
                              sizes[2] > 1};

  int64_t distinct(int axis, int64_t size) const { return a.mask.strides[axis] ? size : 1; }

  Span& of(Row row) const { return spans[start_of(*this, row)]; }
};

// Rows that are computed together. Lanes past the last row repeat it.
struct alignas(kCacheLine) Tile {
  float tops[kTileRows], totals[kTileRows], scales[kTileRows];
  int32_t begins[kTileRows], ends[kTileRows];
  Row rows[kTileRows];
  Span spans[kTileRows];
  int64_t count;
  Range any, all;  // The keys in any row's span, and in every row's.
  bool masked, started, takes_pairs;
  float *queries, *paired_queries, *sums;  // [dimension][row]
};

class Worker {
 public:
  Worker(const Args& a, const Spans& spans, Arena& own) : a_(a), spans_(spans), own_(own) {}

  static int64_t tiles_per_unit(const Args& a) { return ceil_div(a.rows(), kTileRows); }

  void attend(const Unit& unit, Range tiles) const {
    // Tiles differ by at most one vector, because a very narrow one would waste the multipliers.
    const auto first_row = [&](int64_t tile) {
      return min(ceil_div(a_.rows(), kLanes) * tile / tiles_per_unit(a_) * kLanes, a_.rows());
    };
    const int64_t count = tiles.end - tiles.begin;
    Range needed = {a_.keys, 0};
    for (int64_t t = 0; t < count; ++t) {
      start(t, unit, {first_row(tiles.begin + t), first_row(tiles.begin + t + 1)});
      needed = covering(needed, tiles_[t].any);
    }
    Ahead ahead = {unit.keys(), unit.values()};
    if (count == tiles_per_unit(a_)) ahead.add_next({a_, unit.index + 1});
    // Blocks lie at fixed places, so that a tile's result does not depend on the item's other tiles.
    for (int64_t first = needed.begin / kBlock * kBlock; first < needed.end; first += kBlock) {
      const Range block = {max(first, needed.begin), min(first + kBlock, needed.end)};
      ahead.left = {block.end, min(block.end + kBlock, needed.end)};
      Range held = {};
      bool held_paired = false;
      for (Tile* tile = tiles_; tile < tiles_ + count; ++tile) {
        const Range own = {max(first, tile->any.begin), min(block.end, tile->any.end)};
        if (!needs_any(*tile, own)) continue;
        // Only keys that every row sees: a hidden slot may hold anything, and would spoil the scales.
        const bool paired = tile->takes_pairs && holds(tile->all, own);
        const Range wanted = paired ? own : block;
        if (paired != held_paired || !same(held, wanted))
          read_block(unit, held = wanted, held_paired = paired);
        with_count<kTileVectors>(ceil_div(tile->count, kLanes), [&](auto vectors) {
          if (paired) step<vectors, pairs::kFaster>(*tile, own, 0, ahead);
          else step<vectors, false>(*tile, own, own.begin - block.begin, ahead);
        });
      }
    }
    for (int64_t t = 0; t < count; ++t) finish(unit, tiles_[t]);
  }

 private:
  static bool holds(Range a, Range b) { return a.begin <= b.begin && b.end <= a.end; }
  static bool same(Range a, Range b) { return a.begin == b.begin && a.end == b.end; }

  void start(int64_t index, const Unit& unit, Range rows) const {
    Tile& tile = tiles_[index];
    const int64_t width = a_.key_floats(), count = rows.end - rows.begin;
    tile.count = count;
    tile.queries = queries_ + index * kTileRows * width;
    tile.paired_queries = paired_queries_ + index * kTileRows * width / 2;
    tile.sums = sums_ + index * kTileRows * a_.value_floats();
    Range any = {a_.keys, 0}, all = {0, a_.keys};
    bool masked = false;
    Row row = unit.row(rows.begin);
    for (int64_t r = 0; r < round_up(count, kLanes); ++r) {
      const Span span = a_.mask.data ? spans_.of(row) : mask_.scan(nullptr);
      const int64_t begin = span.begin, end = mask_.end_of(span, row);
      tile.rows[r] = row;
      tile.spans[r] = span;
      tile.begins[r] = begin;
      tile.ends[r] = end;
      tile.tops[r] = kLowest;
      tile.totals[r] = 0;
      masked |= span.kind != Span::kPlain;
      any = covering(any, {begin, end});
      all = {max(all.begin, begin), min(all.end, end)};
      if (r + 1 < count) row = unit.after(row);
    }
    for (int64_t r = 0; r < count; r += kLanes) {
      read_queries(a_, tile.rows + r, kLanes, staged_);
      for (int64_t i = 0; i < width; i += kLanes)
        transpose_square(staged_ + i, width, tile.queries + i * kTileRows + r, kTileRows);
    }
    tile.any = any;
    tile.all = all;
    tile.masked = masked;
    tile.started = false;
    tile.takes_pairs = takes_pairs(tile);
    if (tile.takes_pairs)
      pairs::pack_columns(tile.queries, a_.key_dim, kTileRows, count, pairs::kRowNorm,
                          tile.paired_queries, tile.scales);
  }

  // A decoder with a cache of floats keeps to floats, and so reads a prompt alike in any pieces.
  bool takes_pairs(const Tile& tile) const {
    if (!pairs::kFaster || !a_.coarse || tile.masked) return false;
    if (a_.rows() < kFewestPairedRows || tile.all.end - tile.all.begin < kFewestPairedKeys) return false;
    const bool several_queries = tile.rows[0].position < tile.rows[tile.count - 1].position;
    return a_.k.type != Stored::kFloat32 || (several_queries && same(tile.all, tile.any));
  }

  bool needs_any(const Tile& tile, Range keys) const {
    for (int64_t r = tile.count - 1; r >= 0 && keys.begin < keys.end; --r) {
      const int64_t begin = std::max<int64_t>(keys.begin, tile.begins[r]);
      const int64_t end = std::min<int64_t>(keys.end, tile.ends[r]);
      if (begin < end && (tile.spans[r].kind != Span::kMixed ||
                          mask_.shows_any(mask_.row_data(tile.rows[r]), begin, end)))
        return true;
    }
    return false;
  }

  // Copying also helps f32: rows of a wide projection would all fall in a few sets of the cache.
  void read_block(const Unit& unit, Range keys, bool paired) const {
    const int64_t first = keys.begin, count = keys.end - first;
    unit.keys().read(first, count, keys_);
    std::fill_n(keys_ + count * a_.key_floats(), (kLongestStep - 1) * a_.key_floats(), 0.f);
    unit.values().read(first, count, values_);
    if (!paired) return;
    const int64_t width = a_.value_floats();
    pairs::pack_rows(keys_, round_up(count, kLongestStep), a_.key_floats(), key_scales_);
    pairs::pack_columns(values_, count, width, width, pairs::kColumnNorm, values_, value_scales_);
  }

  // Calls `combine` on each vector of scores with the matching elements of a mask or a bias.
  void combine_with(const Tile& tile, Range keys, const Operand x, auto combine) const {
    const int64_t count = keys.end - keys.begin;
    alignas(kCacheLine) float square[kLanes * kLanes];
    for (int64_t r = 0; r < tile.count; r += kLanes)
      for (int64_t j = 0; j < count; j += kLanes) {
        with_type(x.type, x.data, [&](auto* from) {
          for (int lane = 0; lane < kLanes; ++lane)
            store(square + lane * kLanes,
                  load_floats(from + start_of(x, tile.rows[r + lane]) + keys.begin + j, count - j));
        });
        transpose_square(square, kLanes, square, kLanes);
        float* const scores = scores_ + j * kTileRows + r;
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - j); ++i)
          store(scores + i * kTileRows,
                combine(load<F32>(scores + i * kTileRows), load<F32>(square + i * kLanes)));
      }
  }

  // Soft cap, bias, mask and the ends of the spans.
  void adjust(const Tile& tile, Range keys) const {
    float* const scores = scores_;
    const int64_t rows = tile.count, count = keys.end - keys.begin;
    if (const float cap = a_.softcap)
      for (int64_t j = 0; j < count; ++j)
        for (float* at = scores + j * kTileRows; at < scores + j * kTileRows + rows; at += kLanes)
          store(at, soft_capped(load<F32>(at), cap));
    if (a_.bias.data) combine_with(tile, keys, a_.bias, [](F32 x, F32 bias) { return x + bias; });
    if (tile.masked)
      combine_with(tile, keys, a_.mask, [&](F32 x, F32 mask) { return mask_.apply(x, mask); });
    if (holds(tile.all, keys)) return;
    for (int64_t r = 0; r < rows; r += kLanes) {
      const I32 begins = load<I32>(tile.begins + r), ends = load<I32>(tile.ends + r);
      // One unsigned comparison tests both ends.
      const U32 lengths = (U32)max(ends - begins, I32{});
      U32 offsets = (U32)(int32_t(keys.begin) - begins);
      for (float* at = scores + r; at < scores + count * kTileRows; at += kTileRows, offsets += 1)
        store(at, offsets < lengths ? load<F32>(at) : splat(kNever));
    }
  }

  // One step of the online softmax, over keys that start `skipped` into the block that was read.
  template <int kVectors, bool kPairs>
  __attribute__((noinline)) void step(Tile& tile, Range keys, int64_t skipped, Ahead& ahead) const {
    using V = std::conditional_t<kPairs, I32, F32>;
    constexpr int kEach = 1 + kPairs;
    const int64_t count = keys.end - keys.begin;
    const int64_t key_words = a_.key_floats() / kEach, value_floats = a_.value_floats();
    float *const scores = scores_, *const sums = tile.sums;
    const float *const key_scales = key_scales_, *const value_scales = value_scales_;
    const auto at = [](float* rows, int64_t n, int v) { return rows + n * kTileRows + v * kLanes; };
    multiply<kVectors, V>(
        keys_ + skipped * key_words, key_words, 1, kPairs ? tile.paired_queries : tile.queries, count,
        ceil_div(a_.key_dim, kEach), ahead,
        [&](int64_t j, int v, V sum) __attribute__((always_inline)) {
          if constexpr (!kPairs) store(at(scores, j, v), sum);
          else store(at(scores, j, v), to_float(sum) * key_scales[j] * load<F32>(at(tile.scales, 0, v)));
        });
    adjust(tile, keys);
    // Integer weights are relative to their own block's top, or a long tail would round to nothing.
    F32 tops[kVectors], decays[kVectors], gains[kVectors];
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
      tops[v] = kPairs ? splat(kLowest) : load<F32>(at(tile.tops, 0, v));
    for (int64_t j = 0; j < count; ++j)
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
        tops[v] = max(load<F32>(at(scores, j, v)), tops[v]);
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (count % kEach) store(at(scores, count, v), splat(kNever));
      F32 total = {};
      for (int64_t j = 0; j < ceil_div(count, kEach); ++j) {
        const F32 share = weight<kPairs>(load<F32>(at(scores, j * kEach, v)) - tops[v]);
        if constexpr (kPairs) {
          const F32 next = weight<kPairs>(load<F32>(at(scores, 2 * j + 1, v)) - tops[v]);
          store(at(scores, j, v), pairs::paired(share, next, splat(pairs::kTopWeight)));
          total += share + next;
        } else {
          store(at(scores, j, v), share);
          total += share;
        }
      }
      const F32 before = load<F32>(at(tile.tops, 0, v)), top = max(tops[v], before);
      decays[v] = weight(before - top);
      if constexpr (kPairs) {
        const F32 gain = weight(tops[v] - top);
        total *= gain;
        gains[v] = gain * (1 / pairs::kTopWeight);
      }
      store(at(tile.tops, 0, v), top);
      store(at(tile.totals, 0, v), mul_add(load<F32>(at(tile.totals, 0, v)), decays[v], total));
    }
    const bool started = std::exchange(tile.started, true);
    multiply<kVectors, V>(
        values_ + skipped * value_floats, 1, value_floats, scores, value_floats, ceil_div(count, kEach),
        ahead, [&](int64_t i, int v, V sum) __attribute__((always_inline)) {
          F32 added;
          if constexpr (kPairs) added = to_float(sum) * value_scales[i] * gains[v];
          else added = sum;
          float* const to = at(sums, i, v);
          store(to, started ? mul_add(load<F32>(to), decays[v], added) : added);
        });
  }

  void finish(const Unit& unit, const Tile& tile) const {
    const int64_t width = a_.value_floats(), columns = a_.value_dim;
    float* const staged = staged_;
    if (!tile.started) std::fill_n(tile.sums, width * kTileRows, 0.f);
    for (int64_t r = 0; r < tile.count; r += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, tile.count - r);
      F32 totals = load<F32>(tile.totals + r);
      for (int64_t lane = 0; a_.sinks.data && lane < count; ++lane)
        totals[lane] += sink_weight(a_, tile.rows[r + lane], tile.tops[r + lane]);
      const F32 factors = totals == 0.f ? F32{} : 1.f / totals;
      F32 zero_if_finite = {};
      for (int64_t i = 0; i < width; i += kLanes) {
        F32 square[kLanes];
        FXLATHE_UNROLL for (int c = 0; c < kLanes; ++c) {
          square[c] = load<F32>(tile.sums + (i + c) * kTileRows + r) * factors;
          zero_if_finite = (F32)((U32)zero_if_finite | (U32)(square[c] - square[c]));
        }
        transpose(square);
        FXLATHE_UNROLL for (int c = 0; c < kLanes; ++c) store(staged + c * width + i, square[c]);
      }
      with_type(a_.out.type, a_.out.data, [&, out = a_.out](auto* data) {
        for (int64_t lane = 0; lane < count; ++lane) {
          auto* const to = data + start_of(out, tile.rows[r + lane]);
          for (int64_t i = 0; i < columns; i += kLanes)
            store_floats(to + i, load<F32>(staged + lane * width + i), columns - i);
        }
      });
      if (!any_bit((U32)zero_if_finite | (U32)mask_.is_low(load<F32>(tile.tops + r)))) continue;
      for (int64_t lane = 0; lane < count; ++lane)
        if (zero_if_finite[lane] != 0 ||
            mask_.may_need_hidden(tile.spans[r + lane], tile.tops[r + lane]))
          attend_exactly(unit, mask_, tile.rows[r + lane], tile.spans[r + lane], staged);
    }
  }

  const Args& a_;
  const Spans spans_;
  Arena& own_;
  const Mask mask_{a_};
  Tile* const tiles_ = own_.take<Tile>(kItemTiles);
  float* const queries_ = own_.take(kItemTiles * kTileRows * a_.key_floats());
  float* const paired_queries_ = own_.take(kItemTiles * kTileRows * a_.key_floats() / 2);
  float* const sums_ = own_.take(kItemTiles * kTileRows * a_.value_floats());
  float* const keys_ = own_.take((kBlock + kLongestStep) * a_.key_floats());
  float* const values_ = own_.take(kBlock * a_.value_floats());
  float* const scores_ = own_.take(kBlock * kTileRows);
  float* const key_scales_ = own_.take(kBlock);
  float* const value_scales_ = own_.take(a_.value_floats());
  float* const staged_ = own_.take(kLanes * a_.widest());
};

inline Needs needs(const Args& a, bool parallel) {
  const Spans spans{a, nullptr};
  Arena own{nullptr};
  Worker(a, spans, own);
  return {parallel, own.used, rows_of(spans.sizes) * int64_t{sizeof(Span)}};
}

inline void run(const Args& a, Team& team) {
  constexpr int64_t kItemsPerThread = 6;
  const Spans spans{a, as<Span>(team.scratch)};
  if (const Mask mask(a); a.mask.data)
    for_rows(spans.sizes, 8, team, [&](Row row) { spans.of(row) = mask.scan(mask.row_data(row)); });
  Arena own{team.own};
  const Worker worker(a, spans, own);
  const int64_t tiles = Worker::tiles_per_unit(a);
  const int64_t to_share = team.size > 1 ? ceil_div(kItemsPerThread * team.size, a.units()) : 1;
  const int64_t items = std::clamp(to_share, ceil_div(tiles, kItemTiles), tiles);
  team.for_each(a.units() * items, [&](int64_t index) {
    // Last rows first: under a causal mask they take longest, and short items even out the end.
    const int64_t item = items - 1 - index % items;
    worker.attend({a, index / items}, {tiles * item / items, tiles * (item + 1) / items});
  });
}

}  // namespace fxlathe::FXLATHE_ISA::attention::prefill
