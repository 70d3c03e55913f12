// A convolution pass by its definition: which source pixel and filter tap each product uses.
// The corrections to Winograd's results, in exact_zeros.hpp and direct.hpp, work from it.
#pragma once

#include "fused/winograd/steps.hpp"
#include "primitives/convolution.hpp"

namespace trainrt::winograd {

// The source is dy and the result dx in the data gradient. Otherwise they are x and y.
struct Stencil {
  struct Axis {
    int64_t source_extent, result_extent, tap_count;
    int64_t stride, tap_step, offset;

    // Negative where the tap reads padding.
    int64_t get_source_index(int64_t result_index, int64_t tap) const {
      const int64_t index = result_index * stride + tap * tap_step + offset;
      return index < source_extent ? index : -1;
    }
  };

  Axis down, across;
  int64_t image_count, source_channels, result_channels, tap_count;
  int64_t filter_source_stride, filter_result_stride;  // between channels; taps are contiguous

  explicit Stencil(const ConvolutionShape& shape) {
    const bool is_data = shape.pass == Pass::kData;
    const Dims &source = is_data ? shape.y : shape.x, &result = is_data ? shape.x : shape.y;
    const int64_t sign = is_data ? -1 : 1;
    const auto make_axis = [&](size_t i) {
      return Axis{source[1 + i],
                  result[1 + i],
                  shape.filters[2 + i],
                  shape.stride[i],
                  sign * shape.dilation[i],
                  -sign * shape.padding[i]};
    };
    down = make_axis(0);
    across = make_axis(1);
    image_count = source[0];
    source_channels = source[3];
    result_channels = result[3];
    tap_count = down.tap_count * across.tap_count;
    filter_source_stride = is_data ? result_channels * tap_count : tap_count;
    filter_result_stride = is_data ? tap_count : source_channels * tap_count;
  }

  // The source pixel that a tap of a result pixel reads, or null for padding.
  const float* find_source(const float* source, Pixel pixel, int64_t tap_row,
                           int64_t tap_column) const {
    const int64_t row = down.get_source_index(pixel.row, tap_row);
    const int64_t column = across.get_source_index(pixel.column, tap_column);
    if (row < 0 || column < 0) return nullptr;
    const int64_t image_row = pixel.image * down.source_extent + row;
    return source + (image_row * across.source_extent + column) * source_channels;
  }

  int64_t get_result_offset(Pixel pixel) const {
    const int64_t image_row = pixel.image * down.result_extent + pixel.row;
    return (image_row * across.result_extent + pixel.column) * result_channels;
  }
};

// The operands of forward or the data gradient, and the result channels that this thread computes.
struct ImageOperands {
  const float *source, *filters, *bias;
  float* result;
  Range channels;
  bool fuse_relu;

  float apply_bias_and_relu(float sum, int64_t channel) const {
    const float value = sum + (bias ? bias[channel] : 0);
    return fuse_relu && value <= 0 ? 0 : value;
  }
};

// The pixels of one tile of the result that lie inside the image.
struct TilePixels {
  Pixel pixels[kTile * kTile];
  int64_t count = 0;

  TilePixels(const Tiling& tiling, int64_t tile) {
    const Pixel origin = get_tile_origin(tiling, tile);
    for (int64_t i = 0; i < kTile; ++i) {
      for (int64_t j = 0; j < kTile; ++j) {
        const Pixel pixel{origin.image, origin.row + i * tiling.dilation_down,
                          origin.column + j * tiling.dilation_across};
        if (pixel.row < tiling.height && pixel.column < tiling.width) pixels[count++] = pixel;
      }
    }
  }
};

}  // namespace trainrt::winograd
