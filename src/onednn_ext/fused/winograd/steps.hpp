// The steps of a 3x3 convolution by Winograd's F(4x4, 3x3), which needs a quarter of the products.
//
// Images are cut into tiles of 4x4 outputs. Transformed, a tile or a filter has 36 points, and at
// each point the convolution is a matrix product over channels.
// With dilation, the pixels of a tile lie that far apart, and neighbouring tiles interleave.
#pragma once

#include "fused/image/channels.hpp"

namespace trainrt::winograd {

constexpr int64_t kTile = 4, kPoints = 36, kTaps = 9;

// One row-major matrix for each point. Its rows have room for whole vectors.
struct Planes {
  float* data;
  int64_t row_stride, point_stride;
};

// Channels-last images, and how the tiles lie on them.
struct Tiling {
  int64_t height, width, channels;
  int64_t tiles_down, tiles_across;
  int64_t dilation_down, dilation_across;
  int64_t top = 0, left = 0;                   // the padding before the first tile
  int64_t stride_down = 1, stride_across = 1;  // tiles take only the pixels that lie this far apart
};

struct Pixel {
  int64_t image, row, column;
};

// The first of a tile's 4x4 outputs.
inline Pixel get_tile_origin(const Tiling& tiling, int64_t tile) {
  const int64_t band = tile / tiling.tiles_across;
  const auto get_start = [](int64_t index, int64_t dilation) {
    return index / dilation * dilation * kTile + index % dilation;
  };
  return {band / tiling.tiles_down, get_start(band % tiling.tiles_down, tiling.dilation_down),
          get_start(tile % tiling.tiles_across, tiling.dilation_across)};
}

// A bit for each tile of a range, which has at most 64.
using TileMask = uint64_t;

// A nonzero product is looked for among this many source channels first (see exact_zeros.hpp).
constexpr int64_t kProbeChannels = 32;

// Planes of [tiles, channels] from 6x6 inputs, or from the gradients of 4x4 outputs. `zeros` is a
// pixel of padding. transform_inputs returns tiles in which every 3x3 window has a nonzero value
// among the first kProbeChannels of `channels`.
TileMask transform_inputs(const float* x, const Tiling& tiling, Range tiles, Range channels,
                          const float* zeros, Planes to);
void transform_output_gradients(const float* dy, const Tiling& tiling, Range tiles, Range channels,
                                const float* zeros, Planes to);

// From planes of [tiles, channels]. Outputs that lie outside the image go to the pixel `spare`.
// Returns the tiles that have a NaN or an infinity.
TileMask transform_outputs(Planes from, const Tiling& tiling, Range tiles, Range channels,
                           const float* bias, bool rectifies, float* spare, float* y);

// Part of the filters [K, C, 3, 3]. `filters` points to its first tap.
struct FilterPart {
  float* filters;
  int64_t stride;  // from one k to the next
  int64_t k, c;    // its extents, which are multiples of kChannelGranule
};

void transform_filters(FilterPart from, Planes to);          // to [c, k]
void transform_flipped_filters(FilterPart from, Planes to);  // to [k, c], for the data gradient
void transform_filter_gradients(Planes from, FilterPart to, bool accumulate);  // from [k, c]

}  // namespace trainrt::winograd
