// The order in which a recurrent kernel visits a batch of sequences, and the shapes it works in.
//
// Samples are sorted by falling length, so those still running at a step are always the first
// rows, and padding is never visited. A reversed layer starts each sample at its own last element.
// Consecutive steps form blocks, whose products with the input weights are one matmul.
#pragma once

#include <vector>

#include "runtime/kernel.hpp"

namespace trainrt {

// [time, sample, feature] with dense features. A state [sample, feature] has no time stride.
struct Sequence {
  float* data = nullptr;
  int64_t time_stride = 0, sample_stride = 0;

  Sequence() = default;
  explicit Sequence(const Operand& operand);
  Sequence at(float* pointer) const {
    Sequence bound = *this;
    bound.data = pointer;
    return bound;
  }
  // Null if the operand is absent.
  float* row(int64_t time, int64_t sample) const {
    return data ? data + time * time_stride + sample * sample_stride : nullptr;
  }
};

struct Lane {
  int64_t sample, length;
};

// The rows that run at one step.
struct TimeStep {
  const Lane* lanes;
  int64_t rows;
  int64_t index;
  bool reverse;

  float* current(const Sequence& sequence, int64_t row) const { return at(sequence, row, index); }
  // The row one step earlier, or the initial state's. Null stands for zeros.
  float* previous(const Sequence& sequence, const Sequence& initial, int64_t row) const {
    return index ? at(sequence, row, index - 1) : initial.row(0, lanes[row].sample);
  }

 private:
  float* at(const Sequence& sequence, int64_t row, int64_t step) const {
    return sequence.row(reverse ? lanes[row].length - 1 - step : step, lanes[row].sample);
  }
};

class Schedule {
 public:
  Schedule(int64_t time, int64_t batch, bool ragged, bool reverse, int64_t block_rows);

  // Sorts the samples for one run. Reports a length outside [1, time] and returns false.
  bool start(const Frame& frame, const int64_t* lengths);

  int64_t steps() const { return lanes_.empty() ? 0 : lanes_[0].length; }
  TimeStep step(int64_t index) const { return {lanes_.data(), running_[index], index, reverse_}; }
  const std::vector<Lane>& lanes() const { return lanes_; }

  // The block of steps that starts at `begin`, or that ends at `end`.
  Range block_from(int64_t begin) const;
  Range block_until(int64_t end) const;
  int64_t rows_in(Range block) const;
  // Whether every run has exactly one.
  bool is_one_block() const { return !lanes_.empty() && time_ * std::ssize(lanes_) <= block_rows_; }

  // The row counts that matmuls are prepared for, ascending. A few cover every case, since a
  // matmul may compute surplus rows; one for each count would cost a JIT compilation each.
  const Dims& step_sizes() const { return step_sizes_; }
  const Dims& block_sizes() const { return block_sizes_; }
  // Rows to allocate for a block, with room for its last step's surplus.
  int64_t block_capacity() const;

  void zero_padding(const Sequence& sequence, int64_t width) const;

 private:
  int64_t time_;
  bool ragged_, reverse_;
  int64_t block_rows_;
  std::vector<Lane> lanes_;
  Dims running_, step_sizes_, block_sizes_;
};

// Copies a row, or zeroes it if `from` is null.
void copy_or_zero(const float* from, int64_t width, float* to);

}  // namespace trainrt
