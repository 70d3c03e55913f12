#include "primitives/rnn.hpp"

#include "fused/rows.hpp"

namespace trainrt {
namespace {

using Desc = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

Desc tagged(const Dims& shape, Tag tag) { return {shape, dnnl::memory::data_type::f32, tag}; }

}  // namespace

RnnKernel::RnnKernel(const Spec& spec) : StockKernel(spec), reverse_(spec.get("reverse")) {
  static const std::map<std::string, Cell> cells = {
      {"tanh", Cell::kTanh}, {"relu", Cell::kRelu}, {"lstm", Cell::kLstm}, {"gru", Cell::kGru}};
  cell_ = chosen(spec, "cell", cells);
  gates_ = cell_ == Cell::kLstm ? 4 : cell_ == Cell::kGru ? 3 : 1;
  biases_ = gates_ + (cell_ == Cell::kGru);

  const Dims &x = common_shape(spec, {kX}), &output = common_shape(spec, {kOutput});
  require(x.size() == 3 && output.size() == 3, "rnn takes sequences");
  time_ = x[0], batch_ = x[1], input_size_ = x[2], hidden_size_ = output[2];
  const auto expect = [&](size_t operand, bool present, const Dims& shape) {
    require(present ? spec.dense(operand).shape == shape : !spec[operand], "rnn shapes");
  };
  const Dims state{batch_, hidden_size_};
  const int64_t units = gates_ * hidden_size_;
  expect(kOutput, true, {time_, batch_, hidden_size_});
  const bool has_state = spec[kInitialHidden].present;
  expect(kInitialHidden, has_state, state);
  expect(kInitialMemory, has_state && cell_ == Cell::kLstm, state);
  expect(kFinalHidden, true, state);
  expect(kFinalMemory, cell_ == Cell::kLstm, state);
  expect(kInputWeights, true, {units, input_size_});
  expect(kHiddenWeights, true, {units, hidden_size_});
  for (const size_t bias : {kInputBias, kHiddenBias}) expect(bias, spec[bias].present, {units});

  zeros_ = reserve(has_state ? 0 : batch_ * hidden_size_);
  bias_ = reserve(biases_ * hidden_size_);
  exchanged_ = reserve(cell_ == Cell::kGru ? units * std::max(input_size_, hidden_size_) : 0);
}

dnnl::rnn_primitive_desc_base RnnKernel::describe(dnnl::prop_kind kind) const {
  const Desc x = tagged({time_, batch_, input_size_}, Tag::tnc);
  const Desc y = tagged({time_, batch_, hidden_size_}, Tag::tnc);
  const Desc state = tagged({1, 1, batch_, hidden_size_}, Tag::ldnc);
  const Desc wx = tagged({1, 1, input_size_, gates_, hidden_size_}, Tag::any);
  const Desc wh = tagged({1, 1, hidden_size_, gates_, hidden_size_}, Tag::any);
  const Desc bias = tagged({1, 1, biases_, hidden_size_}, Tag::ldgo);
  const auto direction = reverse_ ? dnnl::rnn_direction::unidirectional_right2left
                                  : dnnl::rnn_direction::unidirectional_left2right;
  const bool backward = kind == dnnl::prop_kind::backward;
  const auto forward_kind = backward ? dnnl::prop_kind::forward_training : kind;
  const auto attributes = default_attributes();

  // Backward takes forward's tensors, and then their gradients in the same layouts.
  const auto make = [&]<class Forward, class Backward>(const auto&... tensors) {
    return [&](auto... settings) -> dnnl::rnn_primitive_desc_base {
      const typename Forward::primitive_desc forward(engine(), forward_kind, settings...,
                                                     tensors..., attributes);
      if (!backward) return forward;
      return typename Backward::primitive_desc(engine(), kind, settings..., tensors..., tensors...,
                                               forward, attributes);
    };
  };
  if (cell_ == Cell::kLstm) {
    return make.operator()<dnnl::lstm_forward, dnnl::lstm_backward>(x, state, state, wx, wh, bias,
                                                                    y, state, state)(direction);
  }
  if (cell_ == Cell::kGru) {
    return make.operator()<dnnl::lbr_gru_forward, dnnl::lbr_gru_backward>(x, state, wx, wh, bias, y,
                                                                          state)(direction);
  }
  const auto activation =
      cell_ == Cell::kRelu ? dnnl::algorithm::eltwise_relu : dnnl::algorithm::eltwise_tanh;
  return make.operator()<dnnl::vanilla_rnn_forward, dnnl::vanilla_rnn_backward>(
      x, state, wx, wh, bias, y, state)(activation, direction);
}

void RnnKernel::expect_like(const Spec& spec, size_t operand, size_t like) {
  require(!spec[operand] || (spec[like] && spec.dense(operand).shape == spec[like].shape),
          "a gradient must have the shape of its operand");
}

Desc RnnKernel::pytorch_layout(int64_t width) const {
  return tagged({1, 1, width, gates_, hidden_size_}, Tag::ldgoi);
}

RnnKernel::Matrix RnnKernel::matrix_in(size_t operand, const Desc& layout) {
  const int64_t width = layout.get_dims()[2], bytes = layout.get_size();
  return {operand, width, bytes, make_reorder(pytorch_layout(width), layout),
          reserve<std::byte>(bytes)};
}

RnnKernel::Matrix RnnKernel::matrix_out(size_t operand, const Desc& layout) {
  const int64_t width = layout.get_dims()[2], bytes = layout.get_size();
  return {operand, width, bytes, make_reorder(layout, pytorch_layout(width)),
          reserve<std::byte>(bytes)};
}

const void* RnnKernel::load(const Frame& frame, Matrix& matrix) {
  const float* source = frame.at(matrix.operand);
  if (cell_ == Cell::kGru) {
    std::copy_n(source, gates_ * hidden_size_ * matrix.width, exchanged_.in(frame));
    exchange_gates(exchanged_.in(frame), matrix.width);
    source = exchanged_.in(frame);
  }
  matrix.reorder({source, matrix.memory.in(frame)}, scratchpad_.in(frame));
  return matrix.memory.in(frame);
}

void RnnKernel::store(const Frame& frame, Matrix& matrix) {
  float* destination = frame.at(matrix.operand);
  if (!destination) return;
  matrix.reorder({matrix.memory.in(frame), destination}, scratchpad_.in(frame));
  exchange_gates(destination, matrix.width);
}

const float* RnnKernel::initial_state(const Frame& frame, size_t operand) const {
  if (frame.at(kInitialHidden)) return frame.at(operand);
  std::fill_n(zeros_.in(frame), batch_ * hidden_size_, 0.0f);
  return zeros_.in(frame);
}

// A GRU's last hidden bias lies inside the reset gate's product, so it stays apart, as a fourth.
const float* RnnKernel::load_bias(const Frame& frame) const {
  float* bias = bias_.in(frame);
  const int64_t units = gates_ * hidden_size_, apart = (biases_ - gates_) * hidden_size_;
  std::fill_n(bias, units + apart, 0.0f);
  if (const float* input = frame.at(kInputBias)) std::copy_n(input, units, bias);
  if (const float* hidden = frame.at(kHiddenBias)) {
    add_rows(hidden, 1, units - apart, bias);
    std::copy_n(hidden + units - apart, apart, bias + units);
  }
  exchange_gates(bias, 1);
  return bias;
}

void RnnKernel::store_bias_gradients(const float* gradient, float* to_input,
                                     float* to_hidden) const {
  const int64_t units = gates_ * hidden_size_, apart = (biases_ - gates_) * hidden_size_;
  for (float* destination : {to_input, to_hidden}) {
    if (!destination) continue;
    std::copy_n(gradient, units, destination);
    exchange_gates(destination, 1);
  }
  if (to_hidden) std::copy_n(gradient + units, apart, to_hidden + units - apart);
}

void RnnKernel::exchange_gates(float* rows, int64_t width) const {
  const int64_t gate = hidden_size_ * width;
  if (cell_ == Cell::kGru) std::swap_ranges(rows, rows + gate, rows + gate);
}

}  // namespace trainrt
