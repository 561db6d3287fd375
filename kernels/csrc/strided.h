// Rows of tensors of up to four dimensions, whose last is dense.
#pragma once

#include "rowwise.h"

namespace fxlathe::FXLATHE_ISA {

struct Strided {
  void* data;
  DType type;
  int64_t stride[3];

  int64_t at(const int64_t (&index)[3]) const {
    return index[0] * stride[0] + index[1] * stride[1] + index[2] * stride[2];
  }
};

struct Extent {
  int64_t size[3], cols;

  int64_t rows() const { return size[0] * size[1] * size[2]; }
  bool worth_threads() const { return rows() * cols >= 1 << 14; }

  // Calls `body` with the index of each row in this thread's share.
  template <class Body>
  FXLATHE_INLINE void for_rows(const Team& team, Body&& body) const {
    const Range mine = team.share(rows());
    if (mine.begin == mine.end) return;
    int64_t index[3] = {mine.begin / size[2] / size[1], mine.begin / size[2] % size[1],
                        mine.begin % size[2]};
    for (int64_t row = mine.begin; row < mine.end; ++row) {
      body(index);
      for (int d = 2; ++index[d] == size[d] && d > 0; --d) index[d] = 0;
    }
  }
};

}  // namespace fxlathe::FXLATHE_ISA
