// The loops around a product with panels of packed weights: threads, streams and cache blocks.
//
// Besides what layer.h asks for, a `Product` supplies:
//   row_bytes(shape)                 the size of one prepared input row
//   tile<F, kV, kM, kStream>(...)    sums kV vectors of outputs for kM rows, over a chunk of columns
//   Decoded, decode<F>(from, to)     the format that a chunk is unpacked to, for many rows to share
//   kChunk, kAccumulators, kStreams
#pragma once

#include "layer.h"

namespace fxlathe::FXLATHE_ISA {

// Up to this many rows, weights are decoded in registers as they stream from memory.
constexpr int kStreamRows = kPortable ? 2 : 8;
// Rows prepared at once: enough to pay for decoding, few enough for their sums to stay in L2.
constexpr int64_t kBlockRows = 576;
constexpr int kTileVectors = kRegisters == 16 ? 2 : 4;  // Of outputs, in a tile of many rows.

// One tile's operands. `sums` is [rows][kSetRows], and is overwritten when `first` is 0.
struct Tile {
  const Panel* panels;  // Codes start at column `first`; scales at column 0.
  int offset;           // The first vector's place within its panel, in rows.
  const char* x;
  int64_t x_stride, first, cols;
  int64_t group, padded_cols;
  float* sums;
};

template <class Product>
class Linear : Layer {
 public:
  // All weights must have the first's channel factors.
  explicit Linear(const LinearArgs& a, bool residual_multiplies = false)
      : Layer(a, Product::row_bytes(a.shape), kBlockRows, kSetPanels * kDecodedBytes) {
    residual_multiplies_ = residual_multiplies;
    if (a.rows > kBlockRows) block_rows_ = ceil_div(a.rows, ceil_div(a.rows, kBlockRows));
  }

  Needs needs() const { return Layer::needs(1 << 17); }

  template <class F>
  void run(Team& team) {
    for_blocks<Product>(team, [&](int64_t rows) {
      if (a_.rows <= kStreamRows) stream<F>(team);
      else blocked<F>(team, rows);
    });
  }

 private:
  using Decoded = typename Product::Decoded;
  static constexpr int kTileRows = Product::kTileRows;
  static constexpr int64_t kDecodedBytes = Product::kChunk / kStep * kStepBytes<Decoded> + kLine;

  // Sums up to kMost rows for the first `count` of a tile's panels.
  template <class F, int kMost, bool kStream>
  static void tiles(int64_t rows, const Tile& first, int count) {
    with_count<kMost>(rows, [&]<int kM>(std::integral_constant<int, kM>) {
      constexpr int kFit = std::min(Product::kAccumulators / kM, Product::kStreams * kPanelVectors);
      constexpr int kV = kStream ? (kFit >= 4 ? 4 : kFit >= 2 ? 2 : 1) : kTileVectors;
      Tile tile = first;
      for (int output = 0; output < count * kPanelRows; output += kV * kLanes) {
        tile.panels = first.panels + output / kPanelRows;
        tile.offset = output % kPanelRows;
        tile.sums = first.sums + output;
        Product::template tile<F, kV, kM, kStream>(tile);
      }
    });
  }

  Tile tile_at(const Panel* panels, int64_t row, int64_t first) const {
    return {panels, 0, prepared_ + row * row_bytes_, row_bytes_, first,
            min(Product::kChunk, cols_ - first), a_.shape.group, cols_, sums_};
  }

  // Panels are read as a few long streams side by side, which keeps prefetches useful from one
  // panel to the next.
  template <class F>
  void stream(Team& team) {
    const int unit = a_.gated ? 2 : 1;
    const int64_t units = panels_ / unit, length = ceil_div(units, Product::kStreams / unit);
    int64_t expected = -1;
    team.for_each(length, [&](int64_t item) {
      Set set;
      for (int64_t index = item; index < units; index += length)
        for (int i = 0; i < unit; ++i) add(set, index * unit + i);
      if (item != std::exchange(expected, item + 1)) start_streams(set);
      prepare_lone_row<Product>();
      for (int64_t first = 0; first < cols_; first += Product::kChunk) {
        tiles<F, kStreamRows, true>(a_.rows, tile_at(set.panels, 0, first), set.count);
        for (Panel& panel : set.panels) panel.codes += Product::kChunk / kStep * kStepBytes<F>;
      }
      finish<Product>(set, sums_, 0, a_.rows);
    });
  }

  // Memory works on these while the input is prepared.
  static void start_streams(const Set& set) {
    for (int p = 0; p < set.count; ++p) {
      prefetch(set.panels[p].scales, 4 * kLine);
      prefetch(set.panels[p].codes, kPrefetchBytes);
    }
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
      for (int64_t p = first_panel; p < min(first_panel + kSetPanels, panels_); ++p) add(set, p);
      for (int64_t first = 0; first < cols_; first += Product::kChunk) {
        Panel decoded[kSetPanels];
        for (int p = 0; p < kSetPanels; ++p)
          decoded[p] = {spare_ + p * kDecodedBytes, set.panels[p].scales};
        decode_chunk<F>(set, first);
        for (int64_t m = begin; m < end; m += kTileRows) {
          Tile tile = tile_at(decoded, m, first);
          if (cols_ > Product::kChunk) tile.sums += m * kSetRows;
          tiles<Decoded, kTileRows, false>(end - m, tile, set.count);
          // At once, so that the stores drain while the next tile is summed.
          if (first + tile.cols == cols_) finish<Product>(set, tile.sums, m, min(m + kTileRows, end));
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
        uint8_t* const to = spare_ + p * kDecodedBytes + step * kStepBytes<Decoded>;
        for (int at = 0; at < kStepBytes<F>; at += kLine)
          __builtin_prefetch(from + kPrefetchBytes + at);
        for (int at = 0; at < kLine; at += kVectorBytes)
          Product::template decode<F>(from + at, to + at);
      }
  }
};

}  // namespace fxlathe::FXLATHE_ISA
