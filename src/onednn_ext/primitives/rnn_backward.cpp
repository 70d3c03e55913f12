// The "onednn_rnn_backward" kernel. The primitive can skip no gradient, so those whose operands
// are absent go to scratch.
#include <cstring>

#include "primitives/rnn.hpp"

namespace trainrt {
namespace {

class RnnBackward final : public RnnKernel {
  enum {
    kOutputGradient = kOwnOperands,
    kFinalHiddenGradient,
    kFinalMemoryGradient,
    kXGradient,
    kInitialHiddenGradient,
    kInitialMemoryGradient,
    kInputWeightsGradient,
    kHiddenWeightsGradient,
    kInputBiasGradient,
    kHiddenBiasGradient,
    kOperands
  };

 public:
  explicit RnnBackward(const Spec& spec) : RnnKernel(spec), stand_ins_(kOperands) {
    require(spec[kWorkspace].present, "rnn backward needs forward's workspace");
    for (size_t gradient = kOutputGradient; gradient < kOperands; ++gradient) {
      const size_t operand =
          gradient < kXGradient ? gradient - kOutputGradient + kOutput : gradient - kXGradient + kX;
      expect_like(spec, gradient, operand);
      if (gradient < kInputWeightsGradient && !spec[gradient]) {
        const int64_t size = spec[operand] ? spec[operand].size() : batch_ * hidden_size_;
        stand_ins_[gradient] = {reserve(size), size};
      }
    }
    const auto descriptor = describe(dnnl::prop_kind::backward);
    input_weights_ = matrix_in(kInputWeights, descriptor.weights_layer_desc());
    hidden_weights_ = matrix_in(kHiddenWeights, descriptor.weights_iter_desc());
    to_input_weights_ = matrix_out(kInputWeightsGradient, descriptor.diff_weights_layer_desc());
    to_hidden_weights_ = matrix_out(kHiddenWeightsGradient, descriptor.diff_weights_iter_desc());
    to_bias_ = reserve(biases_ * hidden_size_);
    // The primitive destroys the workspace, so a kernel that may run again gives it a copy.
    copied_bytes_ = spec.get("repeatable") ? descriptor.workspace_desc().get_size() : 0;
    workspace_copy_ = reserve<std::byte>(copied_bytes_);
    wrap({descriptor,
          {DNNL_ARG_SRC_LAYER, DNNL_ARG_SRC_ITER, DNNL_ARG_SRC_ITER_C, DNNL_ARG_WEIGHTS_LAYER,
           DNNL_ARG_WEIGHTS_ITER, DNNL_ARG_BIAS, DNNL_ARG_DST_LAYER, DNNL_ARG_DST_ITER,
           DNNL_ARG_DST_ITER_C, DNNL_ARG_WORKSPACE, DNNL_ARG_DIFF_DST_LAYER, DNNL_ARG_DIFF_DST_ITER,
           DNNL_ARG_DIFF_DST_ITER_C, DNNL_ARG_DIFF_SRC_LAYER, DNNL_ARG_DIFF_SRC_ITER,
           DNNL_ARG_DIFF_SRC_ITER_C, DNNL_ARG_DIFF_WEIGHTS_LAYER, DNNL_ARG_DIFF_WEIGHTS_ITER,
           DNNL_ARG_DIFF_BIAS}},
         {input_weights_.reorder.scratch_bytes(), hidden_weights_.reorder.scratch_bytes(),
          to_input_weights_.reorder.scratch_bytes(), to_hidden_weights_.reorder.scratch_bytes()});
  }

  void run(const Frame& frame) override {
    void* workspace = frame.at(kWorkspace);
    if (copied_bytes_) workspace = std::memcpy(workspace_copy_.in(frame), workspace, copied_bytes_);
    // The primitive adds to the gradients of the weights and the bias.
    const auto zeroed = [&](const Matrix& matrix) {
      return std::memset(matrix.memory.in(frame), 0, matrix.bytes);
    };
    std::fill_n(to_bias_.in(frame), biases_ * hidden_size_, 0.0f);
    call_({frame.at(kX), initial_state(frame, kInitialHidden), initial_state(frame, kInitialMemory),
           load(frame, input_weights_), load(frame, hidden_weights_), load_bias(frame),
           frame.at(kOutput), frame.at(kFinalHidden), frame.at(kFinalMemory), workspace,
           or_zeros(frame, kOutputGradient), or_zeros(frame, kFinalHiddenGradient),
           or_zeros(frame, kFinalMemoryGradient), or_scratch(frame, kXGradient),
           or_scratch(frame, kInitialHiddenGradient), or_scratch(frame, kInitialMemoryGradient),
           zeroed(to_input_weights_), zeroed(to_hidden_weights_), to_bias_.in(frame)},
          scratchpad_.in(frame));
    store(frame, to_input_weights_);
    store(frame, to_hidden_weights_);
    store_bias_gradients(to_bias_.in(frame), frame.at(kInputBiasGradient),
                         frame.at(kHiddenBiasGradient));
  }

 private:
  struct StandIn {
    ScratchPiece<float> memory;
    int64_t size = 0;
  };

  float* or_scratch(const Frame& frame, size_t operand) const {
    return StockKernel::or_scratch(frame, operand, stand_ins_[operand].memory);
  }
  const float* or_zeros(const Frame& frame, size_t operand) const {
    float* gradient = or_scratch(frame, operand);
    std::fill_n(gradient, stand_ins_[operand].size, 0.0f);
    return gradient;
  }

  std::vector<StandIn> stand_ins_;  // by operand
  Matrix input_weights_, hidden_weights_, to_input_weights_, to_hidden_weights_;
  ScratchPiece<float> to_bias_;
  ScratchPiece<std::byte> workspace_copy_;
  int64_t copied_bytes_;
};

const bool registered = register_stock<RnnBackward>("onednn_rnn_backward");

}  // namespace
}  // namespace trainrt
