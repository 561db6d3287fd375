// Cuts tensors of any strides and type into tiles, which it reads and writes as floats or int64.
#pragma once

#include "rowwise.h"

#define FXLATHE_SIMD _Pragma("omp simd")

namespace fxlathe::FXLATHE_ISA {

FXLATHE_ENUM(Element, kFloat32, kBfloat16, kFloat16, kBool, kInt32, kInt64)

constexpr int kMostAxes = 8;

// Where a tile lies in one tensor, in elements.
struct Patch {
  int64_t start, row_step, col_step;
};

// A tile is a piece of a long row, or several short rows, which registers hold end to end.
class Tiles {
 public:
  // Small enough for a program's registers to stay in the first cache.
  static constexpr int64_t kElements = 512;

  // Walks the axes from `first` on. Sizes of 1 are known only now, and make no rows or columns.
  Tiles(const int64_t* sizes, int first, int rank, bool whole_rows)
      : sizes_(sizes), first_(first), rank_(rank), col_axis_(rank - 1) {
    while (!whole_rows && col_axis_ > first && sizes[col_axis_] == 1) --col_axis_;
    for (int axis = first; axis < col_axis_; ++axis)
      if (sizes[axis] > 1) row_axis_ = axis;
    for (int axis = 0; axis < rank; ++axis) steps_[axis] = 1;
    steps_[col_axis_] = max<int64_t>(whole_rows ? sizes[col_axis_] : min(sizes[col_axis_], kElements), 1);
    if (row_axis_ >= 0) steps_[row_axis_] = max<int64_t>(kElements / steps_[col_axis_], 1);
  }

  void for_each(Team& team, auto&& body) {
    int64_t counts[kMostAxes], total = 1;
    for (int axis = first_; axis < rank_; ++axis) total *= counts[axis] = ceil_div(sizes_[axis], steps_[axis]);
    team.for_ranges(total, 1, [&](Range tiles) {
      std::fill_n(index, kMostAxes, 0);
      for (int64_t axis = rank_ - 1, left = tiles.begin; left; left /= counts[axis--])
        index[axis] = left % counts[axis] * steps_[axis];
      for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
        rows = row_axis_ < 0 ? 1 : min(steps_[row_axis_], sizes_[row_axis_] - index[row_axis_]);
        cols = min(steps_[col_axis_], sizes_[col_axis_] - index[col_axis_]);
        body();
        for (int axis = rank_ - 1; axis >= first_ && (index[axis] += steps_[axis]) >= sizes_[axis];)
          index[axis--] = 0;
      }
    });
  }

  Patch patch(const int64_t* strides) const {
    int64_t start = 0;
    for (int axis = 0; axis < rank_; ++axis) start += index[axis] * strides[axis];
    return {start, row_axis_ < 0 ? 0 : strides[row_axis_], strides[col_axis_]};
  }

  // Whether floats there can stand for a register, which is read and written in whole vectors.
  bool is_dense(Patch at) const {
    return at.col_step == 1 && (rows == 1 || at.row_step == cols) && rows * cols % kLanes == 0;
  }

  int64_t index[kMostAxes] = {}, rows = 0, cols = 0;

 private:
  const int64_t* const sizes_;
  const int first_, rank_;
  int col_axis_, row_axis_ = -1;
  int64_t steps_[kMostAxes];
};

// Calls `body` with `data` as a pointer to its elements. Floats never pass as integers.
template <class T>
FXLATHE_INLINE void with_element(Element type, auto* data, auto&& body) {
  if (type == Element::kInt64) body(as<int64_t>(data));
  else if (type == Element::kInt32) body(as<int32_t>(data));
  else if (type == Element::kBool) body(as<uint8_t>(data));
  else if constexpr (std::is_same_v<T, float>) with_type(DType(type), data, body);
}

// A register has room for a vector past its end.
template <class T>
FXLATHE_INLINE void fill(T* to, int64_t count, T value) {
  const Vector<T> all = value - Vector<T>{};
  for (int64_t i = 0; i < count; i += sizeof all / sizeof value) store(to + i, all);
}

template <class T, class From>
FXLATHE_INLINE void read_run(const From* from, int64_t step, int64_t count, T* to) {
  const auto at = [=](int64_t i) {
    if constexpr (std::is_enum_v<From>) return load_floats(from + i, 1)[0];
    else return T(from[i]);
  };
  int64_t i = 0;
  if (step == 0) return fill(to, count, at(0));
  if constexpr (!std::is_integral_v<From>) {
    for (; step == 1 && i + kLanes <= count; i += kLanes) store(to + i, load_floats(from + i));
  } else if (step == 1) {
    FXLATHE_SIMD for (int64_t k = 0; k < count; ++k) to[k] = at(k);
    return;
  }
  for (; i < count; ++i) to[i] = at(i * step);
}

// With a step of 0 the values are all the same, as a reduction leaves them.
template <class T, class To>
FXLATHE_INLINE void write_run(To* to, int64_t step, int64_t count, const T* from) {
  int64_t i = 0;
  if constexpr (!std::is_integral_v<To>) {
    for (; step == 1 && i + kLanes <= count; i += kLanes) store_floats(to + i, load<F32>(from + i));
  } else if (step == 1) {
    FXLATHE_SIMD for (int64_t k = 0; k < count; ++k) to[k] = To(from[k]);
    return;
  }
  for (; i < (step ? count : 1); ++i) {
    if constexpr (std::is_enum_v<To>) store_floats(to + i * step, splat(from[i]), 1);
    else to[i * step] = To(from[i]);
  }
}

// Calls `body(start in memory, start in the register, count)` for each run of a tile. `places`, if
// not null, has a further offset for each element. One that is the same along a row keeps it whole.
FXLATHE_INLINE void for_runs(const Tiles& tile, Patch at, const int64_t* places, auto&& body) {
  const int64_t cols = tile.cols, rows = tile.rows;
  for (int64_t row = 0; row < rows; ++row) {
    int64_t differ = places && at.col_step == 0;
    if (places && !differ) {
      const int64_t* const own = places + row * cols;
      _Pragma("omp simd reduction(|:differ)") for (int64_t k = 0; k < cols; ++k) differ |= own[k] ^ own[0];
    }
    const int64_t count = differ ? 1 : cols;
    for (int64_t k = 0; k < cols; k += count) {
      const int64_t place = places ? places[row * cols + k] : 0;
      if (place >= 0) body(at.start + row * at.row_step + k * at.col_step + place, row * cols + k, count);
    }
  }
}

}  // namespace fxlathe::FXLATHE_ISA
