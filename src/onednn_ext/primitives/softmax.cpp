// oneDNN's softmax primitive, plain or logarithmic, over the rows of x[rows, width].
#include <cmath>

#include "fused/instructions.hpp"
#include "primitives/stock_kernel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "primitives/softmax.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

// Turns y = softmax(x) into its logarithm. That differs from x by a constant, which the largest
// element gives accurately.
void take_logarithm(const float* x, float* y, int64_t width) {
  Vec top = splat(-kInfinity), top_share = splat(0);
  for_each_vector(width, [&](auto at) TRAINRT_INLINE {
    top = hn::Max(top, at.load(x, -kInfinity));
    top_share = hn::Max(top_share, at.load(y, 0));
  });
  top = hn::MaxOfLanes(df, top);
  const Vec offset = splat(std::log(hn::ReduceMax(df, top_share)));
  for_each_vector(width, [&](auto at) TRAINRT_INLINE { at.store(at.load(x) - top + offset, y); });
}

void pull_back_row(const float* y, const float* g, float* to_x, int64_t width, bool logarithm) {
  Vec total = splat(0);
  for_each_vector(width, [&](auto at) TRAINRT_INLINE {
    total += logarithm ? at.load(g, 0) : at.load(g, 0) * at.load(y, 0);
  });
  total = hn::SumOfLanes(df, total);
  for_each_vector(width, [&](auto at) TRAINRT_INLINE {
    const Vec output = at.load(y), gradient = at.load(g);
    at.store(logarithm ? gradient - exp(output) * total : output * (gradient - total), to_x);
  });
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

HWY_EXPORT(take_logarithm);
HWY_EXPORT(pull_back_row);

constexpr int kAxis = 1;
constexpr int64_t kElementsToDivide = 1 << 13;

class SoftmaxKernel : public StockKernel {
 protected:
  SoftmaxKernel(const Spec& spec, const Dims& shape)
      : StockKernel(spec),
        algorithm_(spec.get("log") ? dnnl::algorithm::softmax_log
                                   : dnnl::algorithm::softmax_accurate),
        size_(spec[0].size()),
        data_(dense_desc(shape)) {
    require(shape.size() == 2, "softmax takes rows");
    width_ = shape[kAxis];
  }

  dnnl::softmax_forward::primitive_desc forward(dnnl::prop_kind kind,
                                                dnnl::algorithm algorithm) const {
    return {engine(), kind, algorithm, data_, data_, kAxis, default_attributes()};
  }

  // Calls visit(start) for each row, on as many threads as oneDNN may use.
  template <class Visit>
  void for_each_row(const Visit& visit) const {
#pragma omp parallel for schedule(static) if (size_ > kElementsToDivide)
    for (int64_t start = 0; start < size_; start += width_) visit(start);
  }

  // The primitive's exp drops NaN. A row with NaN or +inf in it has no softmax at all.
  void spread_nan(const float* x, float* result) const {
    int64_t done = 0;
    Domain{kNumbers.low, kFinite.high}.for_each_outside(x, size_, [&](int64_t i) {
      if (i < done) return;
      done = (i / width_ + 1) * width_;
      std::fill(result + done - width_, result + done, kNaN);
    });
  }

  dnnl::algorithm algorithm_;
  int64_t size_, width_;
  dnnl::memory::desc data_;
};

// The primitive's own logarithm is off by about 2e-6, which would scale every gradient behind a
// cross-entropy. So forward always runs the plain softmax, and takes the logarithm itself.
class SoftmaxForward final : public SoftmaxKernel {
  enum { kX, kY };

 public:
  explicit SoftmaxForward(const Spec& spec) : SoftmaxKernel(spec, common_shape(spec, {kX, kY})) {
    wrap({forward(propagation(spec), dnnl::algorithm::softmax_accurate),
          {DNNL_ARG_SRC, DNNL_ARG_DST}});
  }

  void run(const Frame& frame) override {
    call_({frame.at(kX), frame.at(kY)}, scratchpad_.in(frame));
    if (algorithm_ == dnnl::algorithm::softmax_log) {
      const auto logarithm = HWY_DYNAMIC_POINTER(take_logarithm);
      for_each_row([&](int64_t at) { logarithm(frame.at(kX) + at, frame.at(kY) + at, width_); });
    }
    spread_nan(frame.at(kX), frame.at(kY));
  }
};

class SoftmaxBackward final : public SoftmaxKernel {
  enum { kY, kYGradient, kXGradient };

 public:
  explicit SoftmaxBackward(const Spec& spec)
      : SoftmaxKernel(spec, common_shape(spec, {kY, kYGradient, kXGradient})) {
    wrap({dnnl::softmax_backward::primitive_desc(
              engine(), algorithm_, data_, data_, data_, kAxis,
              forward(dnnl::prop_kind::forward_training, algorithm_), default_attributes()),
          {DNNL_ARG_DST, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC}});
    has_jit_code_ = !call_.implementation().starts_with("ref");
  }

  void run(const Frame& frame) override {
    const float *y = frame.at(kY), *g = frame.at(kYGradient);
    float* to_x = frame.at(kXGradient);
    const bool logarithm = algorithm_ == dnnl::algorithm::softmax_log;
    if (has_jit_code_) {
      call_({y, g, to_x}, scratchpad_.in(frame));
      if (logarithm) spread_nan(y, to_x);
    } else {
      const auto pull_back = HWY_DYNAMIC_POINTER(pull_back_row);
      for_each_row([&](int64_t at) { pull_back(y + at, g + at, to_x + at, width_, logarithm); });
    }
  }

  std::string implementation() const override {
    return has_jit_code_ ? SoftmaxKernel::implementation() : "softmax_backward:" + vector_target();
  }

 private:
  bool has_jit_code_;  // only on AVX-512; the reference code would be an unfair baseline
};

const bool registered = register_stock<SoftmaxForward>("onednn_softmax") &&
                        register_stock<SoftmaxBackward>("onednn_softmax_backward");

}  // namespace
}  // namespace trainrt
#endif
