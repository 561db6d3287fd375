// Rows of tensors of four dimensions.
#pragma once

#include "rowwise.h"

namespace fxlathe::FXLATHE_ISA {

using Sizes = int64_t[4];

// A place in the first three dimensions, which are named as in attention.
struct Row {
  int64_t batch, head, position;
};

// Strides are in elements. The last must be 1, unless the kernel says otherwise.
template <class Element, class Types = DType>
struct Strided {
  Element* data;
  Types type;
  int64_t strides[4];
  FXLATHE_FIELDS(data, type, strides)
};

FXLATHE_INLINE int64_t start_of(const auto& x, Row row) {
  return row.batch * x.strides[0] + row.head * x.strides[1] + row.position * x.strides[2];
}

inline int64_t rows_of(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }
inline bool worth_threads(const Sizes& sizes) { return rows_of(sizes) * sizes[3] >= 1 << 14; }

// One phase, which calls `body` with each row. A thread takes at least `grain` of them.
FXLATHE_INLINE void for_rows(const Sizes& sizes, int64_t grain, Team& team, auto&& body) {
  team.for_ranges(rows_of(sizes), grain, [&](Range rows) __attribute__((always_inline)) {
    const auto [begin, end] = rows;
    Row row = {begin / sizes[2] / sizes[1], begin / sizes[2] % sizes[1], begin % sizes[2]};
    for (int64_t left = end - begin; left; --left) {
      body(row);
      if (++row.position == sizes[2]) row = {row.batch, row.head + 1, 0};
      if (row.head == sizes[1]) row = {row.batch + 1, 0, 0};
    }
  });
}

FXLATHE_INLINE void for_rows(const Sizes& sizes, Team& team, auto&& body) {
  for_rows(sizes, ceil_div(1 << 12, max<int64_t>(sizes[3], 1)), team, body);
}

}  // namespace fxlathe::FXLATHE_ISA
