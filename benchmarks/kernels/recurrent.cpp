// One recurrent layer, forward and backward. The time includes laying out weights that train, and
// adding up the threads' gradients. Frozen weights are packed beforehand for the tuned kernel; the
// stock one lays them out at each call.
#include <cmath>

#include "fused/recurrent/cells.hpp"
#include "fused/small_gemm.hpp"
#include "harness.hpp"

namespace trainrt::benchmarks {
namespace {

struct Layer {
  const char *name, *cell;
  int64_t time, batch, inputs, hidden;
};

constexpr Layer kLayers[] = {
    {"RNN", "tanh", 50, 32, 32, 64}, {"RNN", "tanh", 100, 64, 128, 256},
    {"LSTM", "lstm", 50, 32, 8, 64}, {"LSTM", "lstm", 100, 64, 256, 256},
    {"GRU", "gru", 50, 32, 32, 128},
};

class Case {
 public:
  Case(Harness& harness, const Layer& layer, Configuration needs)
      : harness_(harness),
        layer_(layer),
        needs_(needs),
        cell_(find_cell(layer.cell)),
        units_(cell_.gates * layer.hidden) {
    const float bound = 1 / std::sqrt(static_cast<float>(layer.hidden));
    for (const Dims& shape :
         std::vector<Dims>{{units_, layer.inputs}, {units_, layer.hidden}, {units_}, {units_}}) {
      parameters_.push_back(harness.tensor(shape, bound));
    }
    x_ = sequence(layer.inputs);
    y_ = sequence(layer.hidden);
    y_gradient_ = sequence(layer.hidden);
    x_gradient_ = sequence(layer.inputs).only_if(needs.data);
    hidden_ = harness.tensor({layer.batch, layer.hidden}).split(0);
    memory_ = harness.tensor({layer.batch, layer.hidden}).split(0).only_if(cell_.has_memory);
  }

  void add_stock() {
    const Harness::Attributes attributes{
        {"cell", layer_.cell}, {"reverse", int64_t{0}}, {"repeatable", int64_t{0}}};
    std::vector<Tensor> operands{x_, {}, {}};
    operands.insert(operands.end(), parameters_.begin(), parameters_.end());
    operands.insert(operands.end(),
                    {y_, hidden_, memory_, needs_.training() ? harness_.workspace() : Tensor()});
    harness_.end_preparation();
    harness_.add("onednn_rnn", Mode::kLibrary, attributes, operands);
    if (!needs_.training()) return;
    operands.insert(operands.end(), {y_gradient_, {}, {}, x_gradient_, {}, {}});
    for (const Tensor& parameter : parameters_) {
      operands.push_back(harness_.tensor(parameter.view.shape).only_if(needs_.weights));
    }
    harness_.add("onednn_rnn_backward", Mode::kLibrary, attributes, operands);
  }

  void add_tuned() {
    if (needs_.weights) harness_.end_preparation();
    const Tensor from_x = pack(parameters_[0].transposed());
    const Tensor from_hidden = pack(parameters_[1].transposed());
    const Tensor to_x = needs_.data ? pack(parameters_[0]) : Tensor();
    const Tensor to_hidden = needs_.training() ? pack(parameters_[1]) : Tensor();
    harness_.end_preparation();
    harness_.barrier();

    const Harness::Attributes attributes{
        {"cell", layer_.cell},   {"reverse", int64_t{0}},       {"time", layer_.time},
        {"batch", layer_.batch}, {"input_size", layer_.inputs}, {"hidden_size", layer_.hidden}};
    const Tensor saved =
        sequence(cell_.saved * layer_.hidden).only_if(needs_.training() && cell_.saved);
    harness_.add("recurrent", Mode::kPrivate, attributes,
                 {x_,
                  {},
                  {},
                  from_x,
                  from_hidden,
                  {},
                  parameters_[2],
                  parameters_[3],
                  y_,
                  hidden_,
                  memory_,
                  saved});
    if (!needs_.training()) return;

    std::vector<Tensor> operands{x_, {}, {}, to_x, to_hidden, {}, y_, saved};
    operands.insert(operands.end(), {y_gradient_, {}, {}, x_gradient_, {}, {}});
    std::vector<Tensor> gradients;
    for (const Tensor& parameter : parameters_) {
      gradients.push_back(harness_.partial_sums(parameter.view.shape).only_if(needs_.weights));
      operands.push_back(gradients.back());
    }
    harness_.add("recurrent_backward", Mode::kPrivate, attributes, operands);
    harness_.barrier();
    for (const Tensor& terms : gradients) harness_.add_up(terms);
  }

  // Of the matrix products that the configuration needs, whether or not a kernel does more.
  double flops() const {
    const int64_t input_products = 1 + needs_.data + needs_.weights;
    const int64_t hidden_products = 1 + needs_.training() + needs_.weights;
    return 2.0 * layer_.time * layer_.batch * units_ *
           (input_products * layer_.inputs + hidden_products * layer_.hidden);
  }

 private:
  Tensor sequence(int64_t width) {
    return harness_.tensor({layer_.time, layer_.batch, width}).split(1);
  }

  Tensor pack(const Tensor& matrix) {
    const Dims& shape = matrix.view.shape;
    const Tensor panels = harness_.tensor(
        {ceil_div(shape[1], kPanelColumns), round_up(shape[0], kPanelRows), kPanelColumns});
    harness_.add("pack", Mode::kTeam, {}, {matrix, panels});
    return panels;
  }

  Harness& harness_;
  Layer layer_;
  Configuration needs_;
  Cell cell_;
  int64_t units_;
  std::vector<Tensor> parameters_;  // both weights, then both biases
  Tensor x_, y_, y_gradient_, x_gradient_, hidden_, memory_;
};

const bool registered = [] {
  for (const Layer& layer : kLayers) {
    const std::string name = std::string(layer.name) + "/T" + std::to_string(layer.time) + "_N" +
                             std::to_string(layer.batch) + "_I" + std::to_string(layer.inputs) +
                             "_H" + std::to_string(layer.hidden);
    register_cases(
        name, [layer](benchmark::State& state, Harness& harness, Configuration needs, bool stock) {
          Case timed(harness, layer, needs);
          stock ? timed.add_stock() : timed.add_tuned();
          harness.measure(state, timed.flops());
        });
  }
  return true;
}();

}  // namespace
}  // namespace trainrt::benchmarks
