#include "fused/winograd/exact_zeros.hpp"

#include <bit>
#include <span>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/winograd/exact_zeros.cpp"
#include <hwy/foreach_target.h>

#include "fused/winograd/nonzero-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using namespace trainrt::winograd;

constexpr hn::RebindToUnsigned<Floats> du;
using Masks = hn::Vec<decltype(du)>;

// `masks` in the lanes where `values` is not zero.
HWY_INLINE Masks select_nonzero(Vec values, Masks masks) {
  return hn::IfThenZeroElse(hn::RebindMask(du, values == splat(0)), masks);
}

HWY_INLINE ChannelMask reduce_or(Masks masks) {
  ChannelMask lanes[kLanes], result = 0;
  hn::StoreU(masks, du, lanes);
  for (const ChannelMask lane : lanes) result |= lane;
  return result;
}

// Bit i is set if values[i] is not zero. `count` is at most kGroupChannels.
HWY_INLINE ChannelMask compute_nonzero_mask(const float* values, int64_t count) {
  uint64_t bits = 0;
  for_each_vector(count, [&](auto at) TRAINRT_INLINE {
    bits |= hn::BitsFromMask(df, hn::Not(at.load(values) == splat(0))) << at.index;
  });
  return static_cast<ChannelMask>(bits);
}

// Calls body(index) for each bit that is set.
template <class Body>
HWY_INLINE void for_each_bit(ChannelMask mask, const Body& body) {
  for (; mask; mask &= mask - 1) body(std::countr_zero(mask));
}

// One group of result channels, and its part of a mask table.
struct Group {
  Range channels;
  ChannelMask* masks;
  int64_t row_size;

  HWY_INLINE ChannelMask* get_row(int64_t tap) const { return masks + tap * row_size; }
  HWY_INLINE ChannelMask& get_union(int64_t tap) const { return get_row(tap)[row_size - 1]; }
  HWY_INLINE ChannelMask compute_total_union(int64_t tap_count) const {
    ChannelMask total = 0;
    for (int64_t tap = 0; tap < tap_count; ++tap) total |= get_union(tap);
    return total;
  }
};

template <class Body>
HWY_INLINE void for_each_group(const Stencil& stencil, Range channels, ChannelMask* table,
                               const Body& body) {
  const int64_t row_size = get_mask_row_size(stencil);
  for (int64_t first = channels.begin; first < channels.end; first += kGroupChannels) {
    body(Group{{first, std::min(first + kGroupChannels, channels.end)}, table, row_size});
    table += stencil.tap_count * row_size;
  }
}

void fill_filter_masks(const Stencil& stencil, const float* filters, const Group& group) {
  std::fill_n(group.masks, stencil.tap_count * group.row_size, 0);
  filters += group.channels.begin * stencil.filter_result_stride;
  for (int64_t source = 0; source < stencil.source_channels; ++source) {
    for (int64_t tap = 0; tap < stencil.tap_count; ++tap) {
      const float* first = filters + source * stencil.filter_source_stride + tap;
      ChannelMask mask = 0;
      for (int64_t i = group.channels.size(); i-- > 0;) {
        mask = mask << 1 | (first[i * stencil.filter_result_stride] != 0);
      }
      group.get_row(tap)[source] = mask;
      group.get_union(tap) |= mask;
    }
  }
}

// Whether a pixel's receptive field has a nonzero value among `count` channels from `source` on.
HWY_INLINE bool has_nonzero_input(const Stencil& stencil, const float* source, Pixel pixel,
                                  int64_t count) {
  for (int64_t row = 0; row < stencil.down.tap_count; ++row) {
    for (int64_t column = 0; column < stencil.across.tap_count; ++column) {
      const float* input = stencil.find_source(source, pixel, row, column);
      if (input && has_nonzero(input, count)) return true;
    }
  }
  return false;
}

// The channels of a pixel that have no nonzero product. A filter of zeros is exact already.
ChannelMask find_zero_channels(const Stencil& stencil, const float* source, Pixel pixel,
                               const Group& group) {
  ChannelMask pending = group.compute_total_union(stencil.tap_count);
  for (int64_t row = 0, tap = 0; pending && row < stencil.down.tap_count; ++row) {
    for (int64_t column = 0; column < stencil.across.tap_count; ++column, ++tap) {
      if (!(pending & group.get_union(tap))) continue;
      const float* input = stencil.find_source(source, pixel, row, column);
      if (!input) continue;
      Masks reached = hn::Zero(du);
      for_each_vector(stencil.source_channels, [&](auto at) TRAINRT_INLINE {
        reached |= select_nonzero(at.load(input), hn::LoadU(du, group.get_row(tap) + at.index));
      });
      pending &= ~reduce_or(reached);
    }
  }
  return pending;
}

// The weight gradient's masks hold the elements for which no nonzero product has been seen yet.
// Filters and source channels whose gradient is all zero need no search.
void initialize_pending(const Stencil& stencil, const float* gradient, const Group& group) {
  const int64_t filter_size = stencil.filter_result_stride;
  gradient += group.channels.begin * filter_size;
  ChannelMask live_filters = 0;
  for (int64_t i = 0; i < group.channels.size(); ++i) {
    live_filters |= ChannelMask{has_nonzero(gradient + i * filter_size, filter_size)} << i;
  }
  std::fill_n(group.masks, group.row_size, 0);
  for (int64_t source = 0; source < stencil.source_channels; ++source) {
    const float* taps = gradient + source * stencil.tap_count;
    for (ChannelMask rest = live_filters; rest; rest &= rest - 1) {
      if (!has_nonzero(taps + std::countr_zero(rest) * filter_size, stencil.tap_count)) continue;
      group.masks[source] = live_filters;
      break;
    }
  }
  group.get_union(0) = live_filters;
  for (int64_t tap = 1; tap < stencil.tap_count; ++tap) {
    std::copy_n(group.masks, group.row_size, group.get_row(tap));
  }
}

constexpr int64_t kSegmentPixels = 16;

// Consecutive pixels of a row of dy, and where their channels are not zero.
struct Segment {
  int64_t size = 0;
  ChannelMask gradients[kSegmentPixels], any_gradient = 0;
};

// Clears the elements of one tap that have a nonzero product with the segment's `pixels`, and
// returns the row's union. `input` is the pixel of x that the tap reads for the first of them.
HWY_INLINE ChannelMask clear_pending(const Stencil& stencil, const float* input,
                                     const Segment& segment, Range pixels, ChannelMask* row) {
  const int64_t input_step = stencil.across.stride * stencil.source_channels;
  const Masks any_gradient = hn::Set(du, segment.any_gradient);
  Masks remaining = hn::Zero(du);
  for_each_vector(stencil.source_channels, [&](auto at) TRAINRT_INLINE {
    Masks pending = hn::LoadU(du, row + at.index);
    // What stays pending for long belongs to rarely active channels, so most vectors are skipped.
    if (!hn::AllTrue(du, (pending & any_gradient) == hn::Zero(du))) {
      Masks reached = hn::Zero(du);
      for (int64_t i = 0; i < pixels.size(); ++i) {
        const Masks gradients = hn::Set(du, segment.gradients[pixels.begin + i]);
        reached |= select_nonzero(at.load(input + i * input_step), gradients);
      }
      pending = hn::AndNot(reached, pending);
      hn::StoreU(pending, du, row + at.index);
    }
    remaining |= pending;
  });
  return reduce_or(remaining);
}

// Searches the pixels of a row of dy from `first` on.
void search_segment(const Stencil& stencil, const float* x, const float* dy, Pixel first,
                    const Group& group) {
  Segment segment;
  segment.size = std::min(kSegmentPixels, stencil.across.result_extent - first.column);
  dy += stencil.get_result_offset(first) + group.channels.begin;
  for (int64_t i = 0; i < segment.size; ++i, dy += stencil.result_channels) {
    segment.gradients[i] = compute_nonzero_mask(dy, group.channels.size());
    segment.any_gradient |= segment.gradients[i];
  }
  for (int64_t column = 0; column < stencil.across.tap_count; ++column) {
    const auto reads_padding = [&](int64_t i) {
      return stencil.across.get_source_index(first.column + i, column) < 0;
    };
    Range pixels{0, segment.size};
    while (pixels.size() > 0 && reads_padding(pixels.begin)) ++pixels.begin;
    while (pixels.size() > 0 && reads_padding(pixels.end - 1)) --pixels.end;
    const Pixel start{first.image, first.row, first.column + pixels.begin};
    for (int64_t row = 0; row < stencil.down.tap_count; ++row) {
      const int64_t tap = row * stencil.across.tap_count + column;
      ChannelMask& pending = group.get_union(tap);
      const float* input = stencil.find_source(x, start, row, column);
      if (input && (pending & segment.any_gradient)) {
        pending = clear_pending(stencil, input, segment, pixels, group.get_row(tap));
      }
    }
  }
}

// Until nothing is pending. Each image starts with its middle row, where no tap reads padding and
// blank areas are rare.
void search_batch(const Stencil& stencil, const float* x, const float* dy, Range channels,
                  ChannelMask* mask_table) {
  const int64_t height = stencil.down.result_extent;
  for (int64_t image = 0; image < stencil.image_count; ++image) {
    for (int64_t i = 0; i < height; ++i) {
      const int64_t row = (i + height / 2) % height;
      for (int64_t column = 0; column < stencil.across.result_extent; column += kSegmentPixels) {
        bool has_pending = false;
        for_each_group(stencil, channels, mask_table, [&](const Group& group) {
          if (!group.compute_total_union(stencil.tap_count)) return;
          has_pending = true;
          search_segment(stencil, x, dy, {image, row, column}, group);
        });
        if (!has_pending) return;
      }
    }
  }
}

}  // namespace

bool has_dense_probe(const Stencil& stencil, const ImageOperands& operands) {
  const int64_t probe = std::min(kProbeChannels, stencil.source_channels);
  const float* first = operands.filters + operands.channels.begin * stencil.filter_result_stride;
  // The taps of one of the two channel axes are contiguous.
  const bool by_source = stencil.filter_source_stride > stencil.filter_result_stride;
  const int64_t run_count = by_source ? probe : operands.channels.size();
  const int64_t run_size = (by_source ? operands.channels.size() : probe) * stencil.tap_count;
  const int64_t stride = std::max(stencil.filter_source_stride, stencil.filter_result_stride);
  auto is_zero = hn::FirstN(df, 0);
  for (int64_t run = 0; run < run_count; ++run) {
    for_each_vector(run_size, [&](auto at) TRAINRT_INLINE {
      is_zero = hn::Or(is_zero, at.load(first + run * stride, 1) == splat(0));
    });
  }
  return hn::AllFalse(df, is_zero);
}

void restore_tile(const Stencil& stencil, const ImageOperands& operands, const TilePixels& tile,
                  FilterPattern& pattern) {
  const int64_t probe = std::min(kProbeChannels, stencil.source_channels);
  for (const Pixel pixel : std::span(tile.pixels, tile.count)) {
    const bool has_probe_input = has_nonzero_input(stencil, operands.source, pixel, probe);
    if (has_probe_input && pattern.has_dense_probe) continue;
    float* result = operands.result + stencil.get_result_offset(pixel);
    const int64_t rest = stencil.source_channels - probe;
    if (!has_probe_input &&
        !(rest && has_nonzero_input(stencil, operands.source + probe, pixel, rest))) {
      for_each_channel_vector(operands.channels, [&](auto at) TRAINRT_INLINE {
        const Vec bias = operands.bias ? at.load(operands.bias) : splat(0);
        at.store(operands.fuse_relu ? relu(bias) : bias, result);
      });
      continue;
    }
    const bool has_masks = std::exchange(pattern.has_masks, true);
    for_each_group(stencil, operands.channels, pattern.masks, [&](const Group& group) {
      if (!has_masks) fill_filter_masks(stencil, operands.filters, group);
      for_each_bit(find_zero_channels(stencil, operands.source, pixel, group), [&](int bit) {
        const int64_t channel = group.channels.begin + bit;
        result[channel] = operands.apply_bias_and_relu(0, channel);
      });
    });
  }
}

void restore_filter_gradient(const Stencil& stencil, const float* x, const float* dy,
                             Range channels, ChannelMask* mask_table, float* gradient) {
  for_each_group(stencil, channels, mask_table,
                 [&](const Group& group) { initialize_pending(stencil, gradient, group); });
  search_batch(stencil, x, dy, channels, mask_table);
  for_each_group(stencil, channels, mask_table, [&](const Group& group) {
    for (int64_t tap = 0; tap < stencil.tap_count; ++tap) {
      for (int64_t source = 0; group.get_union(tap) && source < stencil.source_channels; ++source) {
        for_each_bit(group.get_row(tap)[source], [&](int bit) {
          float& element = gradient[(group.channels.begin + bit) * stencil.filter_result_stride +
                                    source * stencil.filter_source_stride + tap];
          if (std::isfinite(element)) element = 0;
        });
      }
    }
  });
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(has_dense_probe);
HWY_EXPORT(restore_tile);
HWY_EXPORT(restore_filter_gradient);

namespace winograd {

FilterPattern probe_filters(const Stencil& stencil, const ImageOperands& operands,
                            ChannelMask* mask_table) {
  return {HWY_DYNAMIC_DISPATCH(has_dense_probe)(stencil, operands), mask_table};
}

void restore_tile_zeros(const Stencil& stencil, const ImageOperands& operands,
                        const TilePixels& tile, FilterPattern& pattern) {
  HWY_DYNAMIC_DISPATCH(restore_tile)(stencil, operands, tile, pattern);
}

void restore_filter_gradient_zeros(const Stencil& stencil, const float* x, const float* dy,
                                   Range channels, ChannelMask* mask_table, float* gradient) {
  HWY_DYNAMIC_DISPATCH(restore_filter_gradient)(stencil, x, dy, channels, mask_table, gradient);
}

}  // namespace winograd
}  // namespace trainrt
#endif
