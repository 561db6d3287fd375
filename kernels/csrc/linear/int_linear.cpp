// A linear layer in an integer format: each input row is smoothed, rotated and rounded to int8.
#include "int_steps.h"
#include "product.h"
#include "rows/walsh.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

template <class F>
constexpr int largest_code() {
  if constexpr (std::is_array_v<decltype(F::kLevels)>) return std::end(F::kLevels)[-1];
  else return (1 << F::kBits) - 1;
}

// How many quads' products are added in 16 bits. It is 1 for weights of 8 bits, where `dot` does not
// take them as they are.
template <class F>
constexpr int kRunOf = F::kBits == 8 && !kDotTakesUnsigned ? 1 : !kHasDot && largest_code<F>() > 63 ? 2 : kQuads;

template <int kRun>
struct IntProduct {
  static constexpr bool kWide = kRun == 1;
  using Short = ShortSums<kRun>;
#if defined(FXLATHE_NEON_I8MM)
  using Steps = Matrices;
#else
  // In portable code, a pair of wide products would overflow where x86 saturates.
  using Steps = std::conditional_t<kHasDot, Dots, std::conditional_t<kPortable && kWide, MovedSigns, Short>>;
#endif
  // For a streaming tile of kM rows. A lone row would waste half of a matrix instruction.
  template <int kM>
  using FewSteps =
      std::conditional_t<kHasDot && kM == 1, Dots,
                         std::conditional_t<!kHasDot && kWide && kM <= 2, MovedSigns, Steps>>;
  template <class S>
  static constexpr bool kSigned = kWide && (kHasDot || std::is_same_v<S, MovedSigns>);

  using Decoded = Bytes;
  static constexpr int64_t kChunk = IntRow::kCols, kRowBytes = sizeof(IntRow);
  // NEON holds activations in registers too, and int8 needs a constant where 16 have no room for it.
  static constexpr int kTileRows = kLanes == 4 || (kRegisters == 16 && kWide) ? 4 : 6;
  static constexpr int kAccumulators = kRegisters == 16 ? 8 : 16;
  static constexpr int kPassRows = kPortable ? 2 : kRegisters == 16 ? kTileRows : 8;
  // VNNI leaves ports free for decoding, so it can afford to do that again in more passes.
  static constexpr int kPasses = kPortable ? 1 : !kDotTakesUnsigned ? 2 : kLanes == 8 ? 3 : 6;
  static constexpr int kStreamRows = kPasses * kPassRows;
  static constexpr int kStreams = 2;  // Four lose a twentieth of the bandwidth on Zen 5.

  static float output_scale(const LinearArgs&, const Weight&, const char* row) {
    return as<IntRow>(row)->scale;
  }

  static void prepare(const LinearArgs& a, const float* input, float* x, char* to, int64_t chunk_bytes) {
    const int64_t cols = a.shape.padded_cols(), span = a.shape.group ? a.shape.group : kChunk;
    const BF16* const channels = a.shape.channels(a.weights[0].data, a.weights[0].rows);
    walsh(x, cols, a.shape.block,
          [=](int64_t k) { return load<F32>(input + k) * load_floats(channels + k); });

    const float peak = largest_magnitude(x, cols), inverse = 127 / peak;
    const bool finite = peak == peak;
    as<IntRow>(to)->scale = peak / (127 * __builtin_sqrtf(a.shape.block));

    int centre = 0, largest = 0;
    with_format<IntegerFormat>(a.shape.format, [&]<class F>(F) {
      centre = F::kCentre, largest = largest_code<F>();
    });
    for (int64_t chunk = 0; chunk < cols; chunk += kChunk, to += chunk_bytes) {
      IntRow& row = *as<IntRow>(to);
      const int64_t count = min(kChunk, cols - chunk);
      int32_t* offset = row.offsets;
      for (int64_t first = 0; first < count; first += span) {
        I32 sum = {};
        for (int64_t step = first; step < min(first + span, count); step += kStep)
          FXLATHE_UNROLL for (int i = 0; i < kStep; i += kLanes) {
            const I32 rounded = finite ? round_to_int(load<F32>(x + chunk + step + i) * inverse) : I32{};
            store_bytes(row.values + step + i, rounded);
            sum += rounded;
          }
        *offset++ = -centre * reduce_sum(sum);
      }
      if constexpr (std::is_same_v<Steps, Short>) Short::mark(row, count, span, largest);
    }
  }

  // The weights that kind S takes together, from quad q on.
  template <class F, class S>
  static FXLATHE_INLINE void quads(const uint8_t* step, int q, U8* w) {
    FXLATHE_UNROLL for (int i = 0; i < S::kQuadsAtOnce; ++i)
      w[i] = kSigned<S> ? line(step, q + i) : F::quad(step, q + i);
    if (!std::is_same_v<F, Bytes>) S::arrange(w);
  }

  template <class F>
  static FXLATHE_INLINE void decode(const uint8_t* from, uint8_t* to) {
    Bytes::write<Steps, quads<F, Steps>>(from, to);
  }

  // Works on a copy, so that the tile's own sums can stay in registers.
  template <class F, int kM, int kV>
  static FXLATHE_INLINE void mend(const Tile& t, int span, int cols, I32 (&sums)[kM][kV]) {
    const uint8_t* codes[kV];
    I32 mended[kM][kV];
    FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
      codes[v] = t.codes(v);
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) mended[m][v] = sums[m][v];
    }
    const IntRow* const rows = as<IntRow>(t.x);
    for (int m = 0; m < kM; ++m)
      if (rows[m].risky_spans >> span & 1)
        Short::template mend<F>(rows[m], span * cols, (span + 1) * cols, codes, mended[m]);
    FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) sums[m][v] = mended[m][v];
  }

  // A trellis's quads share their parities, and only one vector's fit in 16 registers.
  template <class S, int kM, int kV>
  static FXLATHE_INLINE void add_in_turn(I32 (&sums)[kM][kV], const int8_t* x, auto&& weights) {
    FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
      I32 own[kM][1];
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) own[m][0] = sums[m][v];
      hide(x);
      S::add(own, x, [&](int q, int, U8* w) __attribute__((always_inline)) { weights(q, v, w); });
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) sums[m][v] = own[m][0];
    }
  }

  template <class F, int kV, int kM, bool kStream>
  static __attribute__((noinline)) void tile(const Tile& t) {
    static_assert(kM * kSetRows <= std::size(kNoSums));
    using S = std::conditional_t<kStream, FewSteps<kM>, Steps>;
    constexpr bool kMended = std::is_same_v<S, Short>;
    constexpr int kPanels = ceil_div(kV, kPanelVectors), kSummed = round_up(kM, S::kRowsAtOnce);
    const int64_t span_cols = t.group ? t.group : t.cols, pace = t.pace;
    const uint8_t *codes[kPanels], *ahead[kPanels];
    FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) {
      codes[p] = t.codes(p * kPanelVectors);
      ahead[p] = codes[p] + t.ahead;
    }
    int64_t scale = (t.group ? (t.first >> __builtin_ctzll(t.group)) * kPanelRows : 0) + t.offset;
    const IntRow* const rows = as<IntRow>(t.x);
    const int8_t *x = rows->values, *const end = x + t.cols;
    const char* next_rows = as<char>(rows + kM);
    const float* earlier = t.first ? t.sums : kNoSums;
    uint32_t risky = 0;
    if (kMended) FXLATHE_UNROLL for (int m = 0; m < kM; ++m) risky |= rows[m].risky_spans;

    const auto weights = [&](int q, int v, U8* w) __attribute__((always_inline)) {
      const int p = v / kPanelVectors, next = q + S::kQuadsAtOnce;
      // A line at a time: prefetches sent in a burst wait for each other.
      if (kStream && v % kPanelVectors == 0)
        FXLATHE_UNROLL for (int at = q * F::kBits / 8; at < next * F::kBits / 8; ++at, ahead[p] += pace)
          __builtin_prefetch(ahead[p]);
      quads<F, S>(codes[p] + v % kPanelVectors * kVectorBytes, q, w);
    };
    for (int span = 0; x < end; ++span, scale += kPanelRows) {
      I32 sums[kSummed][kV] = {};
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
        FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
          sums[m][v] = splat(kSigned<S> ? 0 : rows[m].offsets[span]);
      S::reorder(sums);
      const int8_t* span_end = x + span_cols;
      do {
        hide(span_end);
        if constexpr (std::derived_from<F, TrellisFormat> && kRegisters == 16) add_in_turn<S>(sums, x, weights);
        else S::add(sums, x, weights);
        FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) codes[p] += kStepBytes<F>;
        // The input of many rows outgrows L2.
        constexpr int kNextBytes = kM * kRowBytes * kStep / kChunk;
        if (!kStream) prefetch_lines(std::exchange(next_rows, next_rows + kNextBytes), kNextBytes);
      } while ((x += kStep) < span_end);
      S::reorder(sums);
      if constexpr (kMended)
        if (risky >> span & 1) [[unlikely]] mend<F>(t, span, span_cols, sums);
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
  return Linear<IntProduct<kQuads>>(a).needs();
}

void run(const LinearArgs& a, Team& team) {
  with_shared_input(a, [&](const LinearArgs& some, bool residual_multiplies) {
    with_format<IntegerFormat>(a.shape.format, [&]<class F>(F) {
      Linear<IntProduct<kRunOf<F>>>(some, residual_multiplies).template run<F>(team);
    });
  });
}

bool join(LinearArgs& a, const LinearArgs& b) { return join_rows(a, b); }

}  // namespace

FXLATHE_KERNEL(int_linear, LinearArgs);

}  // namespace fxlathe::FXLATHE_ISA
