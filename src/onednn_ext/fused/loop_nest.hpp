// The iteration space of a fused loop: as few axes as its operands' strides allow.
#pragma once

#include <vector>

#include "runtime/kernel.hpp"

namespace trainrt {

struct LoopNest {
  struct Axis {
    int64_t extent;
    Dims strides;  // by operand
  };

  // The operands from `first_output` on are written. Their stride is 0 along an axis that is
  // reduced, and the team never divides such an axis.
  LoopNest(const Dims& shape, const std::vector<Operand>& operands, size_t first_output,
           Share share);

  std::vector<Axis> axes;    // outermost first; at least two
  Dims starts;               // by operand: where this thread's part begins
  bool transposes = false;   // an operand is dense along the last axis but one
  bool hoists_rows = false;  // the last axis but one lies further out in memory than its place says
  bool idle = false;         // this thread has no part
};

}  // namespace trainrt
