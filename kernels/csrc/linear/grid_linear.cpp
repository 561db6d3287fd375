// A linear layer on another quantiser's grid. Nothing was rotated, so an input's outliers are still
// there, and each step of a row is rounded to int8 with a scale of its own.
#include "int_steps.h"
#include "product.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

template <int kCentre>
struct GridProduct {
  // Wide weights are taken as signed, unless `dot` takes them as they are.
  static constexpr bool kSigned = kCentre == 128 && !kDotTakesUnsigned;
  // Narrow ones are under 2 * kCentre, so runs of this many quads cannot overflow.
  using Short = ShortSums<kCentre == 8 ? 8 : 4>;
  using OneRow = std::conditional_t<kHasDot, Dots, std::conditional_t<kSigned, MovedSigns, Short>>;
#if defined(FXLATHE_NEON_I8MM)
  using Steps = Matrices;
#else
  using Steps = OneRow;
#endif

  using Decoded = Bytes;
  static constexpr int64_t kChunk = IntRow::kCols, kRowBytes = sizeof(IntRow);
  static constexpr int kTileRows = kLanes == 4 || (kRegisters == 16 && kSigned) ? 4 : 6;
  static constexpr int kAccumulators = kRegisters == 16 ? 8 : 16;
  static constexpr int kPassRows = kPortable ? 1 : 4, kStreamRows = kPortable ? 1 : 4 * kPassRows;
  static constexpr int kStreams = 2;

  static float output_scale(const LinearArgs&, const Weight&, const char*) { return 1; }

  static void prepare(const LinearArgs& a, const float* input, float*, char* to, int64_t chunk_bytes) {
    const int64_t cols = a.shape.padded_cols();
    const int32_t* const order = a.shape.order(a.weights[0].data, a.weights[0].rows);
    for (int64_t k = 0; k < cols; k += kStep) {
      float gathered[kStep];
      const float* x = input + k;
      if (order) {
        for (int i = 0; i < kStep; ++i) gathered[i] = input[a.shape.column(order, k + i)];
        x = gathered;
      }
      IntRow& row = *as<IntRow>(to + k / kChunk * chunk_bytes);
      const int step = k % kChunk / kStep;
      const float peak = largest_magnitude(x, kStep), inverse = 127 / peak;
      I32 sum = {};
      FXLATHE_UNROLL for (int i = 0; i < kStep; i += kLanes) {
        const I32 rounded = peak == peak ? round_to_int(load<F32>(x + i) * inverse) : I32{};
        store_bytes(row.values + step * kStep + i, rounded);
        sum += rounded;
      }
      row.offsets[step] = -kCentre * reduce_sum(sum);
      row.step_scales[step] = peak / (a.shape.format == Format::Nf4 ? 127 * 127 : 127);
    }
  }

  template <class F, class S>
  static FXLATHE_INLINE void quads(const uint8_t* step, int q, U8* w) {
    FXLATHE_UNROLL for (int i = 0; i < S::kQuadsAtOnce; ++i)
      if constexpr (std::is_same_v<F, Bytes>) w[i] = F::quad(step, q + i);
      else w[i] = F::quad(step, q + i, kSigned ? 0 : kCentre);
    if (!std::is_same_v<F, Bytes>) S::arrange(w);
  }

  template <class F>
  static FXLATHE_INLINE void decode(const uint8_t* from, uint8_t* to) {
    Bytes::write<Steps, quads<F, Steps>>(from, to);
  }

  // A chunk's scales as floats, and its zero points in the unit that a row's offsets need.
  template <int kV>
  struct Groups {
    F32 scales[kChunk / kStep][kV], zeros[kChunk / kStep][kV];
    int shift;

    __attribute__((noinline)) Groups(const Tile& t, bool streams)
        : shift(t.shape->group ? __builtin_ctzll(t.shape->group) : 62) {
      const int64_t count = ((t.cols - 1) >> shift) + 1, pitch = kPanelRows << t.shape->zeros;
      FXLATHE_UNROLL for (int v = 0; v < kV; ++v)
        with_type(t.shape->scale_type, t.panels[v / kPanelVectors].scales, [&](auto* at) {
          at += (t.first >> shift) * pitch + t.offset + v % kPanelVectors * kLanes;
          if (streams && v % kPanelVectors == 0) prefetch(at + count * pitch, count * pitch * sizeof *at);
          for (int g = 0; g < count; ++g) scales[g][v] = load_floats(at + g * pitch);
          for (int g = 0; t.shape->zeros && g < count; ++g)
            zeros[g][v] = load_floats(at + g * pitch + kPanelRows) / kCentre;
        });
    }
  };

  template <class F, int kV, int kM, bool kStream>
  static __attribute__((noinline)) void tile(const Tile& t) {
    static_assert(kM * kSetRows <= std::size(kNoSums));
    using S = std::conditional_t<kStream && kM == 1, OneRow, Steps>;
    constexpr int kPanels = ceil_div(kV, kPanelVectors), kSummed = round_up(kM, S::kRowsAtOnce);
    const Groups<kV> groups(t, kStream);
    const bool has_zeros = t.shape->zeros;
    const int64_t pace = t.pace, cols = t.cols;
    const uint8_t *codes[kPanels], *ahead[kPanels];
    FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) {
      codes[p] = t.codes(p * kPanelVectors);
      ahead[p] = codes[p] + t.ahead;
    }
    const IntRow* rows = as<IntRow>(t.x);
    const char* next_rows = as<char>(rows + kM);
    const float* earlier = t.first ? t.sums : kNoSums;

    const auto weights = [&](int q, int v, U8* w) __attribute__((always_inline)) {
      const int p = v / kPanelVectors, next = q + S::kQuadsAtOnce;
      if (kStream && v % kPanelVectors == 0)
        FXLATHE_UNROLL for (int at = q * F::kBits / 8; at < next * F::kBits / 8; ++at, ahead[p] += pace)
          __builtin_prefetch(ahead[p]);
      quads<F, S>(codes[p] + v % kPanelVectors * kVectorBytes, q, w);
    };
    for (int64_t step = 0; step * kStep < cols; ++step) {
      I32 sums[kSummed][kV] = {};
      S::add(sums, rows->values + step * kStep, weights);
      S::reorder(sums);
      FXLATHE_UNROLL for (int p = 0; p < kPanels; ++p) codes[p] += kStepBytes<F>;
      constexpr int kNextBytes = kM * kRowBytes * kStep / kChunk;
      if (!kStream) prefetch_lines(std::exchange(next_rows, next_rows + kNextBytes), kNextBytes);
      float* out = t.sums;
      hide(out), hide(rows);
      const int64_t group = step * kStep >> groups.shift;
      const auto add_scaled = [&](bool zeros) __attribute__((always_inline)) {
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
          const I32 offset = splat(rows[m].offsets[step]);
          const F32 scale = splat(rows[m].step_scales[step]);
          FXLATHE_UNROLL for (int v = 0; v < kV; ++v) {
            F32 sum = to_float(kSigned ? sums[m][v] : sums[m][v] + offset);
            if (zeros) sum = mul_add(groups.zeros[group][v], to_float(offset), sum);
            const int i = m * kSetRows + v * kLanes;
            store(out + i, mul_add(sum, groups.scales[group][v] * scale, load<F32>(earlier + i)));
          }
        }
      };
      if (has_zeros) add_scaled(true);
      else add_scaled(false);
      earlier = out;
    }
  }
};

Needs needs(const LinearArgs& a, int) {
  require<GridFormat>(a.shape.format);
  return Linear<GridProduct<8>>(a).needs();
}

void run(const LinearArgs& a, Team& team) {
  with_shared_input(a, [&](const LinearArgs& some, bool residual_multiplies) {
    with_format<GridFormat>(a.shape.format, [&]<class F>(F) {
      Linear<GridProduct<F::kCentre>>(some, residual_multiplies).template run<F>(team);
    });
  });
}

bool join(LinearArgs& a, const LinearArgs& b) { return join_rows(a, b); }

}  // namespace

FXLATHE_KERNEL(grid_linear, LinearArgs);

}  // namespace fxlathe::FXLATHE_ISA
