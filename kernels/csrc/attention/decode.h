// Attention for a few queries. Vectors run along the head's dimension, so the cache is read once, in
// place and in its own type.
//
// A row's bits depend only on the keys that it sees: not on the other rows, the threads or the room
// in the cache. Blocks start at multiples of kBlock, and a key that a row does not see adds an exact
// zero. Chunks count from the row's own first block, so a window may drop whole blocks at any time.
// Each chunk has a softmax of its own, and they are merged in order, whoever computed them.
#pragma once

#include "decode_products.h"
#include "rows.h"

namespace fxlathe::FXLATHE_ISA::attention::decode {

constexpr int64_t kChunk = 4 * kBlock;

// A unit's rows go in bands of at most this many, which stay in the nearest cache.
constexpr int64_t kBandRows = 64;

// Rows that share each load from the cache. Each takes four accumulators.
constexpr int kRowsAtOnce = kRegisters >= 32 ? 4 : 3;

// With this many items per thread, their number no longer has to divide evenly.
constexpr int64_t kEnoughItems = 6;

inline int64_t bands_per_unit(const Args& a) { return ceil_div(a.rows(), kBandRows); }
inline int64_t band_rows(const Args& a) { return min(a.rows(), kBandRows); }

// A band's online softmax over some of its keys.
struct Partial {
  float *sums, *tops, *totals;

  static int64_t floats(const Args& a) { return round_up(band_rows(a) * (2 + a.value_floats()), 32); }

  Partial(const Args& a, float* memory)
      : sums(memory), tops(sums + band_rows(a) * a.value_floats()), totals(tops + band_rows(a)) {}
};

class Worker {
 public:
  Worker(const Args& a, Arena& own) : a_(a), own_(own) {}

  // Moves to a band, and returns the number of its chunks.
  int64_t select(int64_t band) {
    const int64_t bands = bands_per_unit(a_), first = band % bands * kBandRows;
    return select({a_, band / bands}, first, min(kBandRows, a_.rows() - first));
  }

  void read_queries() const { attention::read_queries(a_, rows_, count_, queries_); }

  void attend(int64_t chunk, const Partial& partial) {
    const int64_t key_floats = a_.key_floats(), value_floats = a_.value_floats();
    const Entries keys = unit().keys(), values = unit().values();
    const bool dense = keys.stride == keys.width && values.stride == values.width;
    const int slowdown =
        dense ? 63 - __builtin_clzll(ceil_div(count_, kRowsAtOnce)) + widens(keys) : Ahead::kStill;
    Range range = {a_.keys, 0};
    for (int64_t r = 0; r < count_; ++r) {
      const int64_t begin = spans_[r].begin / kBlock * kBlock + chunk * kChunk;
      seen_[r] = {std::max<int64_t>(begin, spans_[r].begin),
                  std::min<int64_t>(begin + kChunk, mask_.end_of(spans_[r], rows_[r]))};
      range = covering(range, seen_[r]);
      partial.tops[r] = kLowest;
      totals_[r] = F32{};
    }
    std::fill_n(partial.sums, count_ * value_floats, 0.f);
    for (int64_t first = range.begin / kBlock * kBlock; first < range.end; first += kBlock) {
      const int64_t count = min(kBlock, range.end - first), skipped = max(range.begin - first, 0);
      if (!needs_any({first, first + count})) continue;
      Ahead ahead = {values.address(first), slowdown};
      for_rows(keys, first, count, [&](auto rows, int64_t r, auto* from, int64_t stride) {
        score<rows>(queries_ + r * key_floats, from, stride, key_floats, count,
                    scores_ + r * kBlock, ahead);
      });
      read_scales(values, first, count, value_scales_);
      read_scales(keys, first, count, key_scales_);
      soften(first, count, partial.tops, in_place(keys) && keys.scales,
             in_place(values) && values.scales);
      ahead.at = first + kBlock < needed_.end ? keys.address(first + kBlock) : next_keys_;
      for_rows(values, first + skipped, count - skipped,
               [&](auto rows, int64_t r, auto* from, int64_t stride) {
                 mix<rows>(scores_ + r * kBlock + skipped, from, stride, value_floats,
                           count - skipped, decays_ + r, partial.sums + r * value_floats, ahead);
               });
    }
    for (int64_t r = 0; r < count_; ++r) partial.totals[r] = reduce_sum(totals_[r]);
  }

  void merge(const Partial& into, const Partial& other) const {
    const int64_t width = a_.value_floats();
    for (int64_t r = 0; r < count_; ++r) {
      const float top = max(into.tops[r], other.tops[r]);
      const F32 own = weight(splat(into.tops[r] - top)), its = weight(splat(other.tops[r] - top));
      into.tops[r] = top;
      into.totals[r] = into.totals[r] * own[0] + other.totals[r] * its[0];
      for (int64_t i = r * width; i < (r + 1) * width; i += kLanes)
        store(into.sums + i,
              mul_add(load<F32>(into.sums + i), own, load<F32>(other.sums + i) * its));
    }
  }

  void attend_whole(int64_t chunks) {
    const Partial whole(a_, partials_), next(a_, partials_ + Partial::floats(a_));
    read_queries();
    attend(0, whole);
    for (int64_t chunk = 1; chunk < chunks; ++chunk) {
      attend(chunk, next);
      merge(whole, next);
    }
    finish(whole);
  }

  void finish(const Partial& whole) {
    bool sound = true;
    for (int64_t r = 0; r < count_; ++r)
      sound &= write_result(a_, rows_[r], whole.sums + r * a_.value_floats(), whole.tops[r],
                            whole.totals[r]) &&
               !mask_.may_need_hidden(spans_[r], whole.tops[r]);
    if (sound) return;
    if (count_ == 1) return attend_exactly(unit(), mask_, rows_[0], spans_[0], entries_);
    // NaN in a key that only another row sees must not send this one the exact way.
    for (int64_t r = first_, end = first_ + count_; r < end; ++r) attend_whole(select(unit(), r, 1));
  }

 private:
  static bool in_place(const Entries& entries) { return entries.width % kLanes == 0; }

  // For many rows, once and not for each set of them. That changes no bit, unless there are scales.
  bool widens(const Entries& entries) const {
    return count_ > 4 * kRowsAtOnce && entries.type != Stored::kFloat32 && !entries.scales;
  }

  Unit unit() const { return {a_, unit_}; }

  int64_t select(const Unit& unit, int64_t first, int64_t count) {
    const int64_t known = std::exchange(count_, count);
    int64_t chunks = 1;
    unit_ = unit.index, first_ = first, needed_ = {a_.keys, 0};
    Row row = unit.row(first);
    for (int64_t r = 0; r < count; ++r, row = unit.after(row)) {
      const char* const data = mask_.row_data(row);
      // Heads mostly share their mask, which is then scanned once.
      if (r && data == scanned_[r - 1]) spans_[r] = spans_[r - 1];
      else if (r >= known || data != scanned_[r]) spans_[r] = mask_.scan(data);
      scanned_[r] = data;
      rows_[r] = row;
      const Range keys = {spans_[r].begin, mask_.end_of(spans_[r], row)};
      needed_ = covering(needed_, keys);
      chunks = max(chunks, ceil_div(keys.end - keys.begin / kBlock * kBlock, kChunk));
    }
    next_keys_ = Unit{a_, min(unit_ + 1, a_.units() - 1)}.keys().address(needed_.begin);
    return chunks;
  }

  bool needs_any(Range block) const {
    for (int64_t r = 0; r < count_; ++r) {
      const int64_t begin = max(block.begin, seen_[r].begin), end = min(block.end, seen_[r].end);
      if (begin < end && (spans_[r].kind != Span::kMixed || mask_.shows_any(scanned_[r], begin, end)))
        return true;
    }
    return false;
  }

  static void read_scales(const Entries& entries, int64_t first, int64_t count, float* to) {
    if (!entries.scales) return;
    store(to + (count - 1) / kLanes * kLanes, F32{});
    const float* const from = entries.scales + first * entries.scale_stride;
    if (entries.scale_stride == 1) std::copy_n(from, count, to);
    else
      for (int64_t j = 0; j < count; ++j) to[j] = from[j * entries.scale_stride];
  }

  // Calls `body` on a block of entries for each set of rows that fits the registers.
  FXLATHE_INLINE void for_rows(const Entries& entries, int64_t first, int64_t count,
                               auto&& body) const {
    Entries block = {entries.type, entries.address(first), entries.stride, entries.width};
    if (!in_place(entries) || widens(entries)) {
      entries.read(first, count, entries_);
      block = {Stored::kFloat32, entries_, round_up(entries.width, kLanes), entries.width};
    }
    with_type(block.type, block.data, [&](auto* from) {
      for (int64_t r = 0; r < count_; r += kRowsAtOnce)
        with_count<kRowsAtOnce>(count_ - r, [&](auto rows) { body(rows, r, from, block.stride); });
    });
  }

  // Turns a block's scores into weights, and notes how much the earlier blocks' sums decay.
  void soften(int64_t first, int64_t count, float* tops, bool scale_keys, bool scale_values) {
    float* const all_scores = scores_;
    for (int64_t r = 0; r < count_; ++r) {
      float* const scores = all_scores + r * kBlock;
      const bool masked = spans_[r].kind != Span::kPlain;
      const bool adjust = masked || a_.bias.data || a_.softcap;
      const int32_t begin = min(seen_[r].begin - first, count), end = min(seen_[r].end - first, count);
      F32 top = splat(tops[r]);
      for (int32_t j = 0; j < count; j += kLanes) {
        F32 x = load<F32>(scores + j);
        if (scale_keys) x *= load<F32>(key_scales_ + j);
        if (adjust) x = adjusted(a_, mask_, masked, rows_[r], first + j, count - j, x);
        if (j < begin) x = iota() + j < begin ? splat(kNever) : x;
        if (j + kLanes > end) x = iota() + j < end ? x : splat(kNever);
        store(scores + j, x);
        top = max(x, top);
      }
      raised_[r] = reduce_max(top);
    }
    // A second loop, so that the rows' long chains of dependent steps overlap.
    for (int64_t r = 0; r < count_; ++r) {
      float* const scores = all_scores + r * kBlock;
      const F32 top = splat(raised_[r]), decay = weight(tops[r] - top);
      F32 total = totals_[r] * decay;
      for (int64_t j = 0; j < count; j += kLanes) {
        const F32 share = weight(load<F32>(scores + j) - top);
        total += share;
        store(scores + j, scale_values ? share * load<F32>(value_scales_ + j) : share);
      }
      tops[r] = top[0];
      totals_[r] = total;
      decays_[r] = decay[0];
    }
  }

  const Args& a_;
  Arena& own_;
  const Mask mask_{a_};
  float* const queries_ = own_.take(band_rows(a_) * a_.key_floats());
  float* const scores_ = own_.take(band_rows(a_) * kBlock);
  float* const entries_ = own_.take(kBlock * a_.widest());
  float* const partials_ = own_.take(2 * Partial::floats(a_));
  int64_t unit_, first_, count_ = 0;
  Range needed_;
  const char *next_keys_, *scanned_[kBandRows];
  Row rows_[kBandRows];
  Span spans_[kBandRows];
  Range seen_[kBandRows];  // Of the chunk.
  F32 totals_[kBandRows];
  float raised_[kBandRows], decays_[kBandRows];
  alignas(kCacheLine) float key_scales_[kBlock], value_scales_[kBlock];
};

// The fewest parts per band that keep most threads busy.
inline int64_t parts_for(int64_t bands, int64_t chunks, int threads) {
  int64_t parts = 1;
  while (parts < chunks &&
         bands * parts * (kEnoughItems + 1) < round_up(bands * parts, threads) * kEnoughItems)
    ++parts;
  return parts;
}

inline Needs needs(const Args& a, bool parallel, int threads) {
  Arena own{nullptr};
  Worker(a, own);
  const int64_t bands = a.units() * bands_per_unit(a);
  const bool may_split = bands < kEnoughItems * (threads - 1);
  return {parallel, own.used, may_split * bands * ceil_div(a.keys, kChunk) * 4 * Partial::floats(a)};
}

inline void run(const Args& a, Team& team) {
  Arena own{team.own};
  Worker worker(a, own);
  const int64_t bands = a.units() * bands_per_unit(a), most_chunks = ceil_div(a.keys, kChunk);
  const int64_t parts = parts_for(bands, most_chunks, team.size);
  if (parts == 1)
    return team.for_each(bands, [&](int64_t band) { worker.attend_whole(worker.select(band)); });
  const auto partial = [&](int64_t band, int64_t chunk) {
    return Partial(a, as<float>(team.scratch) + (band * most_chunks + chunk) * Partial::floats(a));
  };
  team.for_each(bands * parts, [&](int64_t item) {
    const int64_t band = item / parts, part = item % parts, chunks = worker.select(band);
    worker.read_queries();
    for (int64_t chunk = chunks * part / parts; chunk < chunks * (part + 1) / parts; ++chunk)
      worker.attend(chunk, partial(band, chunk));
  });
  team.for_each(bands, [&](int64_t band) {
    for (int64_t chunk = 1, chunks = worker.select(band); chunk < chunks; ++chunk)
      worker.merge(partial(band, 0), partial(band, chunk));
    worker.finish(partial(band, 0));
  });
}

}  // namespace fxlathe::FXLATHE_ISA::attention::decode
