// A linear layer with NUQ weights. Their tables run along rows, so outputs are dot products, not
// the lanes of a panel. The arguments, and what is fused, are those of the other linear kernels.
#include "layer.h"
#include "nuq.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// Up to this many input rows, weights are decoded in registers; for more, a panel is decoded first.
constexpr int kFewRows = 4;
// Up to this many, there are registers for four chains of sums in place of two.
constexpr int kFewestRows = 2;
// Input rows that share one decoding of a panel, and stay in L2 with it.
constexpr int64_t kManyRows = 96;
// 4 x 6 or 4 x 3 sums leave registers for one operand and a column of the other.
constexpr int kTileOutputs = 4, kTileInputs = kRegisters == 32 ? 6 : 3;

class NuqLinear : Layer {
 public:
  static constexpr int kTileRows = 1;

  explicit NuqLinear(const LinearArgs& a)
      : Layer(a, row_bytes(a), kManyRows, kPanelRows * row_bytes(a)), stride_(row_bytes_ / 4) {}

  Needs needs() const { return Layer::needs(1 << 16); }

  static void prepare(const LinearArgs& a, const float* x, float*, char* row) {
    float* const to = as<float>(row);
    for (int64_t k = 0, cols = a.shape.padded_cols(); k < cols; k += kStep)
      FXLATHE_UNROLL for (int slot = 0; slot < kStep; ++slot) to[k + slot] = x[k + Centres::column(slot)];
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
  // One line more than the row, so that rows fall in different cache sets.
  static int64_t row_bytes(const LinearArgs& a) { return 4 * a.shape.padded_cols() + kLine; }

  void multiply(const uint8_t* panel, float scale, int64_t rows, float* sums) const {
    if (rows <= kFewRows)
      return with_count<kFewRows>(rows, [&](auto count) { stream<count>(panel, scale, sums); });
    float* const decoded = as<float>(spare_);
    for (int n = 0; n < kPanelRows; ++n)
      for_nuq_steps(panel, cols_, n, [to = decoded + n * stride_](int64_t k, const F32* weights) {
        FXLATHE_UNROLL for (int v = 0; v < kStepVectors; ++v) store(to + k + v * kLanes, weights[v]);
      });
    for (int64_t m = 0; m < rows; m += kTileInputs)
      for (int n = 0; n < kPanelRows; n += kTileOutputs)
        with_count<kTileInputs>(rows - m, [&](auto count) {
          tile<count>(as<float>(prepared_) + m * stride_, decoded + n * stride_,
                      scale, sums + m * kSetRows + n);
        });
  }

  template <int kM>
  void stream(const uint8_t* panel, float scale, float* sums) const {
    // Sums take turns, so that one addition need not wait for the one before it.
    constexpr int kChains = kM <= kFewestRows ? 4 : 2;
    const float* const inputs = as<float>(prepared_);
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
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
        FXLATHE_UNROLL for (int c = 1; c < kChains; ++c) totals[m][0] += totals[m][c];
        sums[m * kSetRows + n] = reduce_sum(totals[m][0]) * scale;
      }
    }
  }

  template <int kM>
  void tile(const float* x, const float* w, float scale, float* sums) const {
    F32 totals[kM][kTileOutputs] = {};
    for (int64_t k = 0; k < cols_; k += kLanes)
      FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n)
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
          totals[m][n] = mul_add(load<F32>(w + n * stride_ + k), load<F32>(x + m * stride_ + k),
                                 totals[m][n]);
    FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
      FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n)
        sums[m * kSetRows + n] = reduce_sum(totals[m][n]) * scale;
  }

  const int64_t stride_;
};

Needs needs(const LinearArgs& a, int) {
  require<Nuq>(a.shape.format);
  return NuqLinear(a).needs();
}

void run(const LinearArgs& a, Team& team) { NuqLinear(a).run(team); }

// The order of a sum depends on the number of rows, and each call has to give what it gives alone.
bool join(LinearArgs& a, const LinearArgs& b) {
  return a.rows + b.rows <= kFewestRows && join_rows(a, b);
}

}  // namespace

FXLATHE_KERNEL(nuq_linear, LinearArgs);

}  // namespace fxlathe::FXLATHE_ISA
