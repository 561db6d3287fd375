// A linear layer in an integer format: each input row is smoothed, rotated and rounded to int8.
#include "isa/dot.h"
#include "product.h"
#include "rows/walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// What a chunk is decoded to: one byte per weight, as `dot` takes it.
struct Bytes {
  static constexpr int kBits = 8;
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) { return line(step, q); }
};

alignas(kLine) constexpr float kNoSums[8 * kSetRows] = {};  // For the most rows of any tile.

// Keeps a pointer's value from the optimiser, whose copies of what it points to would spill.
FXLATHE_INLINE void hide(auto*& pointer) { asm volatile("" : "+r"(pointer)); }

// A prepared row is its scale (in a line of its own), its int8 values, then for each span of columns
// the sum that cancels the weights' centre. A span is a group, or in int8 a chunk.
template <bool kSigned>
struct IntProduct {
  using Decoded = Bytes;
  static constexpr int64_t kChunk = 1024;
  static constexpr int kAccumulators = kRegisters == 16 ? 8 : kHasDot && kLanes == 16 ? 24 : 16;
  static constexpr int kTileRows = kAccumulators / kTileVectors;
  static constexpr int kStreams = 2;  // Four lose a twentieth of the bandwidth on Zen 5.

  static int64_t row_bytes(const Shape& shape) {
    const int64_t bytes = kLine + shape.padded_cols() + 4 * shape.padded_cols() / kStep;
    return (ceil_div(bytes, kLine) | 1) * kLine;  // Odd, so that rows fall in different cache sets.
  }

  static float output_scale(const LinearArgs&, const Weight&, const char* row) {
    return load<float>(row);
  }

  static void prepare(const LinearArgs& a, const float* input, float* x, char* row) {
    const int64_t cols = a.shape.padded_cols(), span = a.shape.group ? a.shape.group : kChunk;
    const BF16* const channels = a.shape.channels(a.weights[0].data, a.weights[0].rows);
    walsh(x, cols, a.shape.block,
          [=](int64_t k) { return load<F32>(input + k) * load_floats(channels + k); });

    const float peak = largest_magnitude(x, cols), inverse = 127 / peak;
    const bool finite = peak == peak;
    store(row, peak / (127 * __builtin_sqrtf(a.shape.block)));

    int centre = 0;
    if (!kSigned) with_format<IntegerFormat>(a.shape.format, [&](auto f) { centre = f.kCentre; });
    char* offset = row + kLine + cols;
    for (int64_t first = 0; first < cols; first += span, offset += 4) {
      I32 sum = {};
      for (int64_t step = first; step < min(first + span, cols); step += kStep)
        FXLATHE_UNROLL for (int i = 0; i < kStep; i += kLanes) {
          const I32 rounded = finite ? round_to_int(load<F32>(x + step + i) * inverse) : I32{};
          store_bytes(row + kLine + step + i, rounded);
          sum += rounded;
        }
      store(offset, -centre * reduce_sum(sum));
    }
  }

  template <class F>
  static FXLATHE_INLINE U8 quad(const uint8_t* step, int q) {
    return kSigned ? line(step, q) : F::quad(step, q);
  }

  template <class F>
  static FXLATHE_INLINE void decode(const uint8_t* from, uint8_t* to) {
    FXLATHE_UNROLL for (int q = 0; q < kQuads; ++q) store(to + q * kLine, quad<F>(from, q));
  }

  template <class F, bool kStream, int kV, int kM>
  static FXLATHE_INLINE void step(const uint8_t* const* codes, const char* x, int64_t stride,
                                  I32 (&sums)[kM][kV]) {
    constexpr int kAtOnce = kHasDot || kSigned ? 1 : 2;
    FXLATHE_UNROLL for (int q = 0; q < kQuads; q += kAtOnce) {
      // A line at a time: prefetches sent in a burst wait for each other.
      if (kStream)
        FXLATHE_UNROLL for (int at = q * F::kBits / 8; at < (q + kAtOnce) * F::kBits / 8; ++at)
          FXLATHE_UNROLL for (int v = 0; v < kV; v += kPanelVectors)
            __builtin_prefetch(codes[v / kPanelVectors] + kPrefetchBytes + at * kLine);
      U8 w[kAtOnce][kV];
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
        FXLATHE_UNROLL for (int i = 0; i < kAtOnce; ++i)
          w[i][v] = quad<F>(codes[v / kPanelVectors] + v % kPanelVectors * kVectorBytes, q + i);
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
        const char* const at = x + m * stride + 4 * q;
        const I8 x0 = (I8)splat(load<int32_t>(at));
        FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
          I32& sum = sums[m][v];
          if constexpr (kSigned) sum = dot_signed(sum, (I8)w[0][v], x0);
          else if constexpr (kHasDot) sum = dot(sum, w[0][v], x0);
          else sum = dot_twice(sum, w[0][v], x0, w[1][v], (I8)splat(load<int32_t>(at + 4)));
        }
      }
    }
  }

  template <class F, int kV, int kM, bool kStream>
  static __attribute__((noinline)) void tile(const Tile& t) {
    static_assert(kM * kSetRows <= std::size(kNoSums));
    constexpr int kPanels = ceil_div(kV, kPanelVectors);
    const int64_t span = t.group ? t.group : t.cols, stride = t.x_stride;
    const int64_t first_span = t.first >> __builtin_ctzll(t.group ? t.group : kChunk);
    const uint8_t* codes[kPanels];
    FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) codes[p] = t.panels[p].codes + 4 * t.offset;
    int64_t scale = (t.group ? first_span * kPanelRows : 0) + t.offset;
    const char *x = t.x + kLine + t.first, *const end = x + t.cols;
    const char* offsets = t.x + kLine + t.padded_cols + 4 * first_span;
    const float* earlier = t.first ? t.sums : kNoSums;

    for (; x < end; offsets += 4, scale += kPanelRows) {
      I32 sums[kM][kV];
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
        FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
          sums[m][v] = splat(load<int32_t>(offsets + m * stride));
      const char* span_end = x + span;
      do {
        hide(span_end);
        step<F, kStream>(codes, x, stride, sums);
        FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) codes[p] += kStepBytes<F>;
      } while ((x += kStep) < span_end);
      float* out = t.sums;
      hide(out);
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
        const BF16* const at = t.panels[v / kPanelVectors].scales + scale + v % kPanelVectors * kLanes;
        if (kStream && v % kPanelVectors == 0) __builtin_prefetch(at + 8 * kPanelRows);
        const F32 scales = load_floats(at);
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
          const int i = m * kSetRows + v * kLanes;
          store(out + i, mul_add(to_float(sums[m][v]), scales, load<F32>(earlier + i)));
        }
      }
      earlier = out;
    }
  }
};

Needs needs(const LinearArgs& a, int) {
  require<IntegerFormat>(a.shape.format);
  return Linear<IntProduct<false>>(a).needs();
}

void run_together(const LinearArgs& a, Team& team, bool residual_multiplies = false) {
  with_format<IntegerFormat>(a.shape.format, [&]<class F>(F) {
    using Product = IntProduct<F::kBits == 8 && !kDotTakesUnsigned>;
    Linear<Product>(a, residual_multiplies).template run<F>(team);
  });
}

// Only the data can tell, and one plan serves every model of a class.
bool share_channels(const LinearArgs& a) {
  const BF16* const first = a.shape.channels(a.weights[0].data, a.weights[0].rows);
  for (const Weight* other = a.weights + 1; other < a.weights + 3 && other->data; ++other)
    if (std::memcmp(first, a.shape.channels(other->data, other->rows), 2 * a.shape.padded_cols()))
      return false;
  return true;
}

void run(const LinearArgs& a, Team& team) {
  for (const Weight& weight : a.weights)
    if (weight.data) prefetch(a.shape.channels(weight.data, weight.rows), 2 * a.shape.cols);
  if (share_channels(a)) return run_together(a, team);
  for (int i = 0; i < 3 && a.weights[i].data; ++i) {
    LinearArgs one = a;
    one.weights[0] = a.weights[i];
    one.weights[1] = one.weights[2] = {};
    one.gated = false;
    if (i > 0) {
      one.residual = nullptr;
      if (a.gated) {
        one.activation = Activation::kNone;
        one.residual = one.weights[0].y = a.weights[0].y;
      }
    }
    run_together(one, team, i > 0);
  }
}

bool join(LinearArgs& a, const LinearArgs& b) { return join_rows(a, b); }

}  // namespace

FXLATHE_KERNEL(int_linear, LinearArgs);

}  // namespace fxlathe::FXLATHE_ISA
