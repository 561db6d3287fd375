// The integer products of a step of columns, for each kind of instruction that a CPU may have.
//
// A kind supplies:
//   kQuadsAtOnce, arrange(w)    how many quads of weights it takes together, and in what order
//   kRowsAtOnce                 how many rows; a tile's are rounded up, and the extra sums dropped
//   add(sums, x, weights)       adds a step; weights(q, v, w) gives vector v's, from quad q on
//   reorder(sums)               turns sums[row][vector] into the order that `add` keeps, and back
#pragma once

#include "formats.h"
#include "isa/dot.h"

namespace fxlathe::FXLATHE_ISA {

// A chunk of a row of input. The size is constant, so that one pointer serves all rows of a tile.
struct alignas(kLine) IntRow {
  static constexpr int kCols = 512;
  // For each span of columns, the sum that cancels the weights' centre. A span is a group, or in int8
  // the chunk.
  int32_t offsets[kCols / kStep];
  union {
    float step_scales[kCols / kStep];  // For a grid, which needs no marks.
    struct {
      float scale;
      // Bits for the spans and the quads in which `ShortSums` may overflow.
      uint32_t risky_spans;
      uint64_t risky_quads[kCols / 256];
    };
  };
  alignas(kLine) int8_t values[kCols];
};

// What a chunk is decoded to: one byte per weight, as the steps take it.
struct Bytes {
  static constexpr int kBits = 8;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) { return line(step, q); }

  template <class Steps, auto kQuadsOf>
  static FXLATHE_INLINE void write(const uint8_t* from, uint8_t* to) {
    U8 w[kQuads];
    FXLATHE_UNROLL for (int q = 0; q < kQuads; q += Steps::kQuadsAtOnce) kQuadsOf(from, q, w + q);
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q) store(to + q * kLine, w[q]);
  }
};

// Keeps a pointer's value from the optimiser, whose copies of what it points to would spill.
FXLATHE_INLINE void hide(auto*& pointer) { asm volatile("" : "+r"(pointer)); }

// The values of a later row, at the same columns.
FXLATHE_INLINE const int8_t* in_row(const int8_t* x, int m) { return x + m * sizeof(IntRow); }

struct Dots {
  static constexpr int kQuadsAtOnce = 1, kRowsAtOnce = 1;
  static FXLATHE_INLINE void arrange(auto&) {}
  static FXLATHE_INLINE void reorder(auto&) {}

  template <int kM, int kV>
  static FXLATHE_INLINE void add(I32 (&sums)[kM][kV], const int8_t* x, auto&& weights) {
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q) {
      U8 w[kV];
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) weights(q, v, w + v);
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
        FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
          sums[m][v] = dot_quad(sums[m][v], w[v], in_row(x, m), q);
    }
  }
};

// Without a dot instruction, widening to 32 bits costs as much as multiplying. So runs of kRun quads
// are added in 16 bits. That is exact unless a run's activations are large and mostly of one sign,
// which after a rotation is rare. Such runs are marked in the row, and their sums mended.
template <int kRun>
struct ShortSums : Dots {
  template <int kM, int kV>
  static FXLATHE_INLINE void add(I32 (&sums)[kM][kV], const int8_t* x, auto&& weights) {
    U16 runs[kM][kV];
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q) {
      U8 w[kV];
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) weights(q, v, w + v);
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
        FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
          const U16 products = (U16)pair_products(w[v], splat_quad(in_row(x, m), q));
          runs[m][v] = settled(q % kRun ? runs[m][v] + products : products);
          if ((q + 1) % kRun == 0) sums[m][v] = settled(sums[m][v] + pair_sums((I16)runs[m][v]));
        }
    }
  }

  // For weights of up to `largest`. Reads whole vectors.
  static void mark(IntRow& row, int cols, int span, int largest) {
    constexpr int kVectors = ceil_div(kRun, kLanes), kWidth = kVectors * kVectorBytes;
    const int16_t limit = INT16_MAX / largest;
    row.risky_spans = 0;
    for (uint64_t& quads : row.risky_quads) quads = 0;
    for (int k = 0; k < cols; k += kWidth) {
      const auto total = [&](bool negative) {
        I32 sum = {};
        FXLATHE_UNROLL for (int at = k; at < k + kWidth; at += kVectorBytes) {
          const U8 x = load<U8>(row.values + at);
          sum += (I32)pair_products(1 - U8{}, max((I8)(negative ? -x : x), I8{}));
        }
        if constexpr (kRun > 1) sum += shuffle<exchanged<1>>(sum, sum);
        if constexpr (kRun > 2) sum += shuffle<exchanged<2>>(sum, sum);
        if constexpr (kRun > 4 && kLanes > 4) sum += shuffle<exchanged<4>>(sum, sum);
        return (I16)sum;
      };
      const I32 over = (I32)(max(total(false), total(true)) > limit);
      if (!any_bit((U32)over)) continue;
      // A bit for the first quad of each run.
      const I32 first = ((iota() & (kRun - 1)) == 0) & (iota() < (cols - k) / 4);
      row.risky_quads[k / 256] |= uint64_t(reduce_sum((over != 0) & first & (1 << iota()))) << k / 4 % 64;
      row.risky_spans |= 1 << k / span | 1 << (k + kWidth - 1) / span;
    }
  }

  // Puts right a row's sums over columns [begin, end). Vector v's weights start at codes[v].
  template <class F, int kV>
  static __attribute__((noinline)) void mend(const IntRow& row, int begin, int end,
                                             const uint8_t* const* codes, I32 (&sums)[kV]) {
    for (int word = begin / 256; word * 256 < end; ++word)
      for (uint64_t quads = row.risky_quads[word]; quads; quads &= quads - 1) {
        const unsigned first = 64 * word + __builtin_ctzll(quads);
        if (int(4 * first) < begin || int(4 * first) >= end) continue;
        FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
          const uint8_t* const step = codes[v] + first / kQuads * kStepBytes<F>;
          U16 run = {};
          FXLATHE_UNROLL for (int i = 0; i < kRun; ++i) {
            const U8 w = F::quad(step, kRun == kQuads ? i : first % kQuads + i);
            const U16 x = (U16)splat_quad(row.values, first + i);
            run += (U16)pair_products(w, (I8)x);
            if (kRun > 1) sums[v] = dot(sums[v], w, (I8)x);
            else sums[v] = dot(dot(sums[v], w, (I8)(x & 0xff)), w, (I8)(x & 0xff00));
          }
          sums[v] -= pair_sums((I16)run);
        }
      }
  }
};

// Signed weights of 8 bits, whose signs move to the activations. That takes more arithmetic than
// ShortSums but no branch, which suits the few rows that wait for memory.
struct MovedSigns : Dots {
  template <int kM, int kV>
  static FXLATHE_INLINE void add(I32 (&sums)[kM][kV], const int8_t* x, auto&& weights) {
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q)
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
        U8 w;
        weights(q, v, &w);
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
          sums[m][v] = dot_signed(sums[m][v], (I8)w, splat_quad(in_row(x, m), q));
      }
  }
};

#if defined(FXLATHE_NEON_I8MM)
// One instruction multiplies 8 columns of two rows by those of two outputs. So a pair of rows has a
// vector of sums for the first two of a vector's outputs, and one for the last two.
struct Matrices {
  static constexpr int kQuadsAtOnce = 2, kRowsAtOnce = 2;

  static FXLATHE_INLINE void arrange(U8* w) {
    const uint32x4x2_t zipped = vzipq_u32((uint32x4_t)w[0], (uint32x4_t)w[1]);
    w[0] = (U8)zipped.val[0], w[1] = (U8)zipped.val[1];
  }

  template <int kM, int kV>
  static FXLATHE_INLINE void reorder(I32 (&sums)[kM][kV]) {
    FXLATHE_UNROLL for (int m = 0; m < kM; m += 2)
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
        const int64x2_t a = (int64x2_t)sums[m][v], b = (int64x2_t)sums[m + 1][v];
        sums[m][v] = (I32)vzip1q_s64(a, b), sums[m + 1][v] = (I32)vzip2q_s64(a, b);
      }
  }

  template <int kM, int kV>
  static FXLATHE_INLINE void add(I32 (&sums)[kM][kV], const int8_t* x, auto&& weights) {
    FXLATHE_UNROLL for (int q = 0; q < kQuads; q += 2)
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
        U8 w[2];
        weights(q, v, w);
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
          const int8_t* const at = in_row(x, m / 2 * 2) + q / 4 * 16;
          const int64x2_t a = load<int64x2_t>(at), b = load<int64x2_t>(in_row(at, 1));
          const int8x16_t rows = (int8x16_t)(q % 4 ? vzip2q_s64(a, b) : vzip1q_s64(a, b));
          sums[m][v] = vmmlaq_s32(sums[m][v], rows, (int8x16_t)w[m % 2]);
        }
      }
  }
};
#endif

}  // namespace fxlathe::FXLATHE_ISA
