// What all linear kernels do around their products: the norm before, and the epilogue after.
//
// A `Product` supplies:
//   prepare(args, x, spare, row, n)  makes a row of input from padded floats, in chunks that are `n`
//                                    bytes apart; `spare` may be `x`
//   output_scale(args, weight, row)  what the sums of that row are to be multiplied by
//   kTileRows                        how many rows it usually finishes at once
#pragma once

#include <utility>

#include "formats.h"
#include "rows/rowwise.h"

namespace fxlathe::FXLATHE_ISA {

struct Weight {
  const uint8_t* data;  // Null for an unused slot.
  int64_t rows;
  const void* bias;
  void* y;
  FXLATHE_FIELDS(data, rows, bias, y)
};

// y = activation(norm(x) W^T + bias) + residual, for up to three weights that share their shape.
// When gated, the first's activation times the second is written to the first's y.
struct LinearArgs {
  const void* x;
  int64_t rows, x_stride;
  DType x_type, y_type, parameter_type;
  Shape shape;
  Weight weights[3];
  Norm norm;
  Activation activation;
  int64_t gated;
  const void* residual;  // Laid out as the first y, and added to it alone.
  FXLATHE_FIELDS(x, rows, x_stride, x_type, y_type, parameter_type, shape, weights, norm, activation,
                 gated, residual)
};

// Adds b's rows to a's if they follow them in memory, so that one read of the weights serves both.
inline bool join_rows(LinearArgs& a, const LinearArgs& b) {
  const auto past = [&](auto* data, int64_t stride, DType type) {
    return decltype(data)(data ? uintptr_t(data) + a.rows * stride * size_of(type) : 0);
  };
  LinearArgs next = a;
  next.rows = b.rows;
  next.x = past(a.x, a.x_stride, a.x_type);
  next.residual = past(a.residual, a.weights[0].rows, a.y_type);
  for (Weight& weight : next.weights) weight.y = past(weight.y, weight.rows, a.y_type);
  if (std::memcmp(&next, &b, sizeof b)) return false;
  a.rows += b.rows;
  return true;
}

// Panels are summed a set at a time.
constexpr int kSetPanels = kLanes == 16 ? 4 : 2, kSetRows = kSetPanels * kPanelRows;
constexpr int kPrefetchBytes = 2048;

struct Panel {
  const uint8_t* codes;
  const BF16* scales;  // Or of a grid's own type.
};

// The start of something that is about to be read; the hardware follows from there. A function
// that only prefetches must be inlined, or GCC drops its calls as having no effect.
FXLATHE_INLINE void prefetch(const void* data, int64_t bytes) {
  prefetch_lines(data, min(bytes, kPrefetchBytes));
}

class Layer {
 protected:
  struct Set {
    Panel panels[kSetPanels];
    const Weight* weight[kSetPanels];
    int64_t first_output[kSetPanels];
    int count = 0;
  };

  // Prepared input is [chunks][rows][row_bytes]. `spare_bytes` are for the product, in each thread.
  Layer(const LinearArgs& a, int64_t chunks, int64_t row_bytes, int64_t most_rows, int64_t spare_bytes)
      : a_(a), chunks_(chunks), row_bytes_(row_bytes), most_rows_(min(a.rows, most_rows)),
        spare_bytes_(spare_bytes) {
    for (const Weight& weight : a.weights) panels_ += ceil_div(weight.rows, kPanelRows);
  }

  Needs needs(int64_t work_for_threads) const {
    return {a_.rows * panels_ * kPanelRows * cols_ >= work_for_threads,
            4 * (cols_ + most_rows_ * kSetRows) + chunks_ * row_bytes_ + spare_bytes_,
            chunks_ * chunk_bytes_ + row_bytes_};  // A tile may read one row more than it has.
  }

  // Prepares the input a block at a time, and calls `multiply` with the block's number of rows.
  // Its items start with `prepare_lone_row`.
  template <class Product>
  FXLATHE_INLINE void for_blocks(Team& team, auto&& multiply) {
    floats_ = as<float>(team.own);
    sums_ = floats_ + cols_;
    char* const own_row = as<char>(sums_ + most_rows_ * kSetRows);
    spare_ = as<uint8_t>(own_row + chunks_ * row_bytes_);
    if ((unprepared_ = a_.rows == 1)) {
      prepared_ = own_row;
      return multiply(1);
    }
    prepared_ = team.scratch;
    for (first_row_ = 0; first_row_ < a_.rows; first_row_ += block_rows_) {
      const int64_t rows = min(block_rows_, a_.rows - first_row_);
      const int64_t size = size_of(a_.x_type), stride = a_.x_stride * size;
      team.for_each(rows, [&](int64_t m) {
        if (m + 1 < rows) prefetch(as<char>(a_.x) + (first_row_ + m + 1) * stride, cols_ * size);
        prepare<Product>(first_row_ + m, m);
      });
      multiply(rows);
    }
  }

  // Each thread that takes part does this, since waiting for one to do it would take longer.
  template <class Product>
  FXLATHE_INLINE void prepare_lone_row() {
    if (!std::exchange(unprepared_, false)) return;
    if (a_.norm.weight) prefetch(a_.norm.weight, a_.shape.cols * size_of(a_.parameter_type));
    prepare<Product>(0, 0);
  }

  // Panels are numbered through all the weights; when gated, the two weights' alternate.
  void add(Set& set, int64_t index) const {
    const Weight* weight = a_.weights;
    if (a_.gated) {
      weight += index % 2;
      index /= 2;
    } else {
      for (; index >= ceil_div(weight->rows, kPanelRows); ++weight)
        index -= ceil_div(weight->rows, kPanelRows);
    }
    const uint8_t* const end = weight->data + ceil_div(weight->rows, kPanelRows) * panel_bytes_;
    const Panel panel{weight->data + index * panel_bytes_,
                      as<BF16>(end + index * scale_bytes_ * kPanelRows)};
    set.weight[set.count] = weight;
    set.first_output[set.count] = index * kPanelRows;
    // A set that stays short repeats its last panel, whose extra sums are dropped.
    for (int p = set.count++; p < kSetPanels; ++p) set.panels[p] = panel;
  }

  // Asks for what `finish` will touch. Its rows are far apart, so the hardware would not.
  FXLATHE_INLINE void prefetch_outputs(const Set& set, int64_t begin, int64_t end) const {
    const int64_t size = size_of(a_.y_type);
    for (int p = 0; p < set.count; p += a_.gated ? 2 : 1) {
      const Weight& weight = *set.weight[p];
      for (int64_t m = first_row_ + begin; m < first_row_ + end; ++m) {
        const int64_t at = (m * weight.rows + set.first_output[p]) * size;
        __builtin_prefetch(as<char>(weight.y) + at, 1);
        if (a_.residual && &weight == a_.weights) __builtin_prefetch(as<char>(a_.residual) + at);
      }
    }
  }

  // Writes rows [begin, end) of the block, from their `sums`.
  template <class Product>
  void finish(const Set& set, const float* sums, int64_t begin, int64_t end) const {
    for (int p = 0; p < set.count; p += a_.gated ? 2 : 1) {
      const Weight& weight = *set.weight[p];
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const int64_t n = set.first_output[p] + lane, count = weight.rows - n;
        const float* const from = sums + p * kPanelRows + lane;
        if (count >= kLanes && a_.y_type == DType::kFloat32 && end - begin == Product::kTileRows)
          finish_vector<Product, float, Product::kTileRows>(weight, from, begin, end, n, kLanes);
        else if (count > 0)
          with_type(a_.y_type, weight.y, [&]<class T>(T*) {
            finish_vector<Product, T, 1>(weight, from, begin, end, n, count);
          });
      }
    }
  }

  const LinearArgs& a_;
  const int64_t chunks_, row_bytes_, most_rows_, spare_bytes_, chunk_bytes_ = most_rows_ * row_bytes_;
  const int64_t cols_ = a_.shape.padded_cols(), scale_bytes_ = a_.shape.row_scale_bytes();
  const int64_t panel_bytes_ = a_.shape.panel_bytes();
  int64_t block_rows_ = most_rows_, panels_ = 0, first_row_ = 0;
  bool residual_multiplies_ = false, unprepared_ = false;
  float *floats_ = nullptr, *sums_ = nullptr;  // The sums are [rows][kSetRows].
  uint8_t* spare_ = nullptr;
  char* prepared_ = nullptr;

 private:
  template <class Product>
  void prepare(int64_t row, int64_t slot) {
    const float* x = floats_;
    if (a_.x_type == DType::kFloat32 && a_.shape.cols == cols_)
      x = as<float>(a_.x) + row * a_.x_stride;
    else
      read_row(a_.x_type, a_.x, row * a_.x_stride, a_.shape.cols, cols_, floats_);
    if (a_.norm.kind != NormKind::kNone) {
      normalise_row(a_.norm, a_.parameter_type, x, a_.shape.cols, floats_);
      x = floats_;
    }
    Product::prepare(a_, x, floats_, prepared_ + slot * row_bytes_, chunk_bytes_);
  }

  // Takes kM rows at a time, so that their long chains of arithmetic overlap.
  template <class Product, class T, int kM>
  FXLATHE_INLINE void finish_vector(const Weight& weight, const float* sums, int64_t begin,
                                    int64_t end, int64_t n, int64_t count) const {
    const Weight* const second = a_.gated ? &weight + 1 : nullptr;
    const auto bias_of = [&](const Weight* w) {
      return w && w->bias ? load_as(a_.parameter_type, w->bias, n, count) : F32{};
    };
    const F32 bias = bias_of(&weight), second_bias = bias_of(second);
    const Activation activation = a_.activation;
    const T* const residual = &weight == a_.weights ? as<T>(a_.residual) : nullptr;
    T* const y = as<T>(weight.y);
    const int64_t width = weight.rows;
    for (; begin < end; begin += kM, sums += kM * kSetRows) {
      const int64_t at = (first_row_ + begin) * width + n;
      const auto biased = [&](const Weight& w, int m, int offset, F32 added) {
        const float scale = Product::output_scale(a_, w, prepared_ + (begin + m) * row_bytes_);
        return mul_add(load<F32>(sums + m * kSetRows + offset), splat(scale), added);
      };
      F32 values[kM];
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) values[m] = biased(weight, m, 0, bias);
      activate(activation, values);
      if (second)
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m)
          values[m] *= biased(*second, m, kPanelRows, second_bias);
      if (residual)
        FXLATHE_UNROLL for (int m = 0; m < kM; ++m) {
          const F32 other = load_floats(residual + at + m * width, count);
          values[m] = residual_multiplies_ ? values[m] * other : values[m] + other;
        }
      FXLATHE_UNROLL for (int m = 0; m < kM; ++m) store_floats(y + at + m * width, values[m], count);
    }
  }
};

}  // namespace fxlathe::FXLATHE_ISA
