// The layout of the convolutions that have few channels on one side or on both.
//
// An image is cut into cells of stride x stride pixels. A pixel's place in its cell is its *phase*.
// Each phase of each channel is copied to a *plane*, in which the cells of the whole batch form one
// long line, with zeros between the rows for padding. Every tap of a filter then reads one plane at
// one fixed distance, whatever the stride, the dilation and the borders.
#pragma once

#include <span>

#include "runtime/kernel.hpp"

namespace trainrt::planar {

// Cell (i, j) of image n has the position (n * rows + i) * columns + j.
struct Grid {
  int64_t images, rows, columns;
  int64_t positions() const { return images * rows * columns; }
};

// Along one axis of an image.
struct Cells {
  int64_t pixels, pixel_stride;  // the stride is in floats
  int64_t size = 1;              // of a cell, in pixels
  int64_t phases = 1;            // a cell's first pixels, which are those that have planes
  int64_t count() const { return ceil_div(pixels, size); }
};

// A batch of images in which either the channels or the columns are adjacent.
struct Image {
  Cells down, across;
  int64_t channels, channel_stride, image_stride;

  bool is_channels_last() const { return channel_stride == 1 && across.pixel_stride == channels; }
  int64_t phases() const { return down.phases * across.phases; }
  int64_t planes() const { return phases() * channels; }  // by phase, then by channel
};

// The part of one row of an image that lies in a block of positions.
struct Run {
  int64_t offset;    // in the images
  int64_t position;  // from the start of the block
  int64_t phase;     // of its first pixel
  int64_t cells, pixels;
};

constexpr int64_t most_runs(const Image& image, Grid grid, int64_t positions) {
  return (positions / grid.columns + 2) * image.down.phases;
}

// The positions may lie outside the grid.
std::span<const Run> list_runs(const Image& image, Grid grid, Range positions, Run* room);

struct Planes {
  float* data;
  int64_t stride;
  Planes from(int64_t plane) const { return {data + plane * stride, stride}; }
};

// Of the first `positions` in each plane, those that no run fills become zeros.
void split_into_planes(const float* from, const Image& image, std::span<const Run> runs,
                       int64_t positions, Planes to);
void join_planes(Planes from, const Image& image, std::span<const Run> runs, float* to);

}  // namespace trainrt::planar
