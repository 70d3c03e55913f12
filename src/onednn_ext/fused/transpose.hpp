// fused/transpose-inl.hpp, for code that is not compiled for each instruction set.
#pragma once

#include <cstdint>

namespace trainrt {

// to[j * to_stride + i] = from[i * from_stride + j], for i < rows and j < columns.
void transpose_matrix(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride);

}  // namespace trainrt
