// What lies between two convolutions, as one pass over a channels-last image:
//
//   z = (x - mean) / sqrt(variance + eps) * weight + bias + residual
//   y = max_pool(clamp(z > 0 ? z : slope * z, low, high))
//
// Every part is optional, and a block has a slope or bounds, never both. A bound that is NaN is
// absent, since no comparison with it holds.
#pragma once

#include "fused/image/channels.hpp"
#include "fused/image/taps.hpp"

namespace trainrt {

struct Block {
  PixelRows rows;
  float low = 0, high = 0;
  // For each float of a row. `scale` is weight * inverse_deviation.
  const float *mean = nullptr, *inverse_deviation = nullptr, *scale = nullptr, *bias = nullptr,
              *slope = nullptr;
  Taps down, across;  // of the pooling

  // Whether the windows follow each other with neither gaps nor overlaps.
  bool is_tiled() const { return down.reads_inputs_in_turn() && across.reads_inputs_in_turn(); }
};

// With g the gradient of z: dx = scale * g - offset - tilt * (x - mean).
struct BlockGradient {
  const float *x, *dy;
  const float* chosen;  // the x that each pooling window chose
  const float *offset, *tilt;
  float* dx;
};

struct BlockSums {
  const float *x, *dy;
  const float* y;  // stands in for z where a residual was added
  float* dz;
  double *bias, *weight, *slope;
};

void block_forward(const Block& block, Range pixels, const float* x, const float* residual,
                   float* y);
void block_forward_pooled(const Block& block, Range rows, const float* x, float* y, float* chosen);
void block_sums(const Block& block, Range pixels, const BlockSums& sums);
void block_backward(const Block& block, Range pixels, const BlockGradient& gradient);
// dx may be x if the block is tiled.
void block_backward_pooled(const Block& block, Range images, const BlockGradient& gradient);

}  // namespace trainrt
