#include "fused/planar/kernel.hpp"

#include "runtime/cache_size.hpp"

namespace trainrt::planar {
namespace {

// A block of this many positions repays the work of starting it.
constexpr int64_t kLongBlock = 1024;

// What a tap reads along one axis: a phase of x, in the cell `shift` after the output's.
struct Reach {
  int64_t shift, phase;
};

Reach reach_of(const ConvolutionShape& shape, size_t axis, int64_t tap) {
  const int64_t pixel = tap * shape.dilation[axis] - shape.padding[axis],
                stride = shape.stride[axis];
  const int64_t phase = (pixel % stride + stride) % stride;
  return {(pixel - phase) / stride, phase};
}

Image image_of(const Operand& operand) {
  const Dims &shape = operand.shape, &strides = operand.strides;
  // The stride of an axis of extent 1 means nothing.
  const int64_t channel_stride = shape[3] > 1 ? strides[3] : 1;
  const int64_t column_stride = shape[2] > 1 ? strides[2] : channel_stride == 1 ? shape[3] : 1;
  const Image image{
      {shape[1], strides[1]}, {shape[2], column_stride}, shape[3], channel_stride, strides[0]};
  require(image.is_channels_last() || column_stride == 1 || shape[0] == 0, "an image's layout");
  return image;
}

}  // namespace

PlanarKernel::PlanarKernel(const Spec& spec, bool result_has_planes)
    : shape_(spec, Shape::Layout::kAny),
      inputs_(shape_.filters[1]),
      outputs_(shape_.filters[0] / shape_.groups),
      taps_(shape_.filters[2] * shape_.filters[3]),
      filter_size_(inputs_ * taps_),
      x_(image_of(spec[Shape::x_slot(shape_.pass)])),
      y_(image_of(spec[Shape::y_slot(shape_.pass)])),
      grid_{shape_.x[0], cut_into_cells(0, x_.down), cut_into_cells(1, x_.across)} {
  if (taps_ == 1 && shape_.stride == Dims{1, 1} && shape_.padding == Dims{0, 0}) merge_rows();
  const auto [before, after] = std::minmax({int64_t{0}, distance(0), distance(taps_ - 1)});
  halo_ = {-round_up(-before, kLineFloats), after};

  // Each block copies its halo again, so it must be several times as long.
  const int64_t result_planes = result_has_planes ? result().planes() : 0;
  const int64_t room = core_cache_bytes() / 4 / sizeof(float) / (source().planes() + result_planes);
  const int64_t best = std::clamp(room, 2 * halo_.size(), std::max(kLongBlock, 8 * halo_.size()));
  block_ = round_up(std::max<int64_t>(std::min(best, grid_.positions()), 1), kPositionGranule);
  source_ = reserve_block(source(), source().planes(), block_ + halo_.size());
  result_ = reserve_block(result(), result_planes, block_);
}

// Returns the grid's extent, which leaves zeros wherever a tap reaches outside the image.
int64_t PlanarKernel::cut_into_cells(size_t axis, Cells& cells) const {
  const int64_t taps = shape_.filters[2 + axis], outputs = shape_.y[1 + axis];
  const Reach first = reach_of(shape_, axis, 0), last = reach_of(shape_, axis, taps - 1);
  cells.size = cells.phases = shape_.stride[axis];
  if (!is_data()) {
    // Pixels and phases after the last that a tap reads are left out.
    const int64_t reached = (outputs - 1 + last.shift) * cells.size + last.phase + 1;
    cells.pixels = std::clamp<int64_t>(reached, 0, cells.pixels);
    cells.phases = 0;
    for (int64_t tap = 0; tap < taps; ++tap) {
      cells.phases = std::max(cells.phases, reach_of(shape_, axis, tap).phase + 1);
    }
  }
  return std::max(cells.count() - first.shift, outputs + std::max<int64_t>(last.shift, 0));
}

// To 1x1 filters, rows that follow each other in memory are one long row, and so are images.
void PlanarKernel::merge_rows() {
  const auto merge = [&](int64_t& count, int64_t x_stride, int64_t y_stride) {
    const auto follows = [&](const Cells& row, int64_t stride) {
      return row.pixels == grid_.columns && (count == 1 || stride == row.pixels * row.pixel_stride);
    };
    if (count == 0 || !follows(x_.across, x_stride) || !follows(y_.across, y_stride)) return false;
    x_.across.pixels = y_.across.pixels = grid_.columns *= std::exchange(count, 1);
    return true;
  };
  if (x_.down.pixels != y_.down.pixels) return;
  if (!merge(grid_.rows, x_.down.pixel_stride, y_.down.pixel_stride)) return;
  x_.down.pixels = y_.down.pixels = 1;
  merge(grid_.images, x_.image_stride, y_.image_stride);
}

// From the position of a result to that of the source that a tap multiplies.
int64_t PlanarKernel::distance(int64_t tap) const {
  const int64_t forward = reach_of(shape_, 0, tap / shape_.filters[3]).shift * grid_.columns +
                          reach_of(shape_, 1, tap % shape_.filters[3]).shift;
  return is_data() ? -forward : forward;
}

PlanarKernel::Store PlanarKernel::reserve_block(const Image& image, int64_t planes,
                                                int64_t positions) {
  // An odd number of lines keeps the planes out of each other's cache sets.
  const int64_t stride = (ceil_div(positions, kLineFloats) | 1) * kLineFloats;
  return {reserve<Run>(most_runs(image, grid_, positions)), reserve(planes * stride), stride};
}

std::vector<std::vector<Term>> PlanarKernel::list_terms(
    const std::function<int64_t(int64_t, int64_t)>& in_filters) const {
  std::vector<std::vector<Term>> terms(result().phases());
  for (int64_t channel = 0; channel < (is_data() ? outputs_ : inputs_); ++channel) {
    for (int64_t tap = 0; tap < taps_; ++tap) {
      const int64_t phase = reach_of(shape_, 0, tap / shape_.filters[3]).phase * x_.across.phases +
                            reach_of(shape_, 1, tap % shape_.filters[3]).phase;
      const int64_t plane = is_data() ? channel : phase * x_.channels + channel;
      terms[is_data() ? phase : 0].push_back(
          {plane * source_.stride + distance(tap) - halo_.begin, in_filters(channel, tap)});
    }
  }
  return terms;
}

}  // namespace trainrt::planar
