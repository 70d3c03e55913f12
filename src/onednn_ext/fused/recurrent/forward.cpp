// The "recurrent" kernel: one direction of one layer, forward. Absent outputs are not written.
#include "fused/recurrent/layer.hpp"

namespace trainrt {
namespace {

class RecurrentForward final : public RecurrentLayer {
  enum { kInputBias = kOwnOperands, kHiddenBias, kOutput, kFinalHidden, kFinalMemory, kSaved };

 public:
  explicit RecurrentForward(const Spec& spec) : RecurrentLayer(spec) {
    expect_sequence(spec, kOutput, hidden_size_);
    expect_sequence(spec, kSaved, cell_.saved * hidden_size_);
    expect_state(spec, kFinalHidden);
    expect_state(spec, kFinalMemory);

    const auto to_gates = [&](size_t weights, size_t bias, int64_t k, const Dims& sizes) {
      GemmShape shape = times_weights(spec[weights], k, gate_size_);
      shape.bias = spec[bias].present;
      return LayerProduct::with_weights(shape, sizes, members_);
    };
    projection_ = to_gates(kInputWeights, kInputBias, input_size_, schedule_.block_sizes());
    recurrence_ = to_gates(kHiddenWeights, kHiddenBias, hidden_size_, schedule_.step_sizes());

    const int64_t capacity = schedule_.block_capacity();
    inputs_ = reserve(capacity * input_size_);
    hidden_ = reserve(batch_ * hidden_size_);
    memory_ = reserve(batch_ * hidden_size_);
    from_input_ = reserve(capacity * gate_size_);
    from_hidden_ = reserve(batch_ * gate_size_);
    reserve_for_products({&projection_, &recurrence_});
  }

  std::string implementation() const override { return describe(recurrence_); }

 private:
  void run_worker(const Frame& frame, const Worker& worker) override {
    for_own_units(worker, [&](Range units) {
      load_state(frame, kInitialHidden, {0, batch_}, units, hidden_.in(frame));
      if (cell_.has_memory)
        load_state(frame, kInitialMemory, {0, batch_}, units, memory_.in(frame));
    });
    for (Range block; block.end < schedule_.steps();) {
      block = schedule_.block_from(block.end);
      gather_inputs(frame, worker, block, inputs_.in(frame));
      worker.wait();
      multiply(frame, worker, projection_, schedule_.rows_in(block), inputs_.in(frame),
               frame.at(kInputWeights), frame.at(kInputBias), from_input_.in(frame));
      run_steps(frame, worker, block);
    }
    if (worker.index == 0) schedule_.zero_padding(sequence(frame, kOutput), hidden_size_);
    for_own_units(worker, [&](Range units) {
      store_state(frame, kFinalHidden, units, hidden_.in(frame));
      if (cell_.has_memory) store_state(frame, kFinalMemory, units, memory_.in(frame));
    });
  }

  void run_steps(const Frame& frame, const Worker& worker, Range block) {
    const float* from_input = from_input_.in(frame);
    for (int64_t index = block.begin; index < block.end; ++index) {
      const TimeStep step = schedule_.step(index);
      multiply(frame, worker, recurrence_, step.rows, hidden_.in(frame), frame.at(kHiddenWeights),
               frame.at(kHiddenBias), from_hidden_.in(frame), index);
      worker.wait();
      for_own_units(worker, [&](Range units) {
        const int64_t first = units.begin;
        cell_.forward(
            step, {hidden_size_, units.size(), from_input + first, from_hidden_.in(frame) + first,
                   hidden_.in(frame) + first, memory_.in(frame) + first,
                   sequence(frame, kOutput, first), sequence(frame, kSaved, first)});
      });
      worker.wait();
      from_input += step.rows * gate_size_;
    }
  }

  LayerProduct projection_, recurrence_;
  ScratchPiece<float> inputs_, hidden_, memory_, from_input_, from_hidden_;
};

const bool registered = register_kernel<RecurrentForward>("recurrent", Sharing::kOneThread);

}  // namespace
}  // namespace trainrt
