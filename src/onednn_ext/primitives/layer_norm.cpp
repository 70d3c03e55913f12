// "onednn_row_norm" and "onednn_row_norm_backward": oneDNN's layer normalisation, with the operands
// of the kernels in fused/row_norm.cpp. Those run instead if a row is ill-conditioned.
#include "fused/conditioning.hpp"
#include "primitives/stock_kernel.hpp"

namespace trainrt {
namespace {

using Flags = dnnl::normalization_flags;

Flags flags_of(bool scale, bool shift) {
  return (scale ? Flags::use_scale : Flags::none) | (shift ? Flags::use_shift : Flags::none);
}

dnnl::layer_normalization_forward::primitive_desc forward_descriptor(const Spec& spec,
                                                                     dnnl::prop_kind kind,
                                                                     Flags flags) {
  const dnnl::memory::desc data = dense_desc(spec.dense(0).shape);
  return {engine(),
          kind,
          data,
          data,
          static_cast<float>(spec.get<double>("epsilon")),
          flags,
          default_attributes()};
}

class LayerNormKernel : public StockKernel {
 protected:
  LayerNormKernel(Spec spec, std::string fallback_kind)
      : StockKernel(spec), row_count_(spec.dense(0).shape.at(0)) {
    spec.kind = std::move(fallback_kind);
    fallback_ = make_kernel(std::move(spec));
    require(fallback_->scratch_bytes() == 0, "the fallback kernel gets no scratch memory");
  }

  bool has_ill_conditioned_row(const float* means, const float* variances) const {
    for (int64_t row = 0; row < row_count_; ++row) {
      if (is_ill_conditioned(means[row], variances[row])) return true;
    }
    return false;
  }

  int64_t row_count_;
  std::unique_ptr<Kernel> fallback_;
};

class LayerNorm final : public LayerNormKernel {
  enum { kX, kWeight, kBias, kY, kMeans, kVariances };

 public:
  explicit LayerNorm(const Spec& spec) : LayerNormKernel(spec, "row_norm") {
    // Only forward_training writes the statistics.
    wrap({forward_descriptor(spec, dnnl::prop_kind::forward_training,
                             flags_of(spec[kWeight].present, spec[kBias].present)),
          {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_SHIFT, DNNL_ARG_DST, DNNL_ARG_MEAN,
           DNNL_ARG_VARIANCE}});
    means_ = reserve(spec[kMeans] ? 0 : row_count_);
    variances_ = reserve(spec[kVariances] ? 0 : row_count_);
  }

  void run(const Frame& frame) override {
    const float* means = or_scratch(frame, kMeans, means_);
    const float* variances = or_scratch(frame, kVariances, variances_);
    call_({frame.at(kX), frame.at(kWeight), frame.at(kBias), frame.at(kY), means, variances},
          scratchpad_.in(frame));
    if (has_ill_conditioned_row(means, variances)) fallback_->run(frame);
  }

 private:
  ScratchPiece<float> means_, variances_;
};

// The primitive skips no gradient: it has no backward_data with a scale. Unwanted ones go to
// scratch.
class LayerNormBackward final : public LayerNormKernel {
  enum { kX, kWeight, kMeans, kVariances, kGradient, kXGradient, kWeightGradient, kBiasGradient };

 public:
  explicit LayerNormBackward(const Spec& spec) : LayerNormKernel(spec, "row_norm_backward") {
    const Flags flags = flags_of(spec[kWeight].present, spec[kBiasGradient].present);
    const auto forward = forward_descriptor(spec, dnnl::prop_kind::forward_training, flags);
    const dnnl::memory::desc data = forward.src_desc();
    const bool weights = spec[kWeight] || spec[kBiasGradient];
    wrap({dnnl::layer_normalization_backward::primitive_desc(
              engine(), weights ? dnnl::prop_kind::backward : dnnl::prop_kind::backward_data, data,
              data, data, forward.get_epsilon(), flags, forward, default_attributes()),
          {DNNL_ARG_SRC, DNNL_ARG_SCALE, DNNL_ARG_MEAN, DNNL_ARG_VARIANCE, DNNL_ARG_DIFF_DST,
           DNNL_ARG_DIFF_SRC, DNNL_ARG_DIFF_SCALE, DNNL_ARG_DIFF_SHIFT}});
    unwanted_data_ = reserve(spec[kXGradient] ? 0 : spec[kX].size());
    unwanted_weight_ = reserve(spec[kX].shape.at(1));
    unwanted_bias_ = reserve(spec[kX].shape.at(1));
  }

  void run(const Frame& frame) override {
    if (has_ill_conditioned_row(frame.at(kMeans), frame.at(kVariances))) {
      return fallback_->run(frame);
    }
    call_({frame.at(kX), frame.at(kWeight), frame.at(kMeans), frame.at(kVariances),
           frame.at(kGradient), or_scratch(frame, kXGradient, unwanted_data_),
           or_scratch(frame, kWeightGradient, unwanted_weight_),
           or_scratch(frame, kBiasGradient, unwanted_bias_)},
          scratchpad_.in(frame));
  }

 private:
  ScratchPiece<float> unwanted_data_, unwanted_weight_, unwanted_bias_;
};

const bool registered = register_stock<LayerNorm>("onednn_row_norm") &&
                        register_stock<LayerNormBackward>("onednn_row_norm_backward");

}  // namespace
}  // namespace trainrt
