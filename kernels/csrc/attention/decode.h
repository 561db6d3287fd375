// Attention for a few rows per KV head. Vectors run along the head's dimension, so the cache is
// read once, in place and in its own type. Long rows are split between threads and merged.
#pragma once

#include "decode_products.h"
#include "rows.h"

namespace fxlathe::FXLATHE_ISA::attention::decode {

constexpr int64_t kMostRows = kLanes >= 16 ? 24 : 16;

// Rows that share each load from the cache. Each takes four accumulators.
constexpr int kRowsAtOnce = kRegisters >= 32 ? 4 : 3;

// Merging parts costs a phase, which this many multiply-adds per unit repay.
constexpr int64_t kWorthSplitting = 1 << 16;

// With this many items per thread, their number no longer has to divide evenly.
constexpr int64_t kEnoughItems = 6;

// A unit's online softmax over some of its keys.
struct Partial {
  float *tops, *totals, *sums;

  static int64_t floats(const Args& a) { return round_up(a.rows() * (2 + a.value_floats()), 32); }

  Partial(const Args& a, float* memory)
      : tops(memory + a.rows() * a.value_floats()), totals(tops + a.rows()), sums(memory) {}
};

class Worker {
 public:
  Worker(const Args& a, Arena& own) : a_(a), own_(own) {}

  // Moves to a unit, and returns the keys that any of its rows needs.
  Range select(const Unit& unit) {
    Range needed = {a_.keys, 0};
    Row row = {unit.batch, unit.kv_head * unit.group, 0};
    for (int64_t r = 0; r < count_; ++r, row = unit.after(row)) {
      const char* const data = mask_.row_data(row);
      // Heads mostly share their mask, which is then scanned once.
      if (r && data == scanned_[r - 1]) spans_[r] = spans_[r - 1];
      else if (!data || data != scanned_[r]) spans_[r] = mask_.scan(data);
      scanned_[r] = data;
      rows_[r] = row;
      const int64_t begin = spans_[r].begin, end = mask_.end_of(spans_[r], row);
      if (begin < end) needed = {min(needed.begin, begin), max(needed.end, end)};
    }
    return needed.begin < needed.end ? needed : Range{0, 0};
  }

  void attend(const Unit& unit, Range range, const Partial& partial, const char* next_keys) {
    const int64_t key_floats = a_.key_floats(), value_floats = a_.value_floats();
    const Entries keys = unit.keys(), values = unit.values();
    const bool dense = keys.stride == keys.width && values.stride == values.width;
    const int slowdown =
        dense ? 63 - __builtin_clzll(ceil_div(count_, kRowsAtOnce)) : Ahead::kStill;
    read_queries(a_, rows_, count_, queries_);
    for (int64_t r = 0; r < count_; ++r) {
      partial.tops[r] = kLowest;
      totals_[r] = F32{};
    }
    std::fill_n(partial.sums, count_ * value_floats, 0.f);
    for (int64_t first = range.begin; first < range.end; first += kBlock) {
      const int64_t count = min(kBlock, range.end - first);
      if (!needs_any(first, first + count)) continue;
      Ahead ahead = {values.address(first), slowdown};
      for_rows(keys, first, count, [&](auto rows, int64_t r, auto* from, int64_t stride) {
        score<rows>(queries_ + r * key_floats, from, stride, key_floats, count,
                    scores_ + r * kBlock, ahead);
      });
      read_scales(values, first, count, value_scales_);
      read_scales(keys, first, count, key_scales_);
      soften(first, count, partial.tops, in_place(keys) && keys.scales,
             in_place(values) && values.scales);
      ahead.at = first + count < range.end ? keys.address(first + count) : next_keys;
      for_rows(values, first, count, [&](auto rows, int64_t r, auto* from, int64_t stride) {
        mix<rows>(scores_ + r * kBlock, from, stride, value_floats, count, decays_ + r,
                  partial.sums + r * value_floats, ahead);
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

  void finish(const Unit& unit, const Partial& whole) const {
    for (int64_t r = 0; r < count_; ++r)
      if (!write_result(a_, rows_[r], whole.sums + r * a_.value_floats(), whole.tops[r],
                        whole.totals[r]) ||
          mask_.may_need_hidden(spans_[r], whole.tops[r]))
        attend_exactly(unit, mask_, rows_[r], spans_[r], entries_);
  }

 private:
  static bool in_place(const Entries& entries) { return entries.width % kLanes == 0; }

  bool needs_any(int64_t begin, int64_t end) const {
    for (int64_t r = 0; r < count_; ++r)
      if (spans_[r].kind != Span::kMixed || mask_.shows_any(scanned_[r], begin, end)) return true;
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
    if (!in_place(entries)) {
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
      const int32_t begin = spans_[r].begin - first;
      const int32_t end = std::min<int64_t>(mask_.end_of(spans_[r], rows_[r]) - first, count);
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
  const int64_t count_ = a_.rows();
  float* const queries_ = own_.take(count_ * a_.key_floats());
  float* const scores_ = own_.take(count_ * kBlock);
  float* const entries_ = own_.take(kBlock * a_.widest());
  const char* scanned_[kMostRows] = {};
  Row rows_[kMostRows];
  Span spans_[kMostRows];
  F32 totals_[kMostRows];
  float raised_[kMostRows], decays_[kMostRows];
  alignas(kCacheLine) float key_scales_[kBlock], value_scales_[kBlock];
};

// The fewest parts per unit that keep most threads busy. Every thread reaches the same answer.
inline int64_t parts_for(const Args& a, Worker& worker, int threads) {
  const int64_t units = a.units();
  int64_t parts = 1;
  while (units * parts * (kEnoughItems + 1) < round_up(units * parts, threads) * kEnoughItems)
    ++parts;
  if (parts == 1) return 1;
  int64_t longest = 0;
  for (int64_t entry = 0; entry < a.batch; ++entry) {
    const Range range = worker.select({a, entry * a.kv_heads});
    longest = max(longest, range.end - range.begin);
  }
  const int64_t work = longest * a.rows() * (a.key_dim + a.value_dim);
  return min(parts, 1 + work / kWorthSplitting);
}

inline Needs needs(const Args& a, bool parallel, int threads) {
  Arena own{nullptr};
  Worker(a, own);
  // Whenever `parts_for` splits, it makes fewer than twice kEnoughItems per thread.
  const int64_t partial = 4 * Partial::floats(a);
  const bool may_split = double(a.keys) * a.rows() * (a.key_dim + a.value_dim) >= kWorthSplitting;
  return {parallel || may_split, own.used + partial, 2 * kEnoughItems * threads * partial};
}

inline void run(const Args& a, Team& team) {
  Arena own{team.own};
  Worker worker(a, own);
  float* const unshared = own.take(Partial::floats(a));
  const int64_t parts = parts_for(a, worker, team.size);
  const auto partial = [&](int64_t item) {
    return Partial(a, parts == 1 ? unshared : as<float>(team.scratch) + item * Partial::floats(a));
  };
  const int64_t items = a.units() * parts;
  const auto attend = [&](int64_t item) {
    const Unit unit{a, item / parts}, likely_next{a, min(item + 1, items - 1) / parts};
    const Range all = worker.select(unit);
    const int64_t each = round_up(ceil_div(all.end - all.begin, parts), kLanes);
    const int64_t begin = all.begin + item % parts * each;
    worker.attend(unit, {begin, min(begin + each, all.end)}, partial(item),
                  likely_next.keys().address(begin));
    if (parts == 1) worker.finish(unit, partial(item));
  };
  team.for_each(items, attend);
  if (parts == 1) return;
  team.for_each(a.units(), [&](int64_t index) {
    const Unit unit{a, index};
    worker.select(unit);
    for (int64_t part = 1; part < parts; ++part)
      worker.merge(partial(index * parts), partial(index * parts + part));
    worker.finish(unit, partial(index * parts));
  });
}

}  // namespace fxlathe::FXLATHE_ISA::attention::decode
