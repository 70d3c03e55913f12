// Winograd's method leaves rounding noise of either sign in a result whose products are all zero.
// A comparison, a ReLU's gradient or Adam would amplify it, so those results are overwritten.
//
// They are found from the operands' patterns of zeros, with no threshold. One nonzero product rules
// a result out, and the search stops there, so dense operands cost almost nothing.
#pragma once

#include "fused/winograd/stencil.hpp"

namespace trainrt::winograd {

// A bit for each of a group of result channels. It is as wide as a float, so that a comparison of
// source channels selects among masks lane by lane.
using ChannelMask = uint32_t;
constexpr int64_t kGroupChannels = 32;

// A table of masks is [group, tap, row]. A row has a mask for each source channel, padding to whole
// vectors, and then the union of those masks.
inline int64_t get_mask_row_size(const Stencil& stencil) {
  return round_up(stencil.source_channels, kChannelGranule) + kChannelGranule;
}

inline int64_t get_mask_table_size(const Stencil& stencil, Range channels) {
  return ceil_div(channels.size(), kGroupChannels) * stencil.tap_count * get_mask_row_size(stencil);
}

// What one run knows about the zeros of its filters.
struct FilterPattern {
  bool has_dense_probe;  // no tap of the first kProbeChannels source channels is zero
  ChannelMask* masks;    // the nonzero taps; filled when first needed
  bool has_masks = false;
};

FilterPattern probe_filters(const Stencil& stencil, const ImageOperands& operands,
                            ChannelMask* mask_table);

// For forward and the data gradient. The tile's source pixels and the filters must be finite.
void restore_tile_zeros(const Stencil& stencil, const ImageOperands& operands,
                        const TilePixels& tile, FilterPattern& pattern);

// For the weight gradient of the filters in `channels`. Elements that are not finite stay.
void restore_filter_gradient_zeros(const Stencil& stencil, const float* x, const float* dy,
                                   Range channels, ChannelMask* mask_table, float* gradient);

}  // namespace trainrt::winograd
