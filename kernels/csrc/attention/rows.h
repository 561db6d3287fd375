// Work on single rows: reading queries and cache entries, writing results, and exact attention.
#pragma once

#include "mask.h"
#include "rows/walsh.h"

namespace fxlathe::FXLATHE_ISA::attention {

// Writes `count` elements as floats times `factor`, and zeros up to the next whole vector.
template <class T>
FXLATHE_INLINE void widen(const T* from, int64_t count, float factor, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats(from + i) * factor);
  if (i < count) store(to + i, load_floats(from + i, count - i) * factor);
}

// The scaled queries, padded to whole vectors, and rotated as the keys of an int8 cache are.
inline void read_queries(const Args& a, const Row* rows, int64_t count, float* to) {
  const int64_t width = a.key_dim, padded = a.key_floats();
  const int64_t block = a.cache_type == Stored::kInt8 ? width & -width : 1;
  const float factor = block > 1 ? a.scale / __builtin_sqrt(double(block)) : a.scale;
  const Strides strides = a.q_strides;
  with_type(a.type, a.q, [&](auto* q) {
    for (int64_t r = 0; r < count; ++r)
      widen(q + rows[r].in(strides), width, factor, to + r * padded);
  });
  for (int64_t r = 0; block > 1 && r < count; ++r) walsh(to + r * padded, padded, block);
}

// Writes sums / total, or zeros for a row without keys. False if any result is not finite.
inline bool write_result(const Args& a, Row row, const float* sums, float total) {
  const float factor = total == 0 ? 0 : 1 / total;
  const int64_t width = a.value_dim;
  F32 zero_if_finite = {};
  with_type(a.type, a.out, [&](auto* out) {
    out += row.in(a.out_strides);
    for (int64_t i = 0; i < width; i += kLanes) {
      const F32 result = load<F32>(sums + i) * factor;
      zero_if_finite += result - result;
      store_floats(out + i, result, width - i);
    }
  });
  return !any_bit((U32)zero_if_finite);
}

// The keys or the values of one unit.
struct Entries {
  Stored type;
  const void* data;
  int64_t first, stride, width;
  const float* scales;
  int64_t scale_stride;

  static Entries keys(const Args& a, const Unit& unit) {
    return of(a, unit, a.k, a.k_strides, a.key_dim, a.k_scales, a.k_scale_strides);
  }

  static Entries values(const Args& a, const Unit& unit) {
    return of(a, unit, a.v, a.v_strides, a.value_dim, a.v_scales, a.v_scale_strides);
  }

  static Entries of(const Args& a, const Unit& unit, const void* data, const Strides& strides,
                    int64_t width, const float* scales, const Strides& scale_strides) {
    return {a.cache_type, data, unit.start(strides), strides.position, width,
            scales ? scales + unit.start(scale_strides) : nullptr, scale_strides.position};
  }

  const char* address(int64_t position) const {
    return static_cast<const char*>(data) + (first + position * stride) * size_of(type);
  }

  // Copies `count` of them as floats, each padded to whole vectors.
  void read(int64_t begin, int64_t count, float* to) const {
    const Entries e = *this;  // A local copy, which the stores cannot alias.
    with_stored(type, data, [&](auto* from) {
      for (int64_t j = begin; j < begin + count; ++j, to += round_up(e.width, kLanes))
        widen(from + e.first + j * e.stride, e.width, e.scales ? e.scales[j * e.scale_stride] : 1,
              to);
    });
  }
};

// Up to kLanes elements of a mask or a bias, as floats.
inline F32 read_elements(Stored type, const void* data, int64_t offset, int64_t count) {
  F32 elements;
  with_stored(type, data, [&](auto* from) { elements = load_floats(from + offset, count); });
  return elements;
}

// Soft cap, bias and mask for the scores of `count` keys from `key` on, at most kLanes.
FXLATHE_INLINE F32 adjusted(const Args& a, const Mask& mask, bool masked, Row row, int64_t key,
                            int64_t count, F32 scores) {
  if (a.softcap) scores = soft_capped(scores, a.softcap);
  if (a.bias) scores += read_elements(a.bias_type, a.bias, row.in(a.bias_strides) + key, count);
  if (!masked) return scores;
  return mask.apply(scores,
                    read_elements(a.mask_type, a.mask, row.in(a.mask_strides) + key, count));
}

// Attention for one row, a key at a time. The fast paths leave two rare cases to it: a result that
// is not finite, perhaps only because a hidden slot among the shown ones holds NaN, and a row whose
// own scores are as low as those of its hidden keys.
class ExactRow {
 public:
  ExactRow(const Args& a, Arena& arena)
      : query_(arena.take<float>(a.key_floats())),
        entry_(arena.take<float>(std::max(a.key_floats(), a.value_floats()))),
        sums_(arena.take<float>(a.value_floats())) {}

  void attend(const Args& a, const Mask& mask, const Unit& unit, Row row, Span span) const {
    read_queries(a, &row, 1, query_);
    if (mask.may_need_hidden(span, attend_span(a, mask, unit, row, span)))
      attend_span(a, mask, unit, row, {0, int32_t(a.keys), Span::kAll});
  }

 private:
  // What is not finite in a hidden slot reads as zero, as in a cache that was cleared.
  void read(const Entries& entries, int64_t key, bool hidden) const {
    entries.read(key, 1, entry_);
    for (int64_t i = 0; hidden && i < entries.width; i += kLanes) {
      const F32 x = load<F32>(entry_ + i);
      store(entry_ + i, x - x == 0.f ? x : F32{});
    }
  }

  // Returns the highest score.
  float attend_span(const Args& a, const Mask& mask, const Unit& unit, Row row, Span span) const {
    const Entries keys = Entries::keys(a, unit), values = Entries::values(a, unit);
    std::fill_n(sums_, a.value_floats(), 0.f);
    float top = kLowest, total = 0;
    for (int64_t key = span.begin; key < mask.end_of(span, row); ++key) {
      const bool hidden = a.mask && mask.hides(mask.row_data(row), key);
      if (hidden && span.kind != Span::kAll) continue;
      read(keys, key, hidden);
      F32 products = {};
      for (int64_t i = 0; i < a.key_dim; i += kLanes)
        products = mul_add(load<F32>(query_ + i), load<F32>(entry_ + i), products);
      const float score = adjusted(a, mask, a.mask, row, key, 1, splat(reduce_sum(products)))[0];
      if (score == kNever) continue;
      const float raised = max(score, top);
      const F32 decay = weight(splat(top - raised)), share = weight(splat(score - raised));
      top = raised;
      total = total * decay[0] + share[0];
      read(values, key, hidden);
      for (int64_t i = 0; i < a.value_dim; i += kLanes)
        store(sums_ + i, mul_add(load<F32>(entry_ + i), share, load<F32>(sums_ + i) * decay));
    }
    write_result(a, row, sums_, total);
    return top;
  }

  float *query_, *entry_, *sums_;
};

}  // namespace fxlathe::FXLATHE_ISA::attention
