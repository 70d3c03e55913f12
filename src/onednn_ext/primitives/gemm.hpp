// One matrix product, on oneDNN's matmul primitive unless it is too small to repay the call.
#pragma once

#include "fused/small_gemm.hpp"
#include "primitives/primitive.hpp"

namespace trainrt {

class Gemm {
 public:
  explicit Gemm(const GemmShape& shape, bool always_onednn = false);

  void operator()(const float* a, const float* b, const float* bias, float* c, void* scratch);

  const GemmShape& shape() const { return shape_; }
  int64_t scratch_bytes() const;
  std::string implementation() const;

 private:
  GemmShape shape_;
  Call call_;  // empty for a small product
  bool turns_back_ = true;
};

}  // namespace trainrt
