// Rows of tensors of four dimensions.
#pragma once

#include "rowwise.h"

namespace fxlathe::FXLATHE_ISA {

using Sizes = int64_t[4];
using RowIndex = int64_t[3];

// Strides are in elements. The last must be 1, unless the kernel says otherwise.
template <class Void, class Type = DType>
struct Strided {
  Void* data;
  Type type;
  int64_t strides[4];
  FXLATHE_FIELDS(data, type, strides)
};

template <class Tensor>
FXLATHE_INLINE int64_t start_of(const Tensor& x, const RowIndex& index) {
  return index[0] * x.strides[0] + index[1] * x.strides[1] + index[2] * x.strides[2];
}

inline int64_t rows_of(const Sizes& sizes) { return sizes[0] * sizes[1] * sizes[2]; }
inline bool worth_threads(const Sizes& sizes) { return rows_of(sizes) * sizes[3] >= 1 << 14; }

// Calls `body` with the index of each row in this thread's share.
template <class Body>
FXLATHE_INLINE void for_rows(const Sizes& sizes, const Team& team, Body&& body) {
  const auto [begin, end] = team.share(rows_of(sizes));
  if (begin == end) return;
  RowIndex index = {begin / sizes[2] / sizes[1], begin / sizes[2] % sizes[1], begin % sizes[2]};
  for (int64_t row = begin; row < end; ++row) {
    body(index);
    for (int d = 2; ++index[d] == sizes[d] && d > 0; --d) index[d] = 0;
  }
}

}  // namespace fxlathe::FXLATHE_ISA
