// Reads from a mask's data which keys a row needs, so that the others are never touched.
//
// A key is hidden if the mask gives it a score too low to matter beside any ordinary one. Such a
// score may be finite, and then it does matter in a row that has nothing better: see `Span::kAll`
// and `Mask::may_need_hidden`.
#pragma once

#include "lanes.h"

namespace fxlathe::FXLATHE_ISA::attention {

// The keys of one row, from its first shown one to its last.
struct Span {
  enum Kind : int32_t {
    kPlain,  // All of them are shown with their scores unchanged, so the mask is not read again.
    kMixed,
    kAll,  // The row's hidden keys count, too.
  };
  int32_t begin, end;
  Kind kind;
};

// How many of `bytes` bytes repeat `pattern`, going forward from `edge` or backward from it.
template <bool kForward>
int64_t repeated_bytes(const char* edge, int64_t bytes, uint32_t pattern) {
  int64_t done = 0;
  const auto next = [&](int64_t size) { return kForward ? edge + done : edge - done - size; };
  for (; done + 8 * kVectorBytes <= bytes; done += 8 * kVectorBytes) {
    U32 differing[2] = {};
    FXLATHE_UNROLL for (int i = 0; i < 8; ++i)
      differing[i & 1] |= load<U32>(next(8 * kVectorBytes) + i * kVectorBytes) ^ pattern;
    if (any_bit(differing[0] | differing[1])) break;
  }
  while (done + kVectorBytes <= bytes && !any_bit(load<U32>(next(kVectorBytes)) ^ pattern))
    done += kVectorBytes;
  while (done + 8 <= bytes && load<uint64_t>(next(8)) == pattern * 0x100000001u) done += 8;
  while (done < bytes &&
         uint8_t(*next(1)) == uint8_t(pattern >> 8 * ((kForward ? done : ~done) & 3)))
    ++done;
  return done;
}

class Mask {
 public:
  explicit Mask(const Args& a) : a_(a) {}

  // Null without a mask.
  const char* row_data(Row row) const {
    return as<char>(a_.mask.data) + start_of(a_.mask, row) * size_;
  }

  bool hides(const char* row, int64_t key) const {
    return boolean_ ? (row[key] != 0) == bool(a_.true_hides) : addend(row, key) <= hidden_;
  }

  bool shows_any(const char* row, int64_t begin, int64_t end) const {
    while (begin < end && hides(row, begin)) begin += repeats<true>(row, begin, end - begin);
    return begin < end;
  }

  Span scan(const char* row) const {
    const int32_t keys = a_.keys;
    if (!row) return {0, keys, Span::kPlain};
    // With so mild a fill most rows would need their hidden keys after all.
    if (boolean_ && !(a_.fill < -1000)) return {0, keys, Span::kAll};
    int32_t begin = 0, end = keys;
    bool finite = false;
    while (end > 0 && hides(row, end - 1)) {
      finite |= (boolean_ ? float(a_.fill) : addend(row, end - 1)) > kNever;
      end -= repeats<false>(row, end - 1, end);
    }
    if (end == 0) return finite ? Span{0, keys, Span::kAll} : Span{0, 0, Span::kPlain};
    while (hides(row, begin)) begin += repeats<true>(row, begin, end - begin);
    const bool plain = (boolean_ || addend(row, begin) == 0) &&
                       repeats<true>(row, begin, end - begin) == end - begin;
    return {begin, end, plain ? Span::kPlain : Span::kMixed};
  }

  // Where a row's keys end once the causal limit is applied, which may be before they begin.
  int32_t end_of(Span span, Row row) const {
    return std::clamp<int64_t>(row.position + a_.diagonal + 1, 0, span.end);
  }

  // Whether a row whose highest score is `top` may have been wrong to leave out its hidden keys.
  bool may_need_hidden(Span span, float top) const {
    return top <= floor_ && span.kind != Span::kAll && span.begin < span.end;
  }

  FXLATHE_INLINE I32 is_low(F32 tops) const { return tops <= floor_; }

  // The masked scores, given the mask's elements as floats.
  FXLATHE_INLINE F32 apply(F32 scores, F32 elements) const {
    if (!boolean_) return scores + elements;
    const F32 fill = splat(float(a_.fill));
    if (a_.true_hides) return elements != 0.f ? fill : scores;
    return elements != 0.f ? scores : fill;
  }

 private:
  uint32_t pattern(const char* row, int64_t key) const {
    if (size_ == 1) return uint8_t(row[key]) * 0x01010101u;
    return size_ == 2 ? load<uint16_t>(row + 2 * key) * 0x10001u : load<uint32_t>(row + 4 * key);
  }

  float addend(const char* row, int64_t key) const {
    const U32 bits = pattern(row, key) - U32{};
    if (a_.mask.type == Stored::kFloat32) return ((F32)bits)[0];
    if (a_.mask.type == Stored::kBfloat16) return ((F32)(bits << 16))[0];
    return load_floats(as<F16>(&bits))[0];
  }

  // How many elements in a row, from `key` on and at most `most`, have the bits of that one.
  // Masks are made of long runs, and comparing bits finds them for every type alike.
  template <bool kForward>
  int64_t repeats(const char* row, int64_t key, int64_t most) const {
    const char* const edge = row + (key + !kForward) * size_;
    return repeated_bytes<kForward>(edge, most * size_, pattern(row, key)) >> (size_ / 2);
  }

  const Args& a_;
  const bool boolean_ = a_.mask.type == Stored::kBool;
  const int64_t size_ = size_of(a_.mask.type);
  // Half precision cannot go lower than this.
  const float hidden_ = a_.mask.type == Stored::kFloat16 ? -65504.f : -5e8f;
  const float floor_ = !a_.mask.data ? kNever : boolean_ ? float(a_.fill) + kNegligible : hidden_ / 2;
};

}  // namespace fxlathe::FXLATHE_ISA::attention
