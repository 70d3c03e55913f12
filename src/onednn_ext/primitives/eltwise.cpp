// oneDNN's eltwise primitive: a function of each element, and its gradient.
#include <cmath>

#include "primitives/stock_kernel.hpp"

namespace trainrt {
namespace {

using Algorithm = dnnl::algorithm;

struct Function {
  Algorithm algorithm;
  int kept;  // what backward reads: DNNL_ARG_SRC or DNNL_ARG_DST
  // The value outside `domain`. Null if the primitive is right everywhere.
  float (*exact)(float) = nullptr;
  Domain domain = kNumbers;
};

const Function& find_function(const Spec& spec) {
  constexpr auto keep_nan = [](float x) { return x; };
  static const std::map<std::string, Function> functions = {
      {"relu", {Algorithm::eltwise_relu_use_dst_for_bwd, DNNL_ARG_DST, keep_nan}},
      {"sigmoid", {Algorithm::eltwise_logistic_use_dst_for_bwd, DNNL_ARG_DST, keep_nan}},
      {"exp",
       {Algorithm::eltwise_exp_use_dst_for_bwd,
        DNNL_ARG_DST,
        [](float x) { return std::exp(x); },
        {kNumbers.low, 88}}},
      {"tanh", {Algorithm::eltwise_tanh_use_dst_for_bwd, DNNL_ARG_DST}},
      {"sqrt", {Algorithm::eltwise_sqrt_use_dst_for_bwd, DNNL_ARG_DST}},
      {"abs", {Algorithm::eltwise_abs, DNNL_ARG_SRC}},
  };
  return chosen(spec, "function", functions);
}

class EltwiseKernel : public StockKernel {
 protected:
  explicit EltwiseKernel(const Spec& spec)
      : StockKernel(spec),
        function_(find_function(spec)),
        size_(spec[0].size()),
        data_(dense_desc({size_})) {}

  dnnl::eltwise_forward::primitive_desc forward(dnnl::prop_kind kind) const {
    return {engine(), kind, function_.algorithm, data_, data_, 0.0f, 0.0f, default_attributes()};
  }

  const Function& function_;
  int64_t size_;
  dnnl::memory::desc data_;
};

class EltwiseForward final : public EltwiseKernel {
  enum { kX, kY };

 public:
  explicit EltwiseForward(const Spec& spec) : EltwiseKernel(spec) {
    common_shape(spec, {kX, kY});
    wrap({forward(propagation(spec)), {DNNL_ARG_SRC, DNNL_ARG_DST}});
  }

  void run(const Frame& frame) override {
    const float* x = frame.at(kX);
    float* y = frame.at(kY);
    call_({x, y}, scratchpad_.in(frame));
    if (!function_.exact) return;
    function_.domain.for_each_outside(x, size_, [&](int64_t i) { y[i] = function_.exact(x[i]); });
  }
};

class EltwiseBackward final : public EltwiseKernel {
  enum { kKept, kYGradient, kXGradient };

 public:
  explicit EltwiseBackward(const Spec& spec) : EltwiseKernel(spec) {
    common_shape(spec, {kKept, kYGradient, kXGradient});
    wrap({dnnl::eltwise_backward::primitive_desc(
              engine(), function_.algorithm, data_, data_, data_, 0.0f, 0.0f,
              forward(dnnl::prop_kind::forward_training), default_attributes()),
          {function_.kept, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC}});
  }

  void run(const Frame& frame) override {
    const float *kept = frame.at(kKept), *g = frame.at(kYGradient);
    float* to_x = frame.at(kXGradient);
    call_({kept, g, to_x}, scratchpad_.in(frame));
    if (function_.algorithm == Algorithm::eltwise_relu_use_dst_for_bwd) {
      // The primitive multiplies by 0 or 1, but ReLU must stop an infinite gradient like sqrt's.
      kFinite.for_each_outside(g, size_, [&](int64_t i) { to_x[i] = kept[i] <= 0 ? 0 : g[i]; });
    } else if (function_.algorithm == Algorithm::eltwise_abs) {
      // In PyTorch the sign of NaN is 0.
      kNumbers.for_each_outside(kept, size_, [&](int64_t i) { to_x[i] = 0 * g[i]; });
    }
  }
};

const bool registered = register_stock<EltwiseForward>("onednn_eltwise") &&
                        register_stock<EltwiseBackward>("onednn_eltwise_backward");

}  // namespace
}  // namespace trainrt
