// oneDNN's pooling, batch normalisation and LRN on channels-last images, forward and backward.
// Only kernels="onednn" uses them.
#include <cmath>

#include "fused/conditioning.hpp"
#include "fused/image/taps.hpp"
#include "primitives/image.hpp"
#include "primitives/stock_kernel.hpp"

namespace trainrt {
namespace {

class ImageKernel : public StockKernel {
 public:
  int64_t workspace_bytes() const override { return workspace_bytes_; }

 protected:
  explicit ImageKernel(const Spec& spec) : StockKernel(spec), backward_(spec.get("backward")) {}

  void wrap(const dnnl::primitive_desc& descriptor, std::vector<int> arguments) {
    StockKernel::wrap({descriptor, std::move(arguments)});
    workspace_bytes_ = static_cast<int64_t>(descriptor.workspace_desc().get_size());
  }

  bool backward_;

 private:
  int64_t workspace_bytes_ = 0;
};

// Forward: x -> y, workspace. Backward: dy, workspace -> dx.
class Pooling final : public ImageKernel {
 public:
  explicit Pooling(const Spec& spec) : ImageKernel(spec) {
    const Dims &x = spec.dense(backward_ ? 2 : 0).shape, &y = spec.dense(backward_ ? 0 : 1).shape;
    const Dims &kernel = spec.get<Dims>("kernel"), &stride = spec.get<Dims>("stride"),
               &before = spec.get<Dims>("padding");
    Dims gaps, after;
    for (size_t axis = 0; axis < 2; ++axis) {
      gaps.push_back(spec.get<Dims>("dilation").at(axis) - 1);
      const int64_t reach =
          (y.at(1 + axis) - 1) * stride.at(axis) + (kernel.at(axis) - 1) * (gaps[axis] + 1) + 1;
      after.push_back(std::max<int64_t>(reach - before.at(axis) - x.at(1 + axis), 0));
    }
    const auto& rule = spec.get<std::string>("rule");
    const auto algorithm = rule == "window"          ? dnnl::algorithm::pooling_avg_exclude_padding
                           : rule == "padded_window" ? dnnl::algorithm::pooling_avg_include_padding
                                                     : dnnl::algorithm::pooling_max;
    const dnnl::pooling_forward::primitive_desc forward(
        engine(), propagation(spec), algorithm, image_desc(x), image_desc(y), stride, kernel, gaps,
        before, after, default_attributes());
    if (!backward_) {
      wrap(forward, {DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_WORKSPACE});
      if (algorithm != dnnl::algorithm::pooling_max) return;
      x_ = spec[0];
      down_ = Taps(spec, 0, x[1], y[1], Taps::Direction::kTransposed);
      across_ = Taps(spec, 1, x[2], y[2], Taps::Direction::kTransposed);
      return;
    }
    wrap(dnnl::pooling_backward::primitive_desc(engine(), algorithm, image_desc(x), image_desc(y),
                                                stride, kernel, gaps, before, after, forward,
                                                default_attributes()),
         {DNNL_ARG_DIFF_DST, DNNL_ARG_WORKSPACE, DNNL_ARG_DIFF_SRC});
  }

  void run(const Frame& frame) override {
    call_({frame.at(0), frame.at(1), frame.at(2)}, frame.scratch);
    if (x_) mend_maxima(frame.at(0), frame.at(1));
  }

 private:
  // oneDNN's maximum skips NaN, and starts from the lowest finite number.
  void mend_maxima(const float* x, float* y) const {
    const int64_t height = x_.shape[1], width = x_.shape[2], channels = x_.shape[3];
    kFinite.for_each_outside(x, x_.size(), [&](int64_t i) {
      const int64_t pixel = i / channels, image = pixel / width / height;
      for (const Tap& row : down_[pixel / width % height]) {
        for (const Tap& column : across_[pixel % width]) {
          const int64_t window =
              (image * down_.inputs() + row.index) * across_.inputs() + column.index;
          float& largest = y[window * channels + i % channels];
          if (std::isnan(x[i]) || largest == kFinite.low) largest = x[i];
        }
      }
    });
  }

  Operand x_;           // present for the forward pass of max pooling
  Taps down_, across_;  // the windows that hold each input
};

// oneDNN's first choice has barriers that spin without ever yielding, which costs a time slice each
// when cores are shared. Its next one is the same method without them.
template <class Describe>
auto without_spinning(const Describe& describe) {
  auto descriptor = describe();
  do {
    if (std::string_view(descriptor.impl_info_str()).starts_with("bnorm_tbb_jit"))
      return descriptor;
  } while (descriptor.next_impl());
  return describe();
}

// Forward: x, weight, bias, mean, variance -> y, where the batch's statistics are written too.
// Backward: x, weight, dy, mean, variance -> dx, dweight, dbias.
class BatchNorm final : public ImageKernel {
 public:
  explicit BatchNorm(const Spec& spec)
      : ImageKernel(spec),
        channel_count_(spec.dense(0).shape.at(3)),
        size_(spec[0].size()),
        eps_(spec.get<double>("eps")),
        uses_batch_statistics_(spec.get("batch_statistics")) {
    using Flags = dnnl::normalization_flags;
    const auto image = image_desc(spec.dense(0).shape);
    const auto eps = static_cast<float>(eps_);
    // Backward needs use_global_stats too, or it would differentiate through the statistics.
    const Flags flags = Flags::use_scale | Flags::use_shift |
                        (uses_batch_statistics_ ? Flags::none : Flags::use_global_stats);
    const auto forward = without_spinning([&] {
      return dnnl::batch_normalization_forward::primitive_desc(
          engine(), propagation(spec), image, image, eps, flags, default_attributes());
    });
    if (!backward_) {
      wrap(forward, {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_SHIFT, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE,
                     DNNL_ARG_DST});
      return;
    }
    // prop_kind::backward_data would ignore the weight.
    wrap(without_spinning([&] {
           return dnnl::batch_normalization_backward::primitive_desc(
               engine(), dnnl::prop_kind::backward, image, image, image, eps, flags, forward,
               default_attributes());
         }),
         {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_DIFF_DST, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE,
          DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_SCALE, DNNL_ARG_DIFF_SHIFT});
  }

  void run(const Frame& frame) override {
    void* const* p = frame.operands;
    backward_ ? call_({p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7]}, frame.scratch)
              : call_({p[0], p[1], p[2], p[3], p[4], p[5]}, frame.scratch);
    for (int64_t channel = 0; uses_batch_statistics_ && channel < channel_count_; ++channel) {
      if (!is_ill_conditioned(frame.at(kMean)[channel], frame.at(kVariance)[channel])) continue;
      backward_ ? recompute_backward(frame, channel) : recompute_forward(frame, channel);
    }
  }

 private:
  enum { kX, kWeight, kBias, kMean, kVariance, kY };
  enum { kDy = kBias, kDx = kY, kDWeight, kDBias };

  // The mean of term(i) over the offsets i of one channel's elements, in float64.
  template <class Term>
  double compute_mean(int64_t channel, const Term& term) const {
    double sum = 0;
    for (int64_t i = channel; i < size_; i += channel_count_) sum += term(i);
    return sum / static_cast<double>(size_ / channel_count_);
  }

  std::pair<double, double> compute_moments(const float* x, int64_t channel) const {
    const double mean = compute_mean(channel, [&](int64_t i) { return x[i]; });
    return {mean, compute_mean(channel, [&](int64_t i) { return (x[i] - mean) * (x[i] - mean); })};
  }

  void recompute_forward(const Frame& frame, int64_t channel) const {
    const float* x = frame.at(kX);
    const auto [mean, variance] = compute_moments(x, channel);
    frame.at(kMean)[channel] = static_cast<float>(mean);
    frame.at(kVariance)[channel] = static_cast<float>(variance);
    const double scale = frame.at(kWeight)[channel] / std::sqrt(variance + eps_);
    for (int64_t i = channel; i < size_; i += channel_count_) {
      frame.at(kY)[i] = static_cast<float>((x[i] - mean) * scale + frame.at(kBias)[channel]);
    }
  }

  void recompute_backward(const Frame& frame, int64_t channel) const {
    const float *x = frame.at(kX), *dy = frame.at(kDy);
    const auto [mean, variance] = compute_moments(x, channel);
    const double factor = 1 / std::sqrt(variance + eps_);
    const auto normalize_element = [&](int64_t i) { return (x[i] - mean) * factor; };
    const double offset = compute_mean(channel, [&](int64_t i) { return dy[i]; });
    const double slope =
        compute_mean(channel, [&](int64_t i) { return dy[i] * normalize_element(i); });
    frame.at(kDWeight)[channel] = static_cast<float>(slope * (size_ / channel_count_));
    const double scale = frame.at(kWeight)[channel] * factor;
    for (int64_t i = channel; i < size_; i += channel_count_) {
      frame.at(kDx)[i] =
          static_cast<float>(scale * (dy[i] - offset - slope * normalize_element(i)));
    }
  }

  int64_t channel_count_, size_;
  double eps_;
  bool uses_batch_statistics_;
};

// Forward: x -> y, workspace. Backward: x, dy, workspace -> dx.
class LocalResponseNorm final : public ImageKernel {
 public:
  explicit LocalResponseNorm(const Spec& spec) : ImageKernel(spec) {
    const auto image = image_desc(spec.dense(0).shape);
    const auto across = dnnl::algorithm::lrn_across_channels;
    const auto get = [&](const char* name) { return static_cast<float>(spec.get<double>(name)); };
    const int64_t size = spec.get("size");
    const float alpha = get("alpha"), beta = get("beta"), k = get("k");
    const dnnl::lrn_forward::primitive_desc forward(engine(), propagation(spec), across, image,
                                                    image, size, alpha, beta, k,
                                                    default_attributes());
    if (!backward_) {
      wrap(forward, {DNNL_ARG_SRC, DNNL_ARG_DST, DNNL_ARG_WORKSPACE});
      return;
    }
    wrap(dnnl::lrn_backward::primitive_desc(engine(), across, image, image, image, size, alpha,
                                            beta, k, forward, default_attributes()),
         {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_WORKSPACE, DNNL_ARG_DIFF_SRC});
  }

  void run(const Frame& frame) override {
    void* const* p = frame.operands;
    backward_ ? call_({p[0], p[1], p[2], p[3]}, frame.scratch)
              : call_({p[0], p[1], p[2]}, frame.scratch);
  }
};

const bool registered = register_stock<Pooling>("pooling") &&
                        register_stock<BatchNorm>("batch_norm") &&
                        register_stock<LocalResponseNorm>("lrn");

}  // namespace
}  // namespace trainrt
