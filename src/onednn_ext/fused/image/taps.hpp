// Which input positions each output position reads, along one axis of an image.
//
// The attribute "rule" names how they are chosen:
//   window, padded_window   pooling by "kernel", "stride", "padding" and "dilation"; the weights
//                           average over the positions inside the image, or inside its padding
//   window_sum              the same positions, with weights of 1
//   adaptive                windows that divide the input evenly
//   nearest, nearest-exact, linear, linear_corners
//                           interpolation; "step_0" and "step_1" are the distances between
//                           outputs, or 0 for the ratio of the extents
//   reflect, replicate, circular   "padding" that repeats the image
#pragma once

#include <memory>
#include <span>

#include "runtime/kernel.hpp"

namespace trainrt {

struct Tap {
  int64_t index;
  float weight;
};

// Overlapping windows share their taps, so a table's size is linear in the extents.
struct TapTable {
  int64_t inputs = 0;
  std::vector<Tap> taps;
  std::vector<Range> ranges;  // of `taps`, for each output
  std::vector<float> scales;  // for each output, a factor of all its weights
};

// An immutable table. The threads' kernels, and equal layers, share one.
class Taps {
 public:
  // kTransposed gives the taps of the gradient: which outputs read each input.
  enum class Direction { kForward, kTransposed };

  Taps() = default;
  Taps(const Spec& spec, size_t axis, int64_t inputs, int64_t outputs,
       Direction direction = Direction::kForward);

  std::span<const Tap> operator[](int64_t output) const {
    return {taps_ + ranges_[output].begin, taps_ + ranges_[output].end};
  }
  float get_scale(int64_t output) const { return table_->scales[output]; }
  int64_t inputs() const { return inputs_; }
  int64_t outputs() const { return std::ssize(ranges_); }
  // Whether tap number i, counted through all outputs, reads input i.
  bool reads_inputs_in_turn() const { return in_turn_; }
  // The number of taps, counted through all outputs.
  int64_t size() const { return size_; }

 private:
  std::shared_ptr<const TapTable> table_;
  // Copied from table_, to save inner loops an indirection.
  const Tap* taps_ = nullptr;
  std::span<const Range> ranges_;
  int64_t inputs_ = 0, size_ = 0;
  bool in_turn_ = true;
};

}  // namespace trainrt
