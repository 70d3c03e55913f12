// The sums of products in a convolution whose source is in planes (fused/planar/planes.hpp).
#pragma once

#include "fused/planar/planes.hpp"

namespace trainrt::planar {

// Positions come in multiples of this, which is a whole number of tiles on every target.
constexpr int64_t kPositionGranule = 128;

// One tap of one channel, or one pixel: its offsets into the source, and into another operand.
struct Term {
  int64_t source, other;
};

// With the outputs in planes too, and neighbouring positions in the vector lanes.
struct Products {
  std::span<const Term> terms;
  const float* source;
  float* filters;  // one for each output
  int64_t filter_stride;
  Planes outputs;
  int64_t output_count, positions;
};

// outputs[k][p] = bias[k] + the sum over terms of filters[k][term] * source[term + p]
// Meanwhile it prefetches `upcoming`, so that memory is not idle while the planes are in use.
void sum_over_terms(const Products& products, const float* bias, bool rectifies,
                    std::span<const float> upcoming);
// filters[k][term] += the sum over p of outputs[k][p] * source[term + p]
void sum_over_positions(const Products& products);

// With channels in the lanes: c[row + k] = bias[k] + the sum over terms of
// source[row + term] * b[term + k], for k < width. Rows are pixels and terms are taps, or, in the
// weight gradient, the reverse.
struct IndexedProduct {
  std::span<const Term> rows, terms;
  const float *source, *b, *bias;
  float* c;
  int64_t width;
  bool accumulate = false;  // add to c
  bool rectifies = false;
};

void multiply(const IndexedProduct& product);

}  // namespace trainrt::planar
