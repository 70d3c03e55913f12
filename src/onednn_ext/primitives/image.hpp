// Describes channels-last images to oneDNN.
#pragma once

#include "primitives/primitive.hpp"

namespace trainrt {

// `shape` is [N, H, W, C].
inline dnnl::memory::desc image_desc(const Dims& shape) {
  require(shape.size() == 4, "an image has four axes");
  return {{shape[0], shape[3], shape[1], shape[2]},
          dnnl::memory::data_type::f32,
          dnnl::memory::format_tag::nhwc};
}

}  // namespace trainrt
