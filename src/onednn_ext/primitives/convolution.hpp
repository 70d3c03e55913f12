// The sizes of a convolution over channels-last images, as every convolution kernel reads them.
//
// Attributes, with one entry for each of the two spatial axes where they are tuples:
//   pass      "forward" (x, filters, bias -> y), "data" (dy, filters, none -> dx)
//             or "weights" (x, dy, none -> dfilters)
//   filters   their shape, [K, C / groups, R, S]
//   stride, dilation, groups
//   padding   before the first element; what follows the last one is implied by the shapes
//   relu      whether forward applies a ReLU to y
#pragma once

#include "runtime/kernel.hpp"

namespace trainrt {

enum class Pass { kForward, kData, kWeights };

Pass pass_of(const Spec& spec);

struct ConvolutionShape {
  enum { kFirst, kSecond, kBias, kResult };
  enum class Layout { kChannelsLast, kAny };  // of the images that a kernel takes

  Pass pass;
  Dims x, y;  // [N, H, W, C] and [N, P, Q, K]
  Dims filters, stride, dilation, padding;
  int64_t groups;
  bool rectifies;

  ConvolutionShape(const Spec& spec, Dims x_shape, Dims y_shape);
  explicit ConvolutionShape(const Spec& spec, Layout layout = Layout::kChannelsLast);

  // The operands that have the shapes of x and of y.
  static size_t x_slot(Pass pass) { return pass == Pass::kData ? kResult : kFirst; }
  static size_t y_slot(Pass pass) {
    return pass == Pass::kForward ? kResult : pass == Pass::kData ? kFirst : kSecond;
  }

  int64_t filter_elements() const { return filters[0] * filters[1] * filters[2] * filters[3]; }
};

// A kernel with one class for forward and the data gradient, and another for the weight gradient.
template <class Convolve, class WeightGradient>
bool register_convolution(std::string kind) {
  const KernelFactory make = [](const Spec& spec) -> std::unique_ptr<Kernel> {
    if (pass_of(spec) == Pass::kWeights) return std::make_unique<WeightGradient>(spec);
    return std::make_unique<Convolve>(spec);
  };
  return register_factory(std::move(kind), Sharing::kDivides, make);
}

}  // namespace trainrt
