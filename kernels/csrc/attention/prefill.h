// Attention for many rows per KV head. Each lane of a vector is a row, so softmax needs no step
// across lanes, both products are the same loop, and keys and values are never transposed.
#pragma once

#include "rows.h"

namespace fxlathe::FXLATHE_ISA::attention::prefill {

// A product keeps 4 x kTileVectors accumulators, kTileVectors operands and one broadcast in
// registers: all 16 of AVX2's. A tile of one vector takes longer steps, to keep the multipliers
// busy.
constexpr int kTileVectors = kRegisters >= 32 ? 4 : 3, kLongestStep = std::min(kLanes, 8);
constexpr int64_t kTileRows = kTileVectors * kLanes;

// An item of work is up to this many tiles, which share each block of keys and values they read.
constexpr int64_t kItemTiles = 256 / kTileRows;

// c[n] = sum over i of a[n * a_outer + i * a_inner] * b[i], plus c[n] * decay if there is one.
// The rows of b and c are a tile wide, and `outer` is rounded up to a whole step.
template <int kVectors>
void multiply(const float* a, int64_t a_outer, int64_t a_inner, const float* b, int64_t outer,
              int64_t inner, const float* decay, float* c) {
  constexpr int kStep = kVectors == 1 ? kLongestStep : 4;
  for (int64_t n = 0; n < outer; n += kStep, a += kStep * a_outer, c += kStep * kTileRows) {
    F32 sums[kStep][kVectors] = {};
    const float *from_a = a, *from_b = b;
    _Pragma("GCC unroll 2") for (int64_t i = 0; i < inner; ++i) {
      F32 rows[kVectors];
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) rows[v] = load<F32>(from_b + v * kLanes);
      FXLATHE_UNROLL for (int s = 0; s < kStep; ++s) {
        const F32 factor = splat(from_a[s * a_outer]);
        FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
          sums[s][v] = mul_add(factor, rows[v], sums[s][v]);
      }
      from_a += a_inner;
      from_b += kTileRows;
    }
    FXLATHE_UNROLL for (int s = 0; s < kStep; ++s)
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* const at = c + s * kTileRows + v * kLanes;
        store(at, decay ? mul_add(load<F32>(at), load<F32>(decay + v * kLanes), sums[s][v])
                        : sums[s][v]);
      }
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
class Spans {
 public:
  Spans(const Args& a, Arena& arena)
      : heads_(a.mask_strides.head ? a.heads : 1),
        queries_(a.mask_strides.position ? a.queries : 1),
        count_(a.mask ? (a.mask_strides.batch ? a.batch : 1) * heads_ * queries_ : 0),
        strides_{a.mask_strides.batch ? heads_ * queries_ : 0, heads_ > 1 ? queries_ : 0,
                 queries_ > 1},
        spans_(arena.take<Span>(count_)) {}

  void scan(const Mask& mask, Team& team) const {
    if (!count_) return;
    const Range mine = team.share(count_);
    for (int64_t i = mine.begin; i < mine.end; ++i)
      spans_[i] =
          mask.scan(mask.row_data({i / queries_ / heads_, i / queries_ % heads_, i % queries_}));
    team.barrier();
  }

  Span of(const Mask& mask, Row row) const {
    return count_ ? spans_[row.in(strides_)] : mask.unmasked();
  }

 private:
  int64_t heads_, queries_, count_;
  Strides strides_;
  Span* spans_;
};

// Rows that are computed together. Lanes past the last row repeat it.
struct alignas(kCacheLine) Tile {
  float tops[kTileRows], totals[kTileRows];
  int32_t begins[kTileRows], ends[kTileRows];
  Row rows[kTileRows];
  Span spans[kTileRows];
  int64_t count;
  Range any, all;  // The keys in any row's span, and in every row's.
  bool masked, started;
  float *queries, *sums;  // [dimension][row]
};

struct Space {
  Tile* tiles;
  float *queries, *sums, *keys, *values, *scores, *staged;
  ExactRow exact;

  Space(const Args& a, Arena& arena)
      : tiles(arena.take<Tile>(kItemTiles)),
        queries(arena.take<float>(kItemTiles * kTileRows * a.key_floats())),
        sums(arena.take<float>(kItemTiles * kTileRows * a.value_floats())),
        keys(arena.take<float>((kBlock + kLongestStep) * a.key_floats())),
        values(arena.take<float>(kBlock * a.value_floats())),
        scores(arena.take<float>(kBlock * kTileRows)),
        staged(arena.take<float>(kLanes * std::max(a.key_floats(), a.value_floats()))),
        exact(a, arena) {}
};

struct Memory {
  Spans spans;
  Space space;

  Memory(const Args& a, Arena& arena, int rank, int threads)
      : spans(a, arena), space(arena.take_own<Space>(a, rank, threads)) {}
};

class Worker {
 public:
  Worker(const Args& a, const Mask& mask, const Memory& memory)
      : a_(a), mask_(mask), spans_(memory.spans), space_(memory.space) {}

  static int64_t tiles_per_unit(const Args& a) { return ceil_div(a.rows(), kTileRows); }

  void attend(const Unit& unit, Range tiles) const {
    // Tiles differ by at most one vector, because a very narrow one would waste the multipliers.
    const auto first_row = [&](int64_t tile) {
      return std::min(ceil_div(a_.rows(), kLanes) * tile / tiles_per_unit(a_) * kLanes, a_.rows());
    };
    const int64_t count = tiles.end - tiles.begin;
    Range needed = {a_.keys, 0};
    for (int64_t t = 0; t < count; ++t) {
      const Range any =
          start(t, unit, {first_row(tiles.begin + t), first_row(tiles.begin + t + 1)});
      needed = {std::min(needed.begin, any.begin), std::max(needed.end, any.end)};
    }
    for (int64_t first = needed.begin; first < needed.end; first += kBlock) {
      const int64_t end = std::min(first + kBlock, needed.end);
      bool read = false;
      for (Tile* tile = space_.tiles; tile < space_.tiles + count; ++tile) {
        const Range own = {std::max(first, tile->any.begin), std::min(end, tile->any.end)};
        if (!needs_any(*tile, own)) continue;
        if (!std::exchange(read, true)) read_block(unit, first, end - first);
        with_count<kTileVectors>(ceil_div(tile->count, kLanes), [&](auto vectors) {
          step<vectors>(*tile, own, own.begin - first);
        });
      }
    }
    for (int64_t t = 0; t < count; ++t) finish(unit, space_.tiles[t]);
  }

 private:
  // Sets up a tile, and returns the keys that any of its rows needs.
  Range start(int64_t index, const Unit& unit, Range rows) const {
    Tile& tile = space_.tiles[index];
    const int64_t width = a_.key_floats(), count = rows.end - rows.begin;
    tile.count = count;
    tile.queries = space_.queries + index * kTileRows * width;
    tile.sums = space_.sums + index * kTileRows * a_.value_floats();
    Range any = {a_.keys, 0}, all = {0, a_.keys};
    bool masked = false;
    Row row = unit.row(rows.begin);
    for (int64_t r = 0; r < round_up(count, kLanes); ++r) {
      const Span span = spans_.of(mask_, row);
      const int64_t begin = span.begin, end = mask_.end_of(span, row);
      tile.rows[r] = row;
      tile.spans[r] = span;
      tile.begins[r] = begin;
      tile.ends[r] = end;
      tile.tops[r] = kLowest;
      tile.totals[r] = 0;
      masked |= span.kind != Span::kPlain;
      if (begin < end) any = {std::min(any.begin, begin), std::max(any.end, end)};
      all = {std::max(all.begin, begin), std::min(all.end, end)};
      if (r + 1 < count) row = unit.after(row);
    }
    for (int64_t r = 0; r < count; r += kLanes) {
      read_queries(a_, tile.rows + r, kLanes, space_.staged);
      for (int64_t i = 0; i < width; i += kLanes)
        transpose_square(space_.staged + i, width, tile.queries + i * kTileRows + r, kTileRows);
    }
    tile.any = any;
    tile.all = all;
    tile.masked = masked;
    tile.started = false;
    return any;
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
  void read_block(const Unit& unit, int64_t first, int64_t count) const {
    Entries::keys(a_, unit).read(first, count, space_.keys);
    std::fill_n(space_.keys + count * a_.key_floats(), (kLongestStep - 1) * a_.key_floats(), 0.f);
    Entries::values(a_, unit).read(first, count, space_.values);
  }

  // Calls `combine` on each vector of scores with the matching elements of a mask or a bias.
  template <class Combine>
  void combine_with(const Tile& tile, Range keys, Stored type, const void* data, Strides strides,
                    Combine combine) const {
    const int64_t count = keys.end - keys.begin;
    alignas(kCacheLine) float square[kLanes * kLanes];
    for (int64_t r = 0; r < tile.count; r += kLanes)
      for (int64_t j = 0; j < count; j += kLanes) {
        with_stored(type, data, [&](auto* from) {
          for (int lane = 0; lane < kLanes; ++lane)
            store(square + lane * kLanes,
                  load_floats(from + tile.rows[r + lane].in(strides) + keys.begin + j, count - j));
        });
        transpose_square(square, kLanes, square, kLanes);
        float* const scores = space_.scores + j * kTileRows + r;
        for (int64_t i = 0; i < std::min<int64_t>(kLanes, count - j); ++i)
          store(scores + i * kTileRows,
                combine(load<F32>(scores + i * kTileRows), load<F32>(square + i * kLanes)));
      }
  }

  // Soft cap, bias, mask and the ends of the spans.
  void adjust(const Tile& tile, Range keys) const {
    float* const scores = space_.scores;
    const int64_t rows = tile.count, count = keys.end - keys.begin;
    if (const float cap = a_.softcap)
      for (int64_t j = 0; j < count; ++j)
        for (float* at = scores + j * kTileRows; at < scores + j * kTileRows + rows; at += kLanes)
          store(at, soft_capped(load<F32>(at), cap));
    if (a_.bias)
      combine_with(tile, keys, a_.bias_type, a_.bias, a_.bias_strides,
                   [](F32 x, F32 bias) { return x + bias; });
    if (tile.masked)
      combine_with(tile, keys, a_.mask_type, a_.mask, a_.mask_strides,
                   [&](F32 x, F32 elements) { return mask_.apply(x, elements); });
    if (tile.all.begin <= keys.begin && keys.end <= tile.all.end) return;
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
  template <int kVectors>
  void step(Tile& tile, Range keys, int64_t skipped) const {
    const int64_t count = keys.end - keys.begin;
    const int64_t key_floats = a_.key_floats(), value_floats = a_.value_floats();
    float* const scores = space_.scores;
    multiply<kVectors>(space_.keys + skipped * key_floats, key_floats, 1, tile.queries, count,
                       a_.key_dim, nullptr, scores);
    adjust(tile, keys);
    F32 tops[kVectors], totals[kVectors] = {};
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) tops[v] = load<F32>(tile.tops + v * kLanes);
    for (int64_t j = 0; j < count; ++j)
      FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v)
        tops[v] = max(load<F32>(scores + j * kTileRows + v * kLanes), tops[v]);
    alignas(kCacheLine) float decays[kTileRows];
    FXLATHE_UNROLL for (int v = 0; v < kVectors; ++v) {
      for (float* at = scores + v * kLanes; at < scores + count * kTileRows; at += kTileRows) {
        const F32 share = weight(load<F32>(at) - tops[v]);
        totals[v] += share;
        store(at, share);
      }
      const F32 decay = weight(load<F32>(tile.tops + v * kLanes) - tops[v]);
      store(decays + v * kLanes, decay);
      store(tile.tops + v * kLanes, tops[v]);
      store(tile.totals + v * kLanes,
            mul_add(load<F32>(tile.totals + v * kLanes), decay, totals[v]));
    }
    multiply<kVectors>(space_.values + skipped * value_floats, 1, value_floats, scores,
                       value_floats, count, std::exchange(tile.started, true) ? decays : nullptr,
                       tile.sums);
  }

  void finish(const Unit& unit, const Tile& tile) const {
    const int64_t width = a_.value_floats(), columns = a_.value_dim;
    const Strides strides = a_.out_strides;
    float* const staged = space_.staged;
    if (!tile.started) std::fill_n(tile.sums, width * kTileRows, 0.f);
    for (int64_t r = 0; r < tile.count; r += kLanes) {
      const int64_t count = std::min<int64_t>(kLanes, tile.count - r);
      const F32 totals = load<F32>(tile.totals + r), factors = totals == 0.f ? F32{} : 1.f / totals;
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
      with_type(a_.type, a_.out, [&](auto* out) {
        for (int64_t lane = 0; lane < count; ++lane) {
          auto* const to = out + tile.rows[r + lane].in(strides);
          for (int64_t i = 0; i < columns; i += kLanes)
            store_floats(to + i, load<F32>(staged + lane * width + i), columns - i);
        }
      });
      if (!any_bit((U32)zero_if_finite | (U32)mask_.is_low(load<F32>(tile.tops + r)))) continue;
      for (int64_t lane = 0; lane < count; ++lane)
        if (zero_if_finite[lane] != 0 ||
            mask_.may_need_hidden(tile.spans[r + lane], tile.tops[r + lane]))
          space_.exact.attend(a_, mask_, unit, tile.rows[r + lane], tile.spans[r + lane]);
    }
  }

  const Args& a_;
  const Mask& mask_;
  const Spans spans_;
  const Space space_;
};

inline void run(const Args& a, Team& team) {
  constexpr int64_t kItemsPerThread = 6;
  Arena arena(team.scratch);
  const Memory memory(a, arena, team.rank, team.size);
  const Mask mask(a);
  memory.spans.scan(mask, team);
  const Worker worker(a, mask, memory);
  const int64_t tiles = Worker::tiles_per_unit(a);
  const int64_t to_share = team.size > 1 ? ceil_div(kItemsPerThread * team.size, a.units()) : 1;
  const int64_t items = std::clamp(to_share, ceil_div(tiles, kItemTiles), tiles);
  // Neighbouring heads are neighbours in memory, so a thread takes several where there are many.
  const int64_t all = a.units() * items,
                claims = items > 1 ? all : std::min(all, kItemsPerThread * team.size);
  team.for_each(claims, [&](int64_t claim) {
    for (int64_t index = all * claim / claims; index < all * (claim + 1) / claims; ++index) {
      // Last rows first: under a causal mask they take longest, and short items even out the end.
      const int64_t item = items - 1 - index % items;
      worker.attend(Unit(a, index / items), {tiles * item / items, tiles * (item + 1) / items});
    }
  });
}

}  // namespace fxlathe::FXLATHE_ISA::attention::prefill
