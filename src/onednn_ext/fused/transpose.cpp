#include "fused/transpose.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/transpose.cpp"
#include <hwy/foreach_target.h>

#include "fused/transpose-inl.hpp"

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(transpose);

void transpose_matrix(const float* from, int64_t from_stride, int64_t rows, int64_t columns,
                      float* to, int64_t to_stride) {
  HWY_DYNAMIC_DISPATCH(transpose)(from, from_stride, rows, columns, to, to_stride);
}

}  // namespace trainrt
#endif
