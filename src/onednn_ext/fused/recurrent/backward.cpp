// The "recurrent_backward" kernel. It computes only the gradients whose operands are present, and
// changes nothing that forward saved.
#include <algorithm>

#include "fused/recurrent/layer.hpp"
#include "fused/rows.hpp"

namespace trainrt {
namespace {

class RecurrentBackward final : public RecurrentLayer {
  enum {
    kOutput = kOwnOperands,
    kSaved,
    kOutputGradient,
    kFinalHiddenGradient,
    kFinalMemoryGradient,
    kXGradient,
    kInitialHiddenGradient,
    kInitialMemoryGradient,
    kInputWeightsGradient,
    kHiddenWeightsGradient,
    kInputBiasGradient,
    kHiddenBiasGradient,
  };

 public:
  explicit RecurrentBackward(const Spec& spec) : RecurrentLayer(spec) {
    expect_sequence(spec, kOutput, hidden_size_);
    expect_sequence(spec, kSaved, cell_.saved * hidden_size_);
    expect_sequence(spec, kOutputGradient, hidden_size_);
    expect_sequence(spec, kXGradient, input_size_);
    for (const size_t state : {kFinalHiddenGradient, kFinalMemoryGradient, kInitialHiddenGradient,
                               kInitialMemoryGradient}) {
      expect_state(spec, state);
    }

    GemmShape recurrence = times_weights(spec[kHiddenWeights], gate_size_, hidden_size_);
    recurrence.accumulate = cell_.gated;
    recurrence_ = LayerProduct::with_weights(recurrence, schedule_.step_sizes(), members_);
    if (spec[kXGradient]) {
      to_x_ =
          LayerProduct::with_weights(times_weights(spec[kInputWeights], gate_size_, input_size_),
                                     schedule_.block_sizes(), members_);
    }
    if (spec[kInputWeightsGradient]) to_input_weights_ = weight_gradient(input_size_);
    if (spec[kHiddenWeightsGradient]) to_hidden_weights_ = weight_gradient(hidden_size_);

    const int64_t capacity = schedule_.block_capacity();
    to_input_ = reserve(capacity * gate_size_);
    to_hidden_ = cell_.gated ? reserve(capacity * gate_size_) : to_input_;
    rows_ = reserve(capacity * std::max(input_size_, hidden_size_));
    block_bias_ = reserve(gate_size_);
    hidden_gradient_ = reserve(batch_ * hidden_size_);
    memory_gradient_ = reserve(batch_ * hidden_size_);
    reserve_for_products({&recurrence_, &to_x_, &to_input_weights_, &to_hidden_weights_});
  }

  std::string implementation() const override { return describe(recurrence_); }

 private:
  // gradient[gates, width] += gate gradients' [gates, rows] · rows [rows, width]
  LayerProduct weight_gradient(int64_t width) const {
    return LayerProduct::over_rows({.m = gate_size_,
                                    .n = width,
                                    .a = {1, gate_size_},
                                    .b = {width, 1},
                                    .c = {width, 1},
                                    .accumulate = !schedule_.is_one_block()},
                                   schedule_.block_sizes(), members_);
  }

  void run_worker(const Frame& frame, const Worker& worker) override {
    zero_sums(frame, worker);
    for (Range block{schedule_.steps(), 0}; block.begin > 0; worker.wait()) {
      block = schedule_.block_until(block.begin);
      run_steps(frame, worker, block);
      add_weight_gradients(frame, worker, block);
      if (worker.index == 0) add_bias_gradients(frame, schedule_.rows_in(block));
      if (frame.at(kXGradient)) store_input_gradient(frame, worker, block);
    }
    if (worker.index == 0) schedule_.zero_padding(sequence(frame, kXGradient), input_size_);
    for_own_units(worker, [&](Range units) {
      store_state(frame, kInitialHiddenGradient, units, hidden_gradient_.in(frame));
      store_state(frame, kInitialMemoryGradient, units, memory_gradient_.in(frame));
    });
  }

  void zero_sums(const Frame& frame, const Worker& worker) const {
    const Range gates = Share{worker.index, worker.count}.of(gate_size_, kPanelRows);
    const auto zero = [&](size_t operand, int64_t width) {
      if (frame.at(operand))
        std::fill_n(frame.at(operand) + gates.begin * width, gates.size() * width, 0.0f);
    };
    zero(kInputBiasGradient, 1);
    zero(kHiddenBiasGradient, 1);
    if (schedule_.is_one_block()) return;
    zero(kInputWeightsGradient, input_size_);
    zero(kHiddenWeightsGradient, hidden_size_);
  }

  // Fills the block's gate gradients, last step first. The product gives each member the state
  // gradient of the very units that it steps, so the team meets only once a step.
  void run_steps(const Frame& frame, const Worker& worker, Range block) {
    int64_t position = schedule_.rows_in(block) * gate_size_;
    for (int64_t index = block.end; index-- > block.begin;) {
      const TimeStep step = schedule_.step(index);
      position -= step.rows * gate_size_;
      for_own_units(worker, [&](Range units) { step_back(frame, step, units, position); });
      worker.wait();
      if (index == 0 && !frame.at(kInitialHiddenGradient)) return;
      multiply(frame, worker, recurrence_, step.rows, to_hidden_.in(frame) + position,
               frame.at(kHiddenWeights), nullptr, hidden_gradient_.in(frame), index);
    }
  }

  void step_back(const Frame& frame, const TimeStep& step, Range units, int64_t position) const {
    float *hidden = hidden_gradient_.in(frame), *memory = memory_gradient_.in(frame);
    const int64_t next = step.index + 1, first = units.begin;
    const Range ending{next < schedule_.steps() ? schedule_.step(next).rows : 0, step.rows};
    load_state(frame, kFinalHiddenGradient, ending, units, hidden);
    if (cell_.has_memory) load_state(frame, kFinalMemoryGradient, ending, units, memory);
    const auto part = [&](size_t operand) { return sequence(frame, operand, first); };
    cell_.backward(
        step, {hidden_size_, units.size(), part(kOutput), part(kSaved), part(kInitialHidden),
               part(kInitialMemory), part(kOutputGradient), hidden + first, memory + first,
               to_input_.in(frame) + position + first, to_hidden_.in(frame) + position + first});
  }

  void add_weight_gradients(const Frame& frame, const Worker& worker, Range block) {
    const int64_t rows = schedule_.rows_in(block);
    float* const operand = rows_.in(frame);
    const auto add_product = [&](LayerProduct& product, float* gates, int64_t width,
                                 size_t gradient) {
      // Here surplus rows are summed over, so they must be zero.
      const int64_t surplus = worker.index ? 0 : product.covering(rows) - rows;
      std::fill_n(gates + rows * gate_size_, surplus * gate_size_, 0.0f);
      std::fill_n(operand + rows * width, surplus * width, 0.0f);
      worker.wait();
      multiply(frame, worker, product, rows, gates, operand, nullptr, frame.at(gradient));
      worker.wait();
    };
    if (frame.at(kInputWeightsGradient)) {
      gather_inputs(frame, worker, block, operand);
      add_product(to_input_weights_, to_input_.in(frame), input_size_, kInputWeightsGradient);
    }
    if (frame.at(kHiddenWeightsGradient)) {
      const Sequence output = sequence(frame, kOutput), initial = sequence(frame, kInitialHidden);
      for_own_rows(worker, block, [&](const TimeStep& step, int64_t row, int64_t position) {
        copy_or_zero(step.previous(output, initial, row), hidden_size_,
                     operand + position * hidden_size_);
      });
      add_product(to_hidden_weights_, to_hidden_.in(frame), hidden_size_, kHiddenWeightsGradient);
    }
  }

  void add_bias_gradients(const Frame& frame, int64_t rows) const {
    const float* summed = nullptr;
    for (const auto& [gradient, gates] :
         {std::pair{frame.at(kInputBiasGradient), to_input_.in(frame)},
          {frame.at(kHiddenBiasGradient), to_hidden_.in(frame)}}) {
      if (!gradient) continue;
      if (std::exchange(summed, gates) != gates) {
        std::fill_n(block_bias_.in(frame), gate_size_, 0.0f);
        add_rows(gates, rows, gate_size_, block_bias_.in(frame));
      }
      add_rows(block_bias_.in(frame), 1, gate_size_, gradient);
    }
  }

  void store_input_gradient(const Frame& frame, const Worker& worker, Range block) {
    float* const product = rows_.in(frame);
    multiply(frame, worker, to_x_, schedule_.rows_in(block), to_input_.in(frame),
             frame.at(kInputWeights), nullptr, product);
    worker.wait();
    const Sequence gradient = sequence(frame, kXGradient);
    for_own_rows(worker, block, [&](const TimeStep& step, int64_t row, int64_t position) {
      copy_or_zero(product + position * input_size_, input_size_, step.current(gradient, row));
    });
  }

  LayerProduct recurrence_, to_x_, to_input_weights_, to_hidden_weights_;
  ScratchPiece<float> to_input_, to_hidden_, rows_, block_bias_, hidden_gradient_, memory_gradient_;
};

const bool registered =
    register_kernel<RecurrentBackward>("recurrent_backward", Sharing::kOneThread);

}  // namespace
}  // namespace trainrt
