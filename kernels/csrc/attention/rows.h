// Work on single rows: reading queries, writing results, and exact attention.
#pragma once

#include "mask.h"
#include "rows/walsh.h"

namespace fxlathe::FXLATHE_ISA::attention {

// The scaled queries, padded to whole vectors, and rotated as the keys of an int8 cache are.
inline void read_queries(const Args& a, const Row* rows, int64_t count, float* to) {
  const int64_t width = a.key_dim, padded = a.key_floats();
  const int64_t block = a.k.type == Stored::kInt8 ? width & -width : 1;
  const float factor = block > 1 ? a.scale / __builtin_sqrt(double(block)) : a.scale;
  with_type(a.q.type, a.q.data, [&, q = a.q](auto* data) {
    for (int64_t r = 0; r < count; ++r)
      widen(data + start_of(q, rows[r]), width, factor, to + r * padded);
  });
  for (int64_t r = 0; block > 1 && r < count; ++r) walsh(to + r * padded, padded, block);
}

// What a row's sink adds to the total of its weights, which are relative to the score `top`.
inline float sink_weight(const Args& a, Row row, float top) {
  if (!a.sinks.data) return 0;
  const F32 lead = load_as(a.sinks.type, a.sinks.data, start_of(a.sinks, row), 1) - top;
  return lead[0] > kNegligible ? -kNever : exp(lead)[0];
}

// Writes sums / total, or zeros for a row without keys. False if any result is not finite.
inline bool write_result(const Args& a, Row row, const float* sums, float top, float total) {
  total += sink_weight(a, row, top);
  const float factor = total == 0 ? 0 : 1 / total;
  const int64_t width = a.value_dim;
  F32 zero_if_finite = {};
  with_type(a.out.type, a.out.data, [&](auto* out) {
    out += start_of(a.out, row);
    for (int64_t i = 0; i < width; i += kLanes) {
      const F32 result = load<F32>(sums + i) * factor;
      zero_if_finite += result - result;
      store_floats(out + i, result, width - i);
    }
  });
  return !any_bit((U32)zero_if_finite);
}

// Up to kLanes elements of a mask or a bias, as floats.
inline F32 read_elements(const Operand& x, Row row, int64_t key, int64_t count) {
  return load_as(x.type, x.data, start_of(x, row) + key, count);
}

// Soft cap, bias and mask for the scores of `count` keys from `key` on, at most kLanes.
FXLATHE_INLINE F32 adjusted(const Args& a, const Mask& mask, bool masked, Row row, int64_t key,
                            int64_t count, F32 scores) {
  if (a.softcap) scores = soft_capped(scores, a.softcap);
  if (a.bias.data) scores += read_elements(a.bias, row, key, count);
  return masked ? mask.apply(scores, read_elements(a.mask, row, key, count)) : scores;
}

// Attention for one row, a key at a time. The fast paths leave two rare cases to it: a result that
// is not finite, perhaps only because a hidden slot among the shown ones holds NaN, and a row whose
// own scores are as low as those of its hidden keys. `query` is memory for three of the widest rows.
inline void attend_exactly(const Unit& unit, const Mask& mask, Row row, Span span, float* query) {
  const Args& a = unit.a;
  float *const entry = query + a.widest(), *const sums = entry + a.widest();
  read_queries(a, &row, 1, query);
  std::fill_n(sums, a.value_floats(), 0.f);
  float top = kLowest, total = 0;
  for (int64_t key = span.begin; key < mask.end_of(span, row); ++key) {
    const bool hidden = a.mask.data && mask.hides(mask.row_data(row), key);
    if (hidden && span.kind != Span::kAll) continue;
    // What is not finite in a hidden slot reads as zero, as in a cache that was cleared.
    const auto part = [&](int64_t i) {
      const F32 x = load<F32>(entry + i);
      return !hidden ? x : x - x == 0.f ? x : F32{};
    };
    unit.keys().read(key, 1, entry);
    F32 products = {};
    for (int64_t i = 0; i < a.key_dim; i += kLanes)
      products = mul_add(load<F32>(query + i), part(i), products);
    const float score = adjusted(a, mask, a.mask.data, row, key, 1, splat(reduce_sum(products)))[0];
    if (score == kNever) continue;
    const float raised = max(score, top);
    const F32 decay = weight(splat(top - raised)), share = weight(splat(score - raised));
    top = raised;
    total = total * decay[0] + share[0];
    unit.values().read(key, 1, entry);
    for (int64_t i = 0; i < a.value_dim; i += kLanes)
      store(sums + i, mul_add(part(i), share, load<F32>(sums + i) * decay));
  }
  if (!mask.may_need_hidden(span, top)) write_result(a, row, sums, top, total);
  else attend_exactly(unit, mask, row, {0, int32_t(a.keys), Span::kAll}, query);
}

}  // namespace fxlathe::FXLATHE_ISA::attention
