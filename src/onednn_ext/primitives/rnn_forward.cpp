// The "onednn_rnn" kernel: forward_training if it is given a workspace, else forward_inference.
#include "primitives/rnn.hpp"

namespace trainrt {
namespace {

class RnnForward final : public RnnKernel {
 public:
  explicit RnnForward(const Spec& spec) : RnnKernel(spec) {
    const auto descriptor = describe(spec[kWorkspace] ? dnnl::prop_kind::forward_training
                                                      : dnnl::prop_kind::forward_inference);
    workspace_bytes_ = static_cast<int64_t>(descriptor.workspace_desc().get_size());
    input_weights_ = matrix_in(kInputWeights, descriptor.weights_layer_desc());
    hidden_weights_ = matrix_in(kHiddenWeights, descriptor.weights_iter_desc());
    wrap({descriptor,
          {DNNL_ARG_SRC_LAYER, DNNL_ARG_SRC_ITER, DNNL_ARG_SRC_ITER_C, DNNL_ARG_WEIGHTS_LAYER,
           DNNL_ARG_WEIGHTS_ITER, DNNL_ARG_BIAS, DNNL_ARG_DST_LAYER, DNNL_ARG_DST_ITER,
           DNNL_ARG_DST_ITER_C, DNNL_ARG_WORKSPACE}},
         {input_weights_.reorder.scratch_bytes(), hidden_weights_.reorder.scratch_bytes()});
  }

  void run(const Frame& frame) override {
    const float* bias = load_bias(frame);
    call_({frame.at(kX), initial_state(frame, kInitialHidden), initial_state(frame, kInitialMemory),
           load(frame, input_weights_), load(frame, hidden_weights_), bias, frame.at(kOutput),
           frame.at(kFinalHidden), frame.at(kFinalMemory), frame.at(kWorkspace)},
          scratchpad_.in(frame));
    if (cell_ != Cell::kTanh) carry_nan(frame, bias);
  }

  int64_t workspace_bytes() const override { return workspace_bytes_; }

 private:
  // The primitive's ReLU and sigmoid drop NaN. One in a weight spoils every sample, and one in an
  // input spoils its sample from that step on.
  void carry_nan(const Frame& frame, const float* bias) const {
    const int64_t units = gates_ * hidden_size_;
    const bool sound = kNumbers.contains_all(bias, biases_ * hidden_size_) &&
                       kNumbers.contains_all(frame.at(kInputWeights), units * input_size_) &&
                       kNumbers.contains_all(frame.at(kHiddenWeights), units * hidden_size_);
    const float *x = frame.at(kX), *state = frame.at(kInitialHidden);
    if (sound && kNumbers.contains_all(x, time_ * batch_ * input_size_) &&
        (!state || kNumbers.contains_all(state, batch_ * hidden_size_))) {
      return;
    }
    const auto spoil = [&](size_t operand, int64_t row) {
      if (float* rows = frame.at(operand))
        std::fill_n(rows + row * hidden_size_, hidden_size_, kNaN);
    };
    for (int64_t sample = 0; sample < batch_; ++sample) {
      bool clean =
          sound && (!state || kNumbers.contains_all(state + sample * hidden_size_, hidden_size_));
      for (int64_t step = 0; step < time_; ++step) {
        const int64_t row = (reverse_ ? time_ - 1 - step : step) * batch_ + sample;
        clean = clean && kNumbers.contains_all(x + row * input_size_, input_size_);
        if (!clean) spoil(kOutput, row);
      }
      if (clean) continue;
      spoil(kFinalHidden, sample);
      spoil(kFinalMemory, sample);
    }
  }

  Matrix input_weights_, hidden_weights_;
  int64_t workspace_bytes_;
};

const bool registered = register_stock<RnnForward>("onednn_rnn");

}  // namespace
}  // namespace trainrt
