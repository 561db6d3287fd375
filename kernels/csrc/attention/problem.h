// The attention kernel's arguments, and how its rows map onto them.
#pragma once

#include <limits>

#include "rows/strided.h"

namespace fxlathe::FXLATHE_ISA::attention {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// A weight this far under its row's highest score, in nats, counts as zero.
constexpr float kNegligible = 64;

// Keys are scored this many at a time.
constexpr int64_t kBlock = 64;

using Operand = Strided<const void, Stored>;

struct Args {
  Strided<void> out;
  Strided<const void> q;
  Operand k, v, mask, bias, sinks;          // The last three may be null.
  Strided<const float> k_scales, v_scales;  // One per position of an int8 cache, else null.
  int64_t batch, heads, kv_heads, queries, keys, key_dim, value_dim;
  int64_t diagonal;    // Query i sees no key after i + diagonal.
  int64_t true_hides;  // Of a bool mask.
  int64_t coarse;      // Whether the precision of float16 will do.
  int64_t alike;       // Whether each of any number of queries has to get the bits that it gets alone.
  double scale, softcap, fill;
  FXLATHE_FIELDS(out, q, k, v, mask, bias, sinks, k_scales, v_scales, batch, heads, kv_heads, queries,
                 keys, key_dim, value_dim, diagonal, true_hides, coarse, alike, scale, softcap, fill)

  int64_t group() const { return heads / kv_heads; }
  int64_t rows() const { return group() * queries; }
  int64_t units() const { return batch * kv_heads; }
  int64_t key_floats() const { return round_up(key_dim, kLanes); }
  int64_t value_floats() const { return round_up(value_dim, kLanes); }
  int64_t widest() const { return max(key_floats(), value_floats()); }
};

// The least range that holds both. The second may be empty.
inline Range covering(Range a, Range b) {
  return b.begin < b.end ? Range{min(a.begin, b.begin), max(a.end, b.end)} : a;
}

// Writes `count` elements as floats times `factor`, and zeros up to the next whole vector.
FXLATHE_INLINE void widen(const auto* from, int64_t count, float factor, float* to) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(to + i, load_floats(from + i) * factor);
  if (i < count) store(to + i, load_floats(from + i, count - i) * factor);
}

// The keys or the values of one KV head.
struct Entries {
  Stored type;
  const void* data;
  int64_t stride, width;
  const float* scales = nullptr;
  int64_t scale_stride = 0;

  static Entries of(const Operand& x, const Strided<const float>& scales, int64_t width, Row first) {
    return {x.type, as<char>(x.data) + start_of(x, first) * size_of(x.type), x.strides[2], width,
            scales.data + start_of(scales, first), scales.strides[2]};
  }

  const char* address(int64_t key) const { return as<char>(data) + key * stride * size_of(type); }

  // Copies `count` of them as floats, each padded to whole vectors.
  void read(int64_t begin, int64_t count, float* to) const {
    const Entries e = *this;  // A local copy, which the stores cannot alias.
    with_type(type, data, [&](auto* from) {
      for (int64_t j = begin; j < begin + count; ++j, to += round_up(e.width, kLanes))
        widen(from + j * e.stride, e.width, e.scales ? e.scales[j * e.scale_stride] : 1, to);
    });
  }
};

// One KV head of one batch entry. Its rows are its query heads at position 0, then at 1, and so on.
struct Unit {
  const Args& a;
  const int64_t index, batch = index / a.kv_heads, kv_head = index % a.kv_heads, group = a.group();

  Entries keys() const { return Entries::of(a.k, a.k_scales, a.key_dim, {batch, kv_head, 0}); }
  Entries values() const { return Entries::of(a.v, a.v_scales, a.value_dim, {batch, kv_head, 0}); }
  Row row(int64_t r) const { return {batch, kv_head * group + r % group, r / group}; }

  Row after(Row row) const {
    if (++row.head < (kv_head + 1) * group) return row;
    return {batch, kv_head * group, row.position + 1};
  }
};

// Hands out aligned pieces of memory. Without any, it only adds up their sizes.
struct Arena {
  char* memory;
  int64_t used = 0;

  template <class T = float>
  T* take(int64_t count) {
    const int64_t first = std::exchange(used, used + round_up(count * sizeof(T), kCacheLine));
    return memory ? as<T>(memory + first) : nullptr;
  }
};

}  // namespace fxlathe::FXLATHE_ISA::attention
