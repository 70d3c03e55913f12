// The elementwise instructions of a fused loop.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/kernel.hpp"

namespace trainrt {

// Computes `count` elements from up to three dense inputs. A register holds int64 or float32;
// booleans are the floats 0 and 1. Returns false for an integer division by zero.
using Instruction = bool (*)(void* out, const void* a, const void* b, const void* c, int64_t count);

// The instruction for this CPU. Names of instructions on integers end in ".int".
Instruction find_instruction(const std::string& name);

// The instruction set that our vector kernels use on this CPU.
std::string vector_target();

}  // namespace trainrt
