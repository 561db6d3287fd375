// The loops around a product with packed weights: norm, threads, cache blocks and epilogue.
//
// A `Product` supplies the arithmetic:
//   row_bytes(shape)                 the size of one prepared input row
//   prepare(args, x, spare, row)     turns a padded row of floats into that; `spare` may be `x`
//   output_scale(args, weight, row)  what the sums of that row are to be multiplied by
//   tile<F, kV, kM, kStream>(...)    sums kV vectors of outputs for kM rows, over a chunk of columns
//   Decoded, decode<F>(from, to)     the format that a chunk is unpacked to, for many rows to share
//   kChunk, kAccumulators, kTileVectors, kStreams
#pragma once

#include <algorithm>

#include "formats.h"
#include "rowwise.h"

namespace fxlathe::FXLATHE_ISA {

struct Weight {
  const uint8_t* data;  // Null for an unused slot.
  int64_t rows;
  const void* bias;
  void* y;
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
};
#define FXLATHE_LINEAR_SIGNATURE "piiiii" "iiii" "pipw" "pipw" "pipw" "ippr" "iip"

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
// Up to this many rows, weights are decoded in registers as they stream from memory.
constexpr int kStreamRows = 8;
// Rows prepared at once: enough to pay for decoding, few enough for their sums to stay in L2.
constexpr int64_t kBlockRows = 576;
constexpr int kPrefetchBytes = 2048;

struct Panel {
  const uint8_t* codes;
  const BF16* scales;
};

// One tile's operands. `sums` is [rows][kSetRows], and is overwritten when `first` is 0.
struct Tile {
  const Panel* panels;  // Codes start at column `first`; scales at column 0.
  int offset;           // The first vector's place within its panel, in rows.
  const char* x;
  int64_t x_stride, first, cols;
  int64_t group, padded_cols;
  float* sums;
};

// The start of something that is about to be read; the hardware follows from there.
FXLATHE_INLINE void prefetch(const void* data, int64_t bytes) {
  prefetch_lines(data, min<int64_t>(bytes, kPrefetchBytes));
}

template <class Product>
class Linear {
 public:
  static Needs needs(const LinearArgs& a, int threads) {
    const Linear linear(a);
    const int64_t work = a.rows * linear.panels_ * kPanelRows * linear.cols_;
    return {work >= 1 << 17, linear.shared_bytes() + threads * linear.own_bytes()};
  }

  // All weights must have the first's channel factors.
  explicit Linear(const LinearArgs& a, bool residual_multiplies = false)
      : a_(a),
        residual_multiplies_(residual_multiplies),
        cols_(a.shape.padded_cols()),
        groups_(a.shape.groups()),
        panel_bytes_(a.shape.panel_bytes()),
        row_bytes_(Product::row_bytes(a.shape)),
        block_rows_(ceil_div(a.rows, max(ceil_div(a.rows, kBlockRows), int64_t{1}))) {
    for (const Weight& weight : a.weights) panels_ += ceil_div(weight.rows, kPanelRows);
  }

  template <class F>
  void run(Team& team) {
    char* const own = team.scratch + shared_bytes() + team.rank * own_bytes();
    floats_ = reinterpret_cast<float*>(own);
    sums_ = floats_ + cols_;
    decoded_ = reinterpret_cast<uint8_t*>(sums_ + block_rows_ * kSetRows);
    if (a_.rows <= kStreamRows) start_streams(team);
    if (a_.rows == 1) {  // Preparing the row once per thread is quicker than waiting for it.
      prepared_ = reinterpret_cast<char*>(decoded_);
      if (a_.norm.weight) prefetch(a_.norm.weight, a_.shape.cols * size_of(a_.parameter_type));
      prepare(0, 0);
      return stream<F>(team);
    }
    prepared_ = team.scratch;
    for (first_row_ = 0; first_row_ < a_.rows; first_row_ += block_rows_) {
      const int64_t rows = min(block_rows_, a_.rows - first_row_);
      if (first_row_) team.barrier();
      const Range mine = team.share(rows);
      const int64_t size = size_of(a_.x_type);
      for (int64_t m = mine.begin; m < mine.end; ++m) {
        const char* const x = static_cast<const char*>(a_.x);
        if (m + 1 < mine.end) prefetch(x + (first_row_ + m + 1) * a_.x_stride * size, cols_ * size);
        prepare(first_row_ + m, m);
      }
      team.barrier();
      if (a_.rows <= kStreamRows) stream<F>(team);
      else blocked<F>(team, rows);
    }
  }

 private:
  using Decoded = typename Product::Decoded;
  static constexpr int kTileRows = Product::kAccumulators / Product::kTileVectors;
  static constexpr int64_t kDecodedBytes = Product::kChunk / kStep * kStepBytes<Decoded> + kLine;

  struct Set {
    Panel panels[kSetPanels];
    const Weight* weight[kSetPanels];
    int64_t first_output[kSetPanels];
    int count;
  };

  int64_t shared_bytes() const { return block_rows_ * row_bytes_; }
  int64_t own_bytes() const {
    return 4 * (cols_ + block_rows_ * kSetRows) + max(row_bytes_, kSetPanels * kDecodedBytes);
  }

  void prepare(int64_t row, int64_t slot) {
    const float* x = floats_;
    if (a_.x_type == DType::kF32 && a_.shape.cols == cols_)
      x = static_cast<const float*>(a_.x) + row * a_.x_stride;
    else
      read_row(a_.x_type, a_.x, row * a_.x_stride, a_.shape.cols, cols_, floats_);
    if (a_.norm.kind != Norm::Kind::kNone) {
      normalise_row(a_.norm, a_.parameter_type, x, a_.shape.cols, floats_);
      x = floats_;
    }
    Product::prepare(a_, x, floats_, prepared_ + slot * row_bytes_);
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
                      reinterpret_cast<const BF16*>(end) + index * groups_ * kPanelRows};
    set.weight[set.count] = weight;
    set.first_output[set.count] = index * kPanelRows;
    // A set that stays short repeats its last panel, whose extra sums are dropped.
    for (int p = set.count++; p < kSetPanels; ++p) set.panels[p] = panel;
  }

  template <class F, int kM, bool kStream>
  static void tiles(Tile tile, int panels) {
    constexpr int kFit = std::min(Product::kAccumulators / kM, Product::kStreams * kPanelVectors);
    constexpr int kV = kStream ? (kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1) : Product::kTileVectors;
    const Panel* const first_panel = tile.panels;
    float* const sums = tile.sums;
    for (int output = 0; output < panels * kPanelRows; output += kV * kLanes) {
      tile.panels = first_panel + output / kPanelRows;
      tile.offset = output % kPanelRows;
      tile.sums = sums + output;
      Product::template tile<F, kV, kM, kStream>(tile);
    }
  }

  template <class F, int kMost, bool kStream>
  static void tiles_of(int64_t rows, const Tile& tile, int panels) {
    if (rows >= kMost) tiles<F, kMost, kStream>(tile, panels);
    else if constexpr (kMost > 1) tiles_of<F, kMost - 1, kStream>(rows, tile, panels);
  }

  Tile tile_at(const Panel* panels, int64_t row, int64_t first) const {
    return {panels, 0, prepared_ + row * row_bytes_, row_bytes_, first,
            min(Product::kChunk, cols_ - first), a_.shape.group, cols_, sums_};
  }

  // A thread's panels are read as a few long streams side by side, which keeps prefetches useful
  // from one panel to the next.
  template <class Body>
  FXLATHE_INLINE void for_streamed_sets(const Team& team, int64_t most, Body&& body) const {
    const int unit = a_.gated ? 2 : 1;
    const Range mine = team.share(panels_ / unit);
    const int64_t length = ceil_div(mine.end - mine.begin, Product::kStreams / unit);
    for (int64_t start = mine.begin; start < mine.begin + min(length, most); ++start) {
      Set set;
      set.count = 0;
      for (int64_t index = start; index < mine.end; index += length)
        for (int i = 0; i < unit; ++i) add(set, index * unit + i);
      body(set);
    }
  }

  // Memory works on these while the input is prepared.
  void start_streams(const Team& team) const {
    for_streamed_sets(team, 1, [](const Set& set) {
      for (int p = 0; p < set.count; ++p) {
        prefetch(set.panels[p].scales, 4 * kLine);
        prefetch(set.panels[p].codes, kPrefetchBytes);
      }
    });
  }

  template <class F>
  void stream(Team& team) {
    for_streamed_sets(team, panels_, [&](Set& set) {
      for (int64_t first = 0; first < cols_; first += Product::kChunk) {
        tiles_of<F, kStreamRows, true>(a_.rows, tile_at(set.panels, 0, first), set.count);
        for (Panel& panel : set.panels) panel.codes += Product::kChunk / kStep * kStepBytes<F>;
      }
      finish(set, sums_, 0, a_.rows);
    });
  }

  template <class F>
  void blocked(Team& team, int64_t rows) {
    const int64_t sets = ceil_div(panels_, kSetPanels), row_tiles = ceil_div(rows, kTileRows);
    // A narrow layer has too few sets to share evenly, so its rows are cut as well.
    const int64_t parts = sets >= 16 * team.size ? 1 : min<int64_t>(team.size, ceil_div(rows, 96));
    team.for_each(sets * parts, [&](int64_t item) {
      const int64_t part = item % parts, first_panel = item / parts * kSetPanels;
      const int64_t begin = row_tiles * part / parts * kTileRows;
      const int64_t end = min(row_tiles * (part + 1) / parts * kTileRows, rows);
      Set set;
      set.count = 0;
      for (int64_t p = first_panel; p < min(first_panel + kSetPanels, panels_); ++p) add(set, p);
      for (int64_t first = 0; first < cols_; first += Product::kChunk) {
        Panel decoded[kSetPanels];
        for (int p = 0; p < kSetPanels; ++p)
          decoded[p] = {decoded_ + p * kDecodedBytes, set.panels[p].scales};
        decode_chunk<F>(set, first);
        for (int64_t m = begin; m < end; m += kTileRows) {
          Tile tile = tile_at(decoded, m, first);
          if (cols_ > Product::kChunk) tile.sums += m * kSetRows;
          tiles_of<Decoded, kTileRows, false>(end - m, tile, set.count);
          // At once, so that the stores drain while the next tile is summed.
          if (first + tile.cols == cols_) finish(set, tile.sums, m, min(m + kTileRows, end));
        }
      }
    });
  }

  template <class F>
  void decode_chunk(const Set& set, int64_t first) {
    const int64_t steps = min(Product::kChunk, cols_ - first) / kStep;
    for (int64_t step = 0; step < steps; ++step)
      for (int p = 0; p < kSetPanels; ++p) {
        const uint8_t* const from = set.panels[p].codes + (first / kStep + step) * kStepBytes<F>;
        uint8_t* const to = decoded_ + p * kDecodedBytes + step * kStepBytes<Decoded>;
        for (int at = 0; at < kStepBytes<F>; at += kLine)
          __builtin_prefetch(from + kPrefetchBytes + at);
        for (int at = 0; at < kLine; at += kVectorBytes)
          Product::template decode<F>(from + at, to + at);
      }
  }

  void finish(const Set& set, const float* sums, int64_t begin, int64_t end) const {
    for (int p = 0; p < set.count; p += a_.gated ? 2 : 1) {
      const Weight& weight = *set.weight[p];
      for (int lane = 0; lane < kPanelRows; lane += kLanes) {
        const int64_t n = set.first_output[p] + lane, count = weight.rows - n;
        const float* const from = sums + p * kPanelRows + lane;
        if (count >= kLanes && a_.y_type == DType::kF32 && end - begin == kTileRows)
          finish_vector<float, kTileRows>(weight, from, begin, end, n, kLanes);
        else if (count > 0)
          with_type(a_.y_type, weight.y, [&](auto* y) {
            finish_vector<std::remove_pointer_t<decltype(y)>, 1>(weight, from, begin, end, n, count);
          });
      }
    }
  }

  // Takes kM rows at a time, so that their long chains of arithmetic overlap.
  template <class T, int kM>
  FXLATHE_INLINE void finish_vector(const Weight& weight, const float* sums, int64_t begin,
                                    int64_t end, int64_t n, int64_t count) const {
    const Weight* const second = a_.gated ? &weight + 1 : nullptr;
    const auto bias_of = [&](const Weight* w) {
      return w && w->bias ? load_as(a_.parameter_type, w->bias, n, count) : F32{};
    };
    const F32 bias = bias_of(&weight), second_bias = bias_of(second);
    const Activation activation = a_.activation;
    const T* const residual = &weight == a_.weights ? static_cast<const T*>(a_.residual) : nullptr;
    T* const y = static_cast<T*>(weight.y);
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

  const LinearArgs& a_;
  const bool residual_multiplies_;
  const int64_t cols_, groups_, panel_bytes_, row_bytes_, block_rows_;
  int64_t panels_ = 0, first_row_ = 0;
  float *floats_ = nullptr, *sums_ = nullptr;
  uint8_t* decoded_ = nullptr;
  char* prepared_ = nullptr;
};

}  // namespace fxlathe::FXLATHE_ISA
