#include "fused/recurrent/product.hpp"

#include <algorithm>

namespace trainrt {

LayerProduct LayerProduct::with_weights(GemmShape shape, const Dims& sizes, int members) {
  LayerProduct product;
  product.sizes_ = sizes;
  const int64_t columns = shape.n;
  const int64_t column_stride = shape.packed_b ? round_up(shape.k, kPanelRows) : shape.b.column;
  for (int member = 0; member < members; ++member) {
    const Range own = Share{member, members}.of(columns, kPanelColumns);
    shape.n = own.size();
    product.add({.b = own.begin * column_stride, .bias = own.begin, .c = own.begin}, shape,
                &GemmShape::m);
  }
  return product;
}

LayerProduct LayerProduct::over_rows(GemmShape shape, const Dims& sizes, int members) {
  LayerProduct product;
  product.sizes_ = sizes;
  const int64_t rows = shape.m;
  for (int member = 0; member < members; ++member) {
    const Range own = Share{member, members}.of(rows, kPanelRows);
    shape.m = own.size();
    product.add({.a = own.begin * shape.a.row, .c = own.begin * shape.c.row}, shape, &GemmShape::k);
  }
  return product;
}

void LayerProduct::add(Part part, GemmShape shape, int64_t GemmShape::* extent) {
  // The members are the threads; oneDNN must start none of its own.
  const LibraryThreads one_each(1);
  for (const int64_t size : sizes_) {
    shape.*extent = size;
    part.gemms.emplace_back(shape);
  }
  parts_.push_back(std::move(part));
}

size_t LayerProduct::position(int64_t rows) const {
  return std::ranges::lower_bound(sizes_, rows) - sizes_.begin();
}

void LayerProduct::operator()(int member, int64_t rows, const float* a, const float* b,
                              const float* bias, float* c, std::byte* scratch) {
  Part& part = parts_[member];
  part.gemms[position(rows)](a + part.a, b + part.b, bias ? bias + part.bias : nullptr, c + part.c,
                             scratch);
}

int64_t LayerProduct::scratch_bytes() const {
  int64_t bytes = 0;
  for (const Part& part : parts_) {
    for (const Gemm& gemm : part.gemms) bytes = std::max(bytes, gemm.scratch_bytes());
  }
  return bytes;
}

}  // namespace trainrt
