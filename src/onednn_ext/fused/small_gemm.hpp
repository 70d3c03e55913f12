// Matrix products whose operands fit the cache. A call to oneDNN costs half a microsecond and an
// allocation, and each new shape 0.3 ms of code generation: more than such a product itself.
#pragma once

#include <compare>
#include <cstdint>

namespace trainrt {

// A packed B is [ceil(n / kPanelColumns), round_up(k, kPanelRows), kPanelColumns], zero-padded:
// the layout that oneDNN's matmul reads without copying.
constexpr int64_t kPanelColumns = 64;
constexpr int64_t kPanelRows = 16;

struct MatrixStrides {
  int64_t row = 0;
  int64_t column = 1;
  auto operator<=>(const MatrixStrides&) const = default;
};

// C[m, n] = A[m, k] B[k, n] + bias[n]. The rows of C are dense.
struct GemmShape {
  int64_t m = 0, n = 0, k = 0;
  MatrixStrides a{}, b{}, c{};
  bool packed_b = false;
  bool bias = false;
  bool accumulate = false;  // add to C
  auto operator<=>(const GemmShape&) const = default;
};

// Floats of scratch memory that small_gemm needs.
int64_t small_gemm_scratch(const GemmShape& shape);

// Of a packed B. The result is the same.
enum class PanelOrder { kFirstToLast, kLastToFirst };

void small_gemm(const GemmShape& shape, const float* a, const float* b, const float* bias, float* c,
                float* scratch, PanelOrder order = PanelOrder::kFirstToLast);

// Writes B[k, n] as panels.
void pack_panels(const float* b, MatrixStrides strides, int64_t k, int64_t n, float* panels);

}  // namespace trainrt
