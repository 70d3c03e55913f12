// What the wrappers of oneDNN's RNN, LSTM and GRU primitives share. Each runs one direction of one
// layer on dense, time-major sequences, with weights and biases as PyTorch keeps them.
#pragma once

#include "primitives/stock_kernel.hpp"

namespace trainrt {

class RnnKernel : public StockKernel {
 protected:
  // Both kernels start with these operands. Forward writes the last four, and backward reads them.
  enum {
    kX,
    kInitialHidden,
    kInitialMemory,
    kInputWeights,
    kHiddenWeights,
    kInputBias,
    kHiddenBias,
    kOutput,
    kFinalHidden,
    kFinalMemory,
    kWorkspace,
    kOwnOperands
  };
  enum class Cell { kTanh, kRelu, kLstm, kGru };

  // A weight matrix in the layout that the primitive chose, and the way there or back.
  struct Matrix {
    size_t operand;
    int64_t width, bytes;
    Call reorder;
    ScratchPiece<std::byte> memory;
  };

  explicit RnnKernel(const Spec& spec);

  dnnl::rnn_primitive_desc_base describe(dnnl::prop_kind kind) const;
  // Checks that an operand is dense, and as large as `like` if it is present.
  static void expect_like(const Spec& spec, size_t operand, size_t like);

  Matrix matrix_in(size_t operand, const dnnl::memory::desc& layout);
  Matrix matrix_out(size_t operand, const dnnl::memory::desc& layout);
  const void* load(const Frame& frame, Matrix& matrix);
  void store(const Frame& frame, Matrix& matrix);

  // Zeros if there is none. The primitive accepts an absent state, but oneDNN 3.13 then pairs each
  // step's gradient with the wrong step's output, and gets the hidden weights' gradient wrong.
  const float* initial_state(const Frame& frame, size_t operand) const;

  // The primitive takes one bias, the sum of PyTorch's two.
  const float* load_bias(const Frame& frame) const;
  void store_bias_gradients(const float* gradient, float* to_input, float* to_hidden) const;

  Cell cell_;
  bool reverse_;
  int64_t time_, batch_, input_size_, hidden_size_, gates_, biases_;

 private:
  dnnl::memory::desc pytorch_layout(int64_t width) const;
  // PyTorch's first two GRU gates are oneDNN's second and first.
  void exchange_gates(float* rows, int64_t width) const;

  ScratchPiece<float> zeros_, bias_, exchanged_;
};

}  // namespace trainrt
