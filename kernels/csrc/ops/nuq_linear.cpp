// A linear layer with NUQ weights. Their tables run along rows, so outputs are dot products, not
// the lanes of a panel. The arguments, and what is fused, are those of the other linear kernels.
#include "nuq.h"
#include "product.h"

namespace fxlathe::FXLATHE_ISA {
namespace {

// Up to this many input rows, weights are decoded in registers; for more, a panel is decoded first.
constexpr int kFewRows = 4;
// Input rows that share one decoding of a panel, and stay in L2 with it.
constexpr int64_t kManyRows = 96;
// 4 x 6 or 4 x 3 sums leave registers for one operand and a column of the other.
constexpr int kTileOutputs = 4, kTileInputs = kRegisters == 32 ? 6 : 3;

class NuqLinear {
 public:
  explicit NuqLinear(const LinearArgs& a)
      : a_(a),
        cols_(a.shape.padded_cols()),
        stride_(cols_ + kLine / 4),  // Spreads the rows over the cache's sets.
        block_rows_(min(a.rows, kManyRows)) {
    for (const Weight& weight : a.weights) panels_ += ceil_div(weight.rows, kPanelRows);
  }

  Needs needs(int threads) const {
    const int64_t work = a_.rows * panels_ * kPanelRows * cols_;
    return {work >= 1 << 16, 4 * (block_rows_ * stride_ + threads * own_floats())};
  }

  void run(Team& team) {
    inputs_ = reinterpret_cast<float*>(team.scratch);
    float* const own = inputs_ + block_rows_ * stride_ + team.rank * own_floats();
    decoded_ = own + 2 * kManyRows * kPanelRows;
    for (int64_t top = 0; top < a_.rows; top += block_rows_) {
      const int64_t rows = min(block_rows_, a_.rows - top);
      if (top) team.barrier();
      for (int64_t m = team.rank; m < rows; m += team.size) prepare(top + m, inputs_ + m * stride_);
      team.barrier();
      const Range mine = team.share(a_.gated ? panels_ / 2 : panels_);
      for (int64_t item = mine.begin; item < mine.end; ++item) panel(item, top, rows, own);
    }
  }

 private:
  int64_t own_floats() const { return kPanelRows * (2 * kManyRows + stride_); }

  void prepare(int64_t row, float* to) const {
    read_row(a_.x_type, a_.x, row * a_.x_stride, a_.shape.cols, cols_, to);
    normalise_row(a_.norm, a_.parameter_type, to, a_.shape.cols);
    for (float* step = to; step < to + cols_; step += kStep) {
      float values[kStep];
      std::memcpy(values, step, sizeof values);
      FXLATHE_UNROLL for (int slot = 0; slot < kStep; ++slot) step[slot] = values[Centres::column(slot)];
    }
  }

  // Panels are numbered through all the weights. When gated, one number stands for a pair.
  void panel(int64_t index, int64_t top, int64_t rows, float* sums) const {
    const Weight* weight = a_.weights;
    for (; index >= ceil_div(weight->rows, kPanelRows); ++weight)
      index -= ceil_div(weight->rows, kPanelRows);
    const int64_t first = index * kPanelRows, width = weight->rows;
    float* const second_sums = sums + kManyRows * kPanelRows;
    const float scale = multiply(*weight, first, rows, sums);
    const float second_scale = a_.gated ? multiply(weight[1], first, rows, second_sums) : 0;
    for (int64_t n = first; n < min(first + kPanelRows, width); n += kLanes) {
      const auto biased = [&](const Weight& of, F32 value) {
        return of.bias ? value + load_as(a_.parameter_type, of.bias, n, width - n) : value;
      };
      for (int64_t m = 0; m < rows; ++m) {
        const int64_t sum = m * kPanelRows + n - first, at = (top + m) * width + n;
        F32 value = activate(a_.activation, biased(*weight, load<F32>(sums + sum) * scale));
        if (a_.gated) value *= biased(weight[1], load<F32>(second_sums + sum) * second_scale);
        if (a_.residual && weight == a_.weights)
          value += load_as(a_.y_type, a_.residual, at, width - n);
        store_as(a_.y_type, weight->y, at, value, width - n);
      }
    }
  }

  // Fills sums[rows][kPanelRows], and returns what they are to be multiplied by.
  float multiply(const Weight& weight, int64_t first, int64_t rows, float* sums) const {
    const NuqMatrix matrix{weight.data, weight.rows, cols_};
    if (rows <= kFewRows) {
      stream<kFewRows>(matrix, first, rows, sums);
    } else {
      for (int n = 0; n < kPanelRows; ++n) matrix.decode_row(first + n, decoded_ + n * stride_);
      for (int64_t m = 0; m < rows; m += kTileInputs)
        for (int n = 0; n < kPanelRows; n += kTileOutputs)
          tile<kTileInputs>(inputs_ + m * stride_, decoded_ + n * stride_, rows - m,
                            sums + m * kPanelRows + n);
    }
    return matrix.scale();
  }

  template <int kM>
  void stream(const NuqMatrix& matrix, int64_t first, int64_t rows, float* sums) const {
    if constexpr (kM > 1)
      if (rows < kM) return stream<kM - 1>(matrix, first, rows, sums);
    // Sums take turns, so that one addition need not wait for the one before it.
    constexpr int kChains = kM <= 2 ? 4 : 2;
    const float* const inputs = inputs_;
    const int64_t stride = stride_;
    for (int n = 0; n < kPanelRows; ++n) {
      F32 totals[kM][kChains] = {};
      matrix.for_each_step(first + n, [&](int64_t k, const F32* weights) __attribute__((always_inline)) {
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
        sums[m * kPanelRows + n] = reduce_sum(totals[m][0]);
      }
    }
  }

  template <int kM>
  void tile(const float* x, const float* w, int64_t rows, float* sums) const {
    if constexpr (kM > 1)
      if (rows < kM) return tile<kM - 1>(x, w, rows, sums);
    F32 totals[kM][kTileOutputs] = {};
    for (int64_t k = 0; k < cols_; k += kLanes)
      FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n)
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
          totals[m][n] = mul_add(load<F32>(w + n * stride_ + k), load<F32>(x + m * stride_ + k),
                                 totals[m][n]);
    FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
      FXLATHE_UNROLL for (int n = 0; n < kTileOutputs; ++n)
        sums[m * kPanelRows + n] = reduce_sum(totals[m][n]);
  }

  const LinearArgs& a_;
  const int64_t cols_, stride_, block_rows_;
  int64_t panels_ = 0;
  float *inputs_ = nullptr, *decoded_ = nullptr;
};

Needs needs(const LinearArgs& a, int threads) { return NuqLinear(a).needs(threads); }

void run(const LinearArgs& a, Team& team) { NuqLinear(a).run(team); }

// Few rows and many are summed in different orders, so each call has to stay what it is.
bool join(LinearArgs& a, const LinearArgs& b) {
  return (a.rows + b.rows <= kFewRows || min(a.rows, b.rows) > kFewRows) && join_rows(a, b);
}

}  // namespace

FXLATHE_KERNEL(nuq_linear, LinearArgs, FXLATHE_LINEAR_SIGNATURE);

}  // namespace fxlathe::FXLATHE_ISA
