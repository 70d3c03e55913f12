// The elementwise part of one step of each kind of recurrent cell. H is the hidden size, and gates
// are in PyTorch's order. A call steps `units` of the H, and every pointer is to the first of them.
#pragma once

#include <string>

#include "fused/recurrent/schedule.hpp"

namespace trainrt {

struct CellForward {
  int64_t hidden_size, units;
  const float* from_input;   // [rows, gates H]: x W_ih' + b_ih
  const float* from_hidden;  // [rows, gates H]: h W_hh' + b_hh
  float* hidden;             // [rows, H], updated
  float* memory;             // [rows, H], an LSTM's cell state, updated; a GRU's scratch
  Sequence output;           // absent if only the final state is read
  Sequence saved;            // absent for inference
};

struct CellBackward {
  int64_t hidden_size, units;
  Sequence output, saved, initial_hidden, initial_memory;
  Sequence output_gradient;  // may be absent
  float* hidden_gradient;    // [rows, H]
  float* memory_gradient;    // [rows, H], updated
  float* to_input;           // [rows, gates H]: the gradient of from_input
  float* to_hidden;          // that of from_hidden; the same array unless the cell is `gated`
};

struct Cell {
  int64_t gates;
  int64_t saved;  // how many vectors of H each step keeps for backward
  bool has_memory;
  // A GRU gates its hidden state directly. So the two products have different gradients, and
  // backward leaves in hidden_gradient a term that the recurrent product adds to.
  bool gated;
  void (*forward)(const TimeStep&, const CellForward&);
  void (*backward)(const TimeStep&, const CellBackward&);
};

// "tanh", "relu", "lstm" or "gru".
Cell find_cell(const std::string& name);

}  // namespace trainrt
