// What the forward and backward kernels of one direction of one recurrent layer share.
//
// Usually each thread has its own rows and its own kernel, with a team of one. Where the weights
// outweigh the rows, one kernel has several members, which divide the weights between their caches
// and meet at every step.
#pragma once

#include <algorithm>

#include "fused/instructions.hpp"
#include "fused/recurrent/cells.hpp"
#include "fused/recurrent/product.hpp"
#include "runtime/cache_size.hpp"

namespace trainrt {

class RecurrentLayer : public Kernel {
 public:
  void run(const Frame& frame) final {
    if (!schedule_.start(frame, frame.at<int64_t>(kLengths))) return;
    const LibraryThreads one_each(1);
    run_workers(members_, TeamSize::kAny, [&](const Worker& worker) { run_worker(frame, worker); });
  }

 protected:
  // Both kernels start with these operands. A weight is the matrix B of its products, or its
  // panels.
  enum {
    kX,
    kInitialHidden,
    kInitialMemory,
    kInputWeights,
    kHiddenWeights,
    kLengths,
    kOwnOperands
  };

  explicit RecurrentLayer(const Spec& spec)
      : name_(spec.get<std::string>("cell")),
        cell_(find_cell(name_)),
        members_(spec.library_threads),
        batch_(spec.get("batch")),
        input_size_(spec.get("input_size")),
        hidden_size_(spec.get("hidden_size")),
        gate_size_(cell_.gates * hidden_size_),
        schedule_(spec.get("time"), batch_, spec[kLengths].present, spec.get("reverse"),
                  block_rows(gate_size_ * (input_size_ + hidden_size_))),
        layouts_(spec.operands.size()) {
    require(!spec[kLengths] || spec.dense(kLengths, DType::kInt64).size() == batch_, "lengths");
    expect_sequence(spec, kX, input_size_);
    expect_state(spec, kInitialHidden);
    expect_state(spec, kInitialMemory);
  }

  virtual void run_worker(const Frame& frame, const Worker& worker) = 0;

  void expect_sequence(const Spec& spec, size_t operand, int64_t width) {
    expect(spec, operand, {spec.get("time"), batch_, width});
  }
  void expect_state(const Spec& spec, size_t operand) {
    expect(spec, operand, {batch_, hidden_size_});
  }
  // From the feature `first` on.
  Sequence sequence(const Frame& frame, size_t operand, int64_t first = 0) const {
    return layouts_[operand].at(frame.at(operand) ? frame.at(operand) + first : nullptr);
  }

  // Dense rows of k features times a weight [k, n].
  static GemmShape times_weights(const Operand& weights, int64_t k, int64_t n) {
    GemmShape shape{.n = n, .k = k, .a = {k, 1}, .c = {n, 1}};
    shape.packed_b =
        weights.shape == Dims{ceil_div(n, kPanelColumns), round_up(k, kPanelRows), kPanelColumns};
    require(shape.packed_b ? weights.is_dense() : weights.shape == Dims{k, n}, "recurrent weights");
    if (!shape.packed_b) shape.b = {weights.strides[0], weights.strides[1]};
    return shape;
  }

  void reserve_for_products(std::initializer_list<const LayerProduct*> products) {
    int64_t bytes = 0;
    for (const LayerProduct* product : products) bytes = std::max(bytes, product->scratch_bytes());
    for (int i = 0; i < members_; ++i) product_scratch_.push_back(reserve<std::byte>(bytes));
  }
  // This worker's parts of the product. One that has several takes them in reverse at every other
  // step, to start on the weights that are still in its cache.
  void multiply(const Frame& frame, const Worker& worker, LayerProduct& product, int64_t rows,
                const float* a, const float* b, const float* bias, float* c,
                int64_t step = 0) const {
    const int last = members_ - 1 - (members_ - 1 - worker.index) % worker.count;
    worker.for_each_member(members_, [&](int turn) {
      const int member = step % 2 ? last + worker.index - turn : turn;
      product(member, rows, a, b, bias, c, product_scratch_[member].in(frame));
    });
  }
  // Calls work(units) on this worker's hidden units. A product that gives them has the same parts.
  template <class Work>
  void for_own_units(const Worker& worker, const Work& work) const {
    worker.for_each_member(members_, [&](int member) {
      const Range units = Share{member, members_}.of(hidden_size_, kPanelColumns);
      if (units.size()) work(units);
    });
  }

  // Calls visit(step, row, row in the block) for this worker's rows of the block.
  template <class Visit>
  void for_own_rows(const Worker& worker, Range block, const Visit& visit) const {
    const Range own = Share{worker.index, worker.count}.of(schedule_.rows_in(block));
    for (int64_t index = block.begin, position = 0; index < block.end; ++index) {
      const TimeStep step = schedule_.step(index);
      for (int64_t row = 0; row < step.rows; ++row, ++position) {
        if (own.begin <= position && position < own.end) visit(step, row, position);
      }
    }
  }

  // Copies a block's inputs into consecutive rows.
  void gather_inputs(const Frame& frame, const Worker& worker, Range block, float* to) const {
    const Sequence x = sequence(frame, kX);
    for_own_rows(worker, block, [&](const TimeStep& step, int64_t row, int64_t position) {
      copy_or_zero(step.current(x, row), input_size_, to + position * input_size_);
    });
  }

  // Moves part of a state between the caller's order and the schedule's.
  void load_state(const Frame& frame, size_t operand, Range rows, Range units, float* state) const {
    const Sequence from = sequence(frame, operand, units.begin);
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      copy_or_zero(from.row(0, schedule_.lanes()[row].sample), units.size(),
                   state + row * hidden_size_ + units.begin);
    }
  }
  void store_state(const Frame& frame, size_t operand, Range units, const float* state) const {
    const Sequence to = sequence(frame, operand, units.begin);
    for (int64_t row = 0; to.data && row < batch_; ++row) {
      copy_or_zero(state + row * hidden_size_ + units.begin, units.size(),
                   to.row(0, schedule_.lanes()[row].sample));
    }
  }

  std::string describe(const LayerProduct& recurrence) const {
    return name_ + ":" + vector_target() + "+" + recurrence.implementation();
  }

  std::string name_;
  Cell cell_;
  int members_;
  int64_t batch_, input_size_, hidden_size_, gate_size_;
  Schedule schedule_;

 private:
  // Small weights stay in the core's cache beside a small block. Large ones come from further
  // away for every block, so theirs has more rows to repay that.
  static int64_t block_rows(int64_t weights) {
    return weights * int64_t{sizeof(float)} <= core_cache_bytes() / 4 ? 64 : 256;
  }

  void expect(const Spec& spec, size_t operand, const Dims& shape) {
    require(!spec[operand] || spec[operand].shape == shape, "recurrent shapes");
    layouts_[operand] = Sequence(spec[operand]);
  }

  std::vector<Sequence> layouts_;
  std::vector<ScratchPiece<std::byte>> product_scratch_;  // by member
};

}  // namespace trainrt
