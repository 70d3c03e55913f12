#include "primitives/gemm.hpp"

#include "fused/instructions.hpp"
#include "primitives/primitive_cache.hpp"

namespace trainrt {
namespace {

// Multiplications. From here up, oneDNN's fixed costs are under one percent.
constexpr double kSmallProducts = 1 << 24;

// The stride of an axis of extent 1 means nothing, but oneDNN picks its code by it.
dnnl::memory::desc matrix_desc(int64_t rows, int64_t columns, MatrixStrides strides) {
  if (rows == 1) strides.row = strides.column == 1 ? columns : 1;
  if (columns == 1) strides = {rows == 1 ? 1 : strides.row, 1};
  return strided_desc({rows, columns}, {strides.row, strides.column});
}

Primitive make_matmul(const GemmShape& shape) {
  dnnl::primitive_attr attributes = default_attributes();
  if (shape.accumulate) {
    dnnl::post_ops add_to_c;
    add_to_c.append_sum();
    attributes.set_post_ops(add_to_c);
  }
  const dnnl::memory::desc b =
      shape.packed_b ? dnnl::memory::desc({shape.k, shape.n}, dnnl::memory::data_type::f32,
                                          dnnl::memory::format_tag::BA16a64b)
                     : matrix_desc(shape.k, shape.n, shape.b);
  return {dnnl::matmul::primitive_desc(engine(), matrix_desc(shape.m, shape.k, shape.a), b,
                                       shape.bias ? dense_desc({1, shape.n}) : dnnl::memory::desc(),
                                       matrix_desc(shape.m, shape.n, shape.c), attributes),
          {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS, DNNL_ARG_DST}};
}

}  // namespace

Gemm::Gemm(const GemmShape& shape, bool always_onednn) : shape_(shape) {
  static auto& cache = *new PrimitiveCache<GemmShape>;
  // oneDNN would leave the result of an empty sum unwritten.
  const double products = static_cast<double>(shape.m) * shape.n * shape.k;
  if (products > (always_onednn ? 0 : kSmallProducts)) {
    call_ = cache.get(shape, [&] { return make_matmul(shape); });
  }
}

void Gemm::operator()(const float* a, const float* b, const float* bias, float* c, void* scratch) {
  if (call_) return call_({a, b, bias, c}, scratch);
  // If B is larger than the cache, each call starts on the part that the last one left there.
  turns_back_ = !turns_back_;
  small_gemm(shape_, a, b, bias, c, static_cast<float*>(scratch),
             turns_back_ ? PanelOrder::kLastToFirst : PanelOrder::kFirstToLast);
}

int64_t Gemm::scratch_bytes() const {
  return call_ ? call_.scratch_bytes() : small_gemm_scratch(shape_) * int64_t{sizeof(float)};
}

std::string Gemm::implementation() const {
  return call_ ? call_.implementation() : "small_gemm:" + vector_target();
}

}  // namespace trainrt
