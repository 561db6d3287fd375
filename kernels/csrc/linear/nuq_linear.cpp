// A linear layer with NUQ weights. Their tables run along rows, so outputs are dot products, not
// the lanes of a panel. The arguments, and what is fused, are those of the other linear kernels.
#include "layer.h"
#include "nuq.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// Up to this many input rows, weights are decoded in registers; for more, a panel is decoded first.
constexpr int kFewRows = 4;
// A row's vectors take turns at this many sums, so that one addition need not wait for the one before.
// Every path sums in that order, which makes a result independent of the number of rows.
constexpr int kChains = 4;
constexpr int kPassRows = kRegisters == 32 ? 4 : 2;  // Whose chains fit in the registers.
// Input rows that share one decoding of a panel, and stay in L2 with it.
constexpr int64_t kManyRows = 96;
// 4 x 6 or 4 x 3 sums leave registers for one operand and a column of the other.
constexpr int kTileOutputs = 4, kTileInputs = kRegisters == 32 ? 6 : 3;

class NuqLinear : Layer {
 public:
  static constexpr int kTileRows = 1;

  explicit NuqLinear(const LinearArgs& a)
      : Layer(a, 1, row_bytes(a), kManyRows, kPanelRows * row_bytes(a)), stride_(row_bytes_ / 4) {}

  Needs needs() const { return Layer::needs(1 << 16); }

  static void prepare(const LinearArgs& a, const float* x, float*, char* row, int64_t) {
    const int64_t length = chain_length(a);
    for (int64_t k = 0, cols = a.shape.padded_cols(); k < cols; k += kStep)
      FXLATHE_UNROLL for (int v = 0; v < kStepVectors; ++v) {
        const int64_t at = k + v * kLanes;
        float* const to = as<float>(row) + (a.rows > kFewRows ? by_chain(at, length) : at);
        FXLATHE_UNROLL for (int i = 0; i < kLanes; ++i) to[i] = x[k + Centres::column(v * kLanes + i)];
      }
  }

  static float output_scale(const LinearArgs&, const Weight&, const char*) { return 1; }

  void run(Team& team) {
    const int unit = a_.gated ? 2 : 1;
    for_blocks<NuqLinear>(team, [&](int64_t rows) {
      team.for_each(panels_ / unit, [&](int64_t index) {
        prepare_lone_row<NuqLinear>();
        Set set;
        for (int p = 0; p < unit; ++p) {
          add(set, index * unit + p);
          const float scale = a_.shape.scale(set.weight[p]->data, set.weight[p]->rows);
          multiply(set.panels[p].codes, scale, rows, sums_ + p * kPanelRows);
        }
        finish<NuqLinear>(set, sums_, 0, rows);
      });
    });
  }

 private:
  static int64_t chain_length(const LinearArgs& a) {
    return round_up(a.shape.padded_cols(), kChains * kLanes) / kChains;
  }

  // A tile sums one chain after another, so its operands have each chain's vectors together.
  static int64_t by_chain(uint64_t k, int64_t length) {
    return k / kLanes % kChains * length + k / (kLanes * kChains) * kLanes;
  }

  // One line more than the row, so that rows fall in different cache sets.
  static int64_t row_bytes(const LinearArgs& a) { return 4 * kChains * chain_length(a) + kLine; }

  // The same whichever chain comes first, since `stream` leaves them rotated.
  static FXLATHE_INLINE float total(const F32 (&chains)[kChains]) {
    return reduce_sum((chains[0] + chains[2]) + (chains[1] + chains[3]));
  }

  void multiply(const uint8_t* panel, float scale, int64_t rows, float* sums) const {
    if (a_.rows <= kFewRows) {
      for (int64_t m = 0; m < rows; m += kPassRows)
        with_count<kPassRows>(rows - m, [&](auto count) {
          stream<count>(as<float>(prepared_) + m * stride_, panel, scale, sums + m * kSetRows);
        });
      return;
    }
    float* const decoded = as<float>(spare_);
    const int64_t length = chain_length(a_);
    for (int n = 0; n < kPanelRows; ++n)
      for_nuq_steps(panel, cols_, n, [length, to = decoded + n * stride_](int64_t k, const F32* weights) {
        FXLATHE_UNROLL for (int v = 0; v < kStepVectors; ++v)
          store(to + by_chain(k + v * kLanes, length), weights[v]);
      });
    for (int64_t m = 0; m < rows; m += kTileInputs)
      for (int n = 0; n < kPanelRows; n += kTileOutputs)
        with_count<kTileInputs>(rows - m, [&](auto count) {
          tile<count>(as<float>(prepared_) + m * stride_, decoded + n * stride_,
                      length, scale, sums + m * kSetRows + n);
        });
  }

  template <int kM>
  void stream(const float* inputs, const uint8_t* panel, float scale, float* sums) const {
    const int64_t stride = stride_;
    for (int n = 0; n < kPanelRows; ++n) {
      F32 totals[kM][kChains] = {};
      for_nuq_steps(panel, cols_, n, [&](int64_t k, const F32* weights) __attribute__((always_inline)) {
        FXLATHE_UNROLL for (int v = 0; v < kStepVectors; ++v)
          FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
            const F32 x = load<F32>(inputs + m * stride + k + v * kLanes);
            const F32 oldest = mul_add(weights[v], x, totals[m][0]);
            FXLATHE_UNROLL for (int c = 1; c < kChains; ++c) totals[m][c - 1] = totals[m][c];
            totals[m][kChains - 1] = oldest;
          }
      });
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) sums[m * kSetRows + n] = total(totals[m]) * scale;
    }
  }

  template <int kM>
  __attribute__((noinline)) void tile(const float* x, const float* w, int64_t length, float scale,
                                      float* sums) const {
    F32 chains[kM][kTileOutputs][kChains];
    for (int c = 0; c < kChains; ++c) {
      F32 totals[kM][kTileOutputs] = {};
      const int64_t end = c * length + ceil_div(cols_ / kLanes - c, kChains) * kLanes;
      for (int64_t k = c * length; k < end; k += kLanes)
        FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n)
          FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
            totals[m][n] = mul_add(load<F32>(w + n * stride_ + k), load<F32>(x + m * stride_ + k),
                                   totals[m][n]);
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
        FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n) chains[m][n][c] = totals[m][n];
    }
    for (int m = 0; m < kM; ++m)
      FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n)
        sums[m * kSetRows + n] = total(chains[m][n]) * scale;
  }

  const int64_t stride_;
};

Needs needs(const LinearArgs& a, int) {
  require<Nuq>(a.shape.format);
  return NuqLinear(a).needs();
}

void run(const LinearArgs& a, Team& team) { NuqLinear(a).run(team); }

bool join(LinearArgs& a, const LinearArgs& b) { return join_rows(a, b); }

}  // namespace

FXLATHE_KERNEL(nuq_linear, LinearArgs);

}  // namespace fxlathe::FXLATHE_ISA
