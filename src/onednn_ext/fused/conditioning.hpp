// When a norm's float32 mean is too coarse for the deviations from it.
#pragma once

#include <cmath>

namespace trainrt {

// Whether the mean's rounding error could exceed about 1e-6 standard deviations, as it does for
// constant values, or a sum has overflowed. Kernels then take a slower, more precise path.
inline bool is_ill_conditioned(float mean, float variance) {
  constexpr double kMaxRatio = 16;
  const double square = double{mean} * mean;  // in float32 it could underflow
  return !(square <= kMaxRatio * kMaxRatio * variance && std::isfinite(variance));
}

}  // namespace trainrt
