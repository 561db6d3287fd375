// The attention kernel's arguments, and how its rows map onto them.
#pragma once

#include <algorithm>
#include <limits>

#include "isa/vec.h"

namespace fxlathe::FXLATHE_ISA::attention {

constexpr float kNever = -std::numeric_limits<float>::infinity();
constexpr float kLowest = std::numeric_limits<float>::lowest();

// A weight this far under its row's highest score, in nats, counts as zero.
constexpr float kNegligible = 64;

// Keys are scored this many at a time.
constexpr int64_t kBlock = 64;

// In elements. The last dimension is dense. Python passes these as an array.
struct Strides {
  int64_t batch, head, position;

  int64_t at(int64_t b, int64_t h, int64_t p) const { return b * batch + h * head + p * position; }
  void describe_fields(Describer& to) const { describe_struct(*this, to, nullptr, batch, head, position); }
};

struct Args {
  void* out;
  const void *q, *k, *v;
  const void *mask, *bias;           // Either may be null.
  const float *k_scales, *v_scales;  // One per position of an int8 cache, else null.
  Strides out_strides, q_strides, k_strides, v_strides;
  Strides mask_strides, bias_strides, k_scale_strides, v_scale_strides;
  int64_t batch, heads, kv_heads, queries, keys, key_dim, value_dim;
  int64_t diagonal;  // Query i sees no key after i + diagonal.
  DType type;        // Of q and out.
  Stored cache_type, mask_type, bias_type;
  int64_t true_hides;  // Of a bool mask.
  double scale, softcap, fill;
  FXLATHE_FIELDS(out, q, k, v, mask, bias, k_scales, v_scales, out_strides, q_strides, k_strides,
                 v_strides, mask_strides, bias_strides, k_scale_strides, v_scale_strides, batch,
                 heads, kv_heads, queries, keys, key_dim, value_dim, diagonal, type, cache_type,
                 mask_type, bias_type, true_hides, scale, softcap, fill)

  int64_t group() const { return heads / kv_heads; }
  int64_t rows() const { return group() * queries; }
  int64_t units() const { return batch * kv_heads; }
  int64_t key_floats() const { return round_up(key_dim, kLanes); }
  int64_t value_floats() const { return round_up(value_dim, kLanes); }
};

// One query of one head.
struct Row {
  int64_t batch, head, position;

  int64_t in(const Strides& strides) const { return strides.at(batch, head, position); }
};

// One KV head of one batch entry. Its rows are its query heads at position 0, then at 1, and so on.
struct Unit {
  int64_t batch, kv_head, group;

  Unit(const Args& a, int64_t index)
      : batch(index / a.kv_heads), kv_head(index % a.kv_heads), group(a.group()) {}

  Row row(int64_t index) const { return {batch, kv_head * group + index % group, index / group}; }

  Row after(Row row) const {
    if (++row.head < (kv_head + 1) * group) return row;
    return {batch, kv_head * group, row.position + 1};
  }

  int64_t start(const Strides& strides) const { return strides.at(batch, kv_head, 0); }
};

template <class Body>
FXLATHE_INLINE void with_stored(Stored type, const void* data, Body&& body) {
  if (type > Stored::kFloat16) body(static_cast<const int8_t*>(data));
  else with_type(DType(type), data, body);
}

// Hands out aligned pieces of the scratch memory. Without memory it only adds up their sizes.
class Arena {
 public:
  explicit Arena(char* memory = nullptr) : memory_(memory) {}

  template <class T>
  T* take(int64_t count) {
    T* const piece = memory_ ? reinterpret_cast<T*>(memory_ + used_) : nullptr;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return piece;
  }

  // The piece of thread `rank`, among `threads` of the same size. Each starts a page of its own,
  // or one core's prefetcher would keep taking lines that its neighbour is writing.
  template <class Space>
  Space take_own(const Args& a, int rank, int threads) {
    constexpr int64_t kPage = 4096;
    Arena sized;
    Space(a, sized);
    const int64_t each = round_up(sized.used(), kPage) + kPage;
    char* const all = take<char>(each * threads);
    Arena own(all ? all + each * rank : nullptr);
    return Space(a, own);
  }

  int64_t used() const { return used_; }

 private:
  char* memory_;
  int64_t used_ = 0;
};

}  // namespace fxlathe::FXLATHE_ISA::attention
