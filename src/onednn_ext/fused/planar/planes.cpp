#include "fused/planar/planes.hpp"

#include <hwy/cache_control.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/planar/planes.cpp"
#include <hwy/foreach_target.h>

#include "fused/transpose-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using planar::Image, planar::Planes, planar::Run;

// A run as a matrix, with a row for each cell. Its first columns have planes.
struct Matrix {
  int64_t in_image, in_planes;  // where it starts
  DenseRows cells;
  int64_t columns, column_stride;

  // The image may end inside the last cell.
  HWY_INLINE int64_t last_columns() const {
    return std::min(columns, cells.floats - (cells.rows - 1) * cells.width);
  }
};

HWY_INLINE void prefetch(const float* first, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineFloats) hwy::Prefetch(first + i);
  hwy::Prefetch(first + count - 1);
}

// Calls narrow(matrix, its padded width) or wide(matrix), in the order of the image's memory.
template <class Narrow, class Wide>
HWY_INLINE void for_each_matrix(Image image, std::span<const Run> runs, int64_t plane_stride,
                                const Narrow& narrow, const Wide& wide) {
  // A matrix has all the channels if they are adjacent, and otherwise one.
  const int64_t together = image.is_channels_last() ? image.channels : 1;
  const int64_t width = image.across.size * together, phase_stride = image.channels * plane_stride;
  const int64_t columns = image.across.phases * together;
  const int64_t column_stride = together > 1 ? plane_stride : phase_stride;
  const auto visit = [&](const auto& body) TRAINRT_INLINE {
    for (int64_t c = 0; c < image.channels; c += together) {
      for (const Run& run : runs) {
        body(Matrix{run.offset + c * image.channel_stride,
                    run.phase * phase_stride + c * plane_stride + run.position,
                    {run.cells, width, run.pixels * together},
                    columns,
                    column_stride});
      }
    }
  };
  if (width > kNarrowRow) return visit(wide);
  with_padded_width(width, [&](auto padded) TRAINRT_INLINE {
    visit([&](const Matrix& matrix) TRAINRT_INLINE { narrow(matrix, padded); });
  });
}

}  // namespace

void split_for_target(const float* from, const Image& image, std::span<const Run> runs,
                      int64_t positions, Planes to) {
  int64_t filled = 0;
  for (const Run& run : runs) {
    filled += run.cells - (run.pixels - (run.cells - 1) * image.across.size < image.across.phases);
  }
  if (filled < positions * image.down.phases)
    std::fill_n(to.data, image.planes() * to.stride, 0.0f);
  const int64_t next_channel = image.is_channels_last() ? 0 : image.channel_stride;
  for_each_matrix(
      image, runs, to.stride,
      [&](const Matrix& m, auto padded) TRAINRT_INLINE {
        // The hardware does not foresee the jump to the next channel, nor skipped rows.
        if (next_channel) prefetch(from + m.in_image + next_channel, m.cells.floats);
        deinterleave<padded>(from + m.in_image, m.cells, m.columns, to.data + m.in_planes,
                             m.column_stride);
      },
      [&](const Matrix& m) TRAINRT_INLINE {
        const float* pixels = from + m.in_image;
        float* planes = to.data + m.in_planes;
        const int64_t width = m.cells.width, last = m.last_columns();
        const int64_t whole = m.cells.rows - (last < m.columns);
        transpose(pixels, width, whole, m.columns, planes, m.column_stride);
        if (last == m.columns) return;
        transpose(pixels + whole * width, width, 1, last, planes + whole, m.column_stride);
      });
}

void join_for_target(Planes from, const Image& image, std::span<const Run> runs, float* to) {
  for_each_matrix(
      image, runs, from.stride,
      [&](const Matrix& m, auto padded) TRAINRT_INLINE {
        interleave<padded>(from.data + m.in_planes, m.column_stride, m.cells, to + m.in_image);
      },
      [&](const Matrix& m) TRAINRT_INLINE {
        const float* planes = from.data + m.in_planes;
        float* pixels = to + m.in_image;
        const int64_t width = m.cells.width, last = m.last_columns();
        const int64_t whole = m.cells.rows - (last < width);
        transpose(planes, m.column_stride, width, whole, pixels, width);
        if (last == width) return;
        transpose(planes + whole, m.column_stride, last, 1, pixels + whole * width, width);
      });
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(split_for_target);
HWY_EXPORT(join_for_target);

namespace planar {

std::span<const Run> list_runs(const Image& image, Grid grid, Range positions, Run* room) {
  const Cells down = image.down, across = image.across;
  const int64_t begin = std::max<int64_t>(positions.begin, 0), line = begin / grid.columns;
  const int64_t end = std::min(positions.end, grid.positions()), cells_across = across.count();
  int64_t n = line / grid.rows, i = line % grid.rows;
  Run* next = room;
  for (int64_t start = line * grid.columns; start < end; start += grid.columns) {
    const Range cells{std::max<int64_t>(begin - start, 0), std::min(end - start, cells_across)};
    const int64_t top = i * down.size, left = cells.begin * across.size;
    const int64_t pixels = std::min(cells.end * across.size, across.pixels) - left;
    for (int64_t row = 0; pixels > 0 && row < std::min(down.phases, down.pixels - top); ++row) {
      *next++ = {
          n * image.image_stride + (top + row) * down.pixel_stride + left * across.pixel_stride,
          start + cells.begin - positions.begin, row * across.phases, cells.size(), pixels};
    }
    if (++i == grid.rows) i = 0, ++n;
  }
  return {room, next};
}

void split_into_planes(const float* from, const Image& image, std::span<const Run> runs,
                       int64_t positions, Planes to) {
  HWY_DYNAMIC_DISPATCH(split_for_target)(from, image, runs, positions, to);
}

void join_planes(Planes from, const Image& image, std::span<const Run> runs, float* to) {
  HWY_DYNAMIC_DISPATCH(join_for_target)(from, image, runs, to);
}

}  // namespace planar
}  // namespace trainrt
#endif
