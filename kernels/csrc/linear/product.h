// The loops around a product with panels of packed weights: threads, streams and cache blocks.
//
// Besides what layer.h asks for, a `Product` supplies:
//   kChunk, kRowBytes                the columns of a chunk, and the size of a prepared row of it
//   tile<F, kV, kM, kStream>(...)    sums kV vectors of outputs for kM rows, over a chunk
//   kStreamRows                      the most rows for which weights are decoded in registers
//   kPassRows, kAccumulators         the most rows of a tile that does so, and the sums that it aims for
//   kStreams                         the panels that are read side by side
//   Decoded, decode<F>(from, to)     the format that a chunk is unpacked to, for more rows to share
#pragma once

#include "layer.h"

namespace fxlathe::FXLATHE_ISA {

// Rows prepared at once: enough to pay for decoding, few enough for their sums to stay in L2.
constexpr int64_t kBlockRows = 576;
constexpr int kTileVectors = kRegisters == 16 ? 2 : 4;  // Of outputs, in a tile of many rows.

alignas(kLine) constexpr float kNoSums[8 * kSetRows] = {};  // For the most rows of any tile.

// One tile's operands. `sums` is [rows][kSetRows], and is overwritten when `first` is 0.
struct Tile {
  const Panel* panels;  // Codes start at column `first`; scales at column 0.
  int offset;           // The first vector's place within its panel, in rows.
  const char* x;
  int64_t first, cols, group;
  float* sums;
  const Shape* shape;
  // A streaming tile prefetches from this far past its codes, and goes on by `pace` for each line.
  int64_t ahead, pace;

  const uint8_t* codes(int vector) const {
    return panels[vector / kPanelVectors].codes + 4 * offset + vector % kPanelVectors * kVectorBytes;
  }
};

template <class Product>
class Linear : Layer {
 public:
  // All weights must have the first's channel factors.
  explicit Linear(const LinearArgs& a, bool residual_multiplies = false)
      : Layer(a, ceil_div(a.shape.padded_cols(), kChunk), Product::kRowBytes, kBlockRows,
              kSetPanels * kDecodedBytes) {
    residual_multiplies_ = residual_multiplies;
    if (a.rows > kBlockRows) block_rows_ = ceil_div(a.rows, ceil_div(a.rows, kBlockRows));
  }

  Needs needs() const { return Layer::needs(1 << 17); }

  template <class F>
  void run(Team& team) {
    for_blocks<Product>(team, [&](int64_t rows) {
      if (a_.rows <= Product::kStreamRows) stream<F>(team);
      else blocked<F>(team, rows);
    });
  }

 private:
  using Decoded = typename Product::Decoded;
  static constexpr int kTileRows = Product::kTileRows;
  static constexpr int64_t kChunk = Product::kChunk;
  static constexpr int64_t kDecodedBytes = kChunk / kStep * kStepBytes<Decoded> + kLine;

  // Sums up to kMost rows for the first `count` of a tile's panels. The tile is changed in place, since
  // a copy would wait for all earlier stores to drain.
  template <class F, int kMost, bool kStream>
  static FXLATHE_INLINE void tiles(int64_t rows, Tile& tile, int count) {
    const Panel* const panels = tile.panels;
    float* const sums = tile.sums;
    with_count<kMost>(rows, [&]<int kM>(std::integral_constant<int, kM>) {
      constexpr int kFit = std::min(Product::kAccumulators / kM, Product::kStreams * kPanelVectors);
      constexpr int kV = kStream ? (kFit >= 4 ? 4 : 2) : kTileVectors;
      for (int output = 0; output < count * kPanelRows; output += kV * kLanes) {
        tile.panels = panels + output / kPanelRows;
        tile.offset = output % kPanelRows;
        tile.sums = sums + output;
        Product::template tile<F, kV, kM, kStream>(tile);
      }
    });
  }

  int64_t chunk_cols(int64_t first) const { return min(kChunk, cols_ - first); }

  Tile tile_at(const Panel* panels, int64_t row, int64_t first) const {
    const char* const x = prepared_ + first / kChunk * chunk_bytes_ + row * Product::kRowBytes;
    return {panels, 0, x, first, chunk_cols(first), a_.shape.group, sums_ + row * kSetRows, &a_.shape};
  }

  // Panels are read as a few long streams side by side, which keeps prefetches useful from one
  // panel to the next. Where the rows take several passes over a chunk, each pass asks for its share
  // of the next one, so that memory is never idle.
  template <class F>
  void stream(Team& team) {
    const int unit = a_.gated ? 2 : 1, rows = a_.rows;
    const int passes = max<int>(ceil_div(rows, Product::kPassRows), 1);
    const int pass_rows = ceil_div(rows, passes), pace = ceil_div(kLine, passes);
    const int64_t units = panels_ / unit, length = ceil_div(units, Product::kStreams / unit);
    const int64_t ahead = kPrefetchBytes + chunk_cols(0) / kStep * F::kBits * (kLine - pace);
    int64_t expected = -1;
    team.for_each(length, [&](int64_t item) {
      Set set;
      for (int64_t index = item; index < units; index += length)
        for (int i = 0; i < unit; ++i) add(set, index * unit + i);
      if (item != std::exchange(expected, item + 1)) start_streams(set);
      prepare_lone_row<Product>();
      for (int64_t first = 0; first < cols_; first += kChunk) {
        for (int m = 0, pass = 0; m < rows; m += pass_rows, ++pass) {
          Tile tile = tile_at(set.panels, m, first);
          tile.ahead = ahead + pass * (tile.cols / kStep * F::kBits) * pace;
          tile.pace = pace;
          tiles<F, Product::kPassRows, true>(min(rows - m, pass_rows), tile, set.count);
        }
        for (Panel& panel : set.panels) panel.codes += kChunk / kStep * kStepBytes<F>;
      }
      finish<Product>(set, sums_, 0, rows);
    });
  }

  // Memory works on these while the input is prepared.
  static FXLATHE_INLINE void start_streams(const Set& set) {
    for (int p = 0; p < set.count; ++p) {
      prefetch(set.panels[p].scales, 4 * kLine);
      prefetch(set.panels[p].codes, kPrefetchBytes);
    }
  }

  Set set_at(int64_t index) const {
    Set set;
    for (int64_t p = index * kSetPanels; p < min((index + 1) * kSetPanels, panels_); ++p) add(set, p);
    return set;
  }

  template <class F>
  void blocked(Team& team, int64_t rows) {
    const int64_t sets = ceil_div(panels_, kSetPanels), row_tiles = ceil_div(rows, kTileRows);
    // A narrow layer has too few sets to share evenly, so its rows are cut as well. A thread then
    // tends to get the rows that it prepared.
    const int64_t parts = sets >= 16 * team.size ? 1 : min<int64_t>(team.size, ceil_div(rows, 96));
    team.for_each(sets * parts, [&](int64_t item) {
      const int64_t part = item / sets, begin = row_tiles * part / parts * kTileRows;
      const int64_t end = min(row_tiles * (part + 1) / parts * kTileRows, rows);
      const Set set = set_at(item % sets), next_set = set_at((item + 1) % sets);
      Panel decoded[kSetPanels];
      for (int p = 0; p < kSetPanels; ++p)
        decoded[p] = {spare_ + p * kDecodedBytes, set.panels[p].scales};
      for (int64_t first = 0; first < cols_; first += kChunk) {
        decode_chunk<F>(set, first);
        const bool last = first + kChunk >= cols_;
        const int64_t next = last ? 0 : first + kChunk, lines = chunk_cols(next) / kStep * F::kBits;
        const int64_t share = ceil_div(lines, ceil_div(end - begin, kTileRows));
        for (int64_t m = begin, line = 0; m < end; m += kTileRows, line += share) {
          const int64_t tile_end = min(m + kTileRows, end);
          prefetch_chunk<F>(last ? next_set : set, next, line, min(line + share, lines));
          if (last) prefetch_outputs(set, m, tile_end);
          Tile tile = tile_at(decoded, m, first);
          const float* const sums = chunks_ > 1 ? tile.sums : tile.sums = sums_;
          tiles<Decoded, kTileRows, false>(end - m, tile, set.count);
          // At once, so that the stores drain while the next tile is summed.
          if (last) finish<Product>(set, sums, m, tile_end);
        }
      }
    });
  }

  // Some lines of each panel's chunk, into L2.
  template <class F>
  FXLATHE_INLINE void prefetch_chunk(const Set& set, int64_t first, int64_t begin, int64_t end) const {
    for (int p = 0; p < set.count; ++p) {
      const Panel& panel = set.panels[p];
      for (int64_t line = begin; line < end; ++line)
        __builtin_prefetch(panel.codes + first / kStep * kStepBytes<F> + line * kLine, 0, 2);
      const int64_t bytes = scale_bytes_ * kPanelRows;
      if (begin == 0)
        prefetch(as<char>(panel.scales) + bytes * first / cols_, bytes * kChunk / cols_ + kLine);
    }
  }

  template <class F>
  void decode_chunk(const Set& set, int64_t first) {
    const int64_t steps = chunk_cols(first) / kStep;
    for (int p = 0; p < kSetPanels; ++p) {
      const uint8_t* from = set.panels[p].codes + first / kStep * kStepBytes<F>;
      uint8_t* to = spare_ + p * kDecodedBytes;
      for (int64_t step = 0; step < steps; ++step, from += kStepBytes<F>, to += kStepBytes<Decoded>)
        FXLATHE_UNROLL for (int at = 0; at < kLine; at += kVectorBytes)
          Product::template decode<F>(from + at, to + at);
    }
  }
};

// Calls `run` with all the weights if they prepare their input alike, and else with each in turn.
// Only the data can tell, and one plan serves every model of a class.
FXLATHE_INLINE void with_shared_input(const LinearArgs& a, auto&& run) {
  const auto columns = [&](int i) { return a.shape.columns(a.weights[i].data, a.weights[i].rows); };
  const int64_t bytes = a.shape.columns_bytes();
  int count = 0;
  for (; count < 3 && a.weights[count].data; ++count) prefetch(columns(count), bytes);
  bool shared = true;
  for (int i = 1; i < count; ++i) shared = shared && !std::memcmp(columns(0), columns(i), bytes);
  for (int i = 0; i < (shared ? 1 : count); ++i) {
    LinearArgs some = a;
    if (!shared) {
      some.weights[0] = a.weights[i];
      some.weights[1] = some.weights[2] = {};
      some.gated = false;
    }
    if (i > 0) {
      some.residual = nullptr;
      if (a.gated) {
        some.activation = Activation::kNone;
        some.residual = some.weights[0].y = a.weights[0].y;
      }
    }
    run(some, i > 0);
  }
}

}  // namespace fxlathe::FXLATHE_ISA
