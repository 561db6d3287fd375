// Rows of floats that lie one stride apart.
#pragma once

#include "rows/rowwise.h"

namespace fxlathe::FXLATHE_ISA {

struct Matrix {
  const char* data;
  DType type;
  int64_t stride;
  FXLATHE_FIELDS(data, type, stride)

  const char* at(int64_t row) const { return data ? data + row * stride * size_of(type) : nullptr; }
};

}  // namespace fxlathe::FXLATHE_ISA
