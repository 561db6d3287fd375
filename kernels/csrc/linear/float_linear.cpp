// A linear layer in a float format, summed in float32.
#include "product.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// What a chunk is decoded to: one line per column.
struct Plain {
  static constexpr int kBits = 32;
};

struct FloatProduct {
  using Decoded = Plain;
  static constexpr int64_t kChunk = 512;
  static constexpr int kAccumulators = kRegisters == 16 ? 12 : 24;
  static constexpr int kTileRows = kAccumulators / kTileVectors;
  static constexpr int kStreams = kSetPanels;  // One row needs four sums to hide their latency.
  static constexpr int kPassRows = kPortable ? 2 : kRegisters == 16 ? 4 : 8;
  static constexpr int kStreamRows = kPortable ? 2 : 2 * kPassRows;
  // One line more than the floats, so that rows fall in different cache sets.
  static constexpr int64_t kRowBytes = 4 * kChunk + kLine;

  static float output_scale(const LinearArgs& a, const Weight& weight, const char*) {
    float unit = 0;
    with_format<FloatFormat>(a.shape.format, [&](auto format) { unit = format.kUnit; });
    return unit * a.shape.scale(weight.data, weight.rows);
  }

  static void prepare(const LinearArgs& a, const float* x, float*, char* row, int64_t chunk_bytes) {
    const int64_t cols = a.shape.padded_cols();
    for (int64_t first = 0; first < cols; first += kChunk, row += chunk_bytes)
      __builtin_memcpy(row, x + first, 4 * min(kChunk, cols - first));
  }

  template <class F>
  static FXLATHE_INLINE void decode(const uint8_t* from, uint8_t* to) {
    for (int q = 0; q < kQuads; ++q) {
      const Floats w = F::quad(from, q);
      FXLATHE_UNROLL for (int i = 0; i < 4; ++i) store(to + (4 * q + i) * kLine, w[i]);
    }
  }

  template <class F, int kV, int kM>
  static FXLATHE_INLINE void quad(const uint8_t* const* codes, const char* x, F32 (&sums)[kM][kV]) {
    const auto at = [&](int v) { return codes[v / kPanelVectors] + v % kPanelVectors * kVectorBytes; };
    const auto input = [&](int m, int i) { return splat(load<float>(x + m * kRowBytes + 4 * i)); };
    if constexpr (std::is_same_v<F, Plain>) {
      FXLATHE_UNROLL for (int i = 0; i < 4; ++i)
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
          FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
            sums[m][v] = mul_add((F32)line(at(v), i), input(m, i), sums[m][v]);
    } else {
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
        const Floats w = F::quad(at(v), 0);
        FXLATHE_UNROLL for (int i = 0; i < 4; ++i)
          FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
            sums[m][v] = mul_add(w[i], input(m, i), sums[m][v]);
      }
    }
  }

  template <class F, int kV, int kM, bool kStream>
  static __attribute__((noinline)) void tile(const Tile& t) {
    constexpr int kPanels = ceil_div(kV, kPanelVectors), kQuadBytes = kStepBytes<F> / kQuads;
    const uint8_t *codes[kPanels], *ahead[kPanels];
    FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) {
      codes[p] = t.codes(p * kPanelVectors);
      ahead[p] = codes[p] + t.ahead;
    }
    const char* next_rows = t.x + kM * kRowBytes;
    F32 sums[kM][kV] = {};
    for (const char *x = t.x, *const end = x + 4 * t.cols; x < end; x += 16, next_rows += 16 * kM) {
      quad<F>(codes, x, sums);
      if (!kStream) prefetch_lines(next_rows, 16 * kM);
      FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) {
        if (kStream)
          for (int at = 0; at < kQuadBytes; at += kLine, ahead[p] += t.pace) __builtin_prefetch(ahead[p]);
        codes[p] += kQuadBytes;
      }
    }
    FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
        float* const total = t.sums + m * kSetRows + v * kLanes;
        store(total, t.first ? load<F32>(total) + sums[m][v] : sums[m][v]);
      }
  }
};

Needs needs(const LinearArgs& a, int) {
  require<FloatFormat>(a.shape.format);
  return Linear<FloatProduct>(a).needs();
}

void run(const LinearArgs& a, Team& team) {
  with_format<FloatFormat>(a.shape.format, [&]<class F>(F) { Linear<FloatProduct>(a).run<F>(team); });
}

bool join(LinearArgs& a, const LinearArgs& b) { return join_rows(a, b); }

}  // namespace

FXLATHE_KERNEL(float_linear, LinearArgs);

}  // namespace fxlathe::FXLATHE_ISA
