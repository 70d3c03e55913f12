// Loops over channels-last pixels, with the channels in the vector lanes.
#if defined(TRAINRT_FUSED_IMAGE_CHANNELS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINRT_FUSED_IMAGE_CHANNELS_INL
#undef TRAINRT_FUSED_IMAGE_CHANNELS_INL
#else
#define TRAINRT_FUSED_IMAGE_CHANNELS_INL
#endif

#include <hwy/cache_control.h>

#include <algorithm>

#include "fused/image/channels.hpp"
#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

// As for_each_vector, over a range of channels.
template <class Body>
HWY_INLINE void for_each_channel_vector(Range channels, const Body& body) {
  int64_t index = channels.begin;
  for (; index + kLanes <= channels.end; index += kLanes) body(WholeVector{index});
  if (index < channels.end) body(PartVector{index, static_cast<size_t>(channels.end - index)});
}

// What belongs to a vector of channels stays in registers over a strip of this many rows, while
// memory is still read nearly in order.
HWY_INLINE int64_t strip_height(Range columns) { return columns.size() <= 64 ? 16 : 8; }

// Calls body(at, strip) for each vector of each strip. `strip` is the range of its rows' floats.
template <class Body>
HWY_INLINE void for_each_strip(const PixelRows& rows, Range pixels, const Body& body) {
  const int64_t width = rows.width, end = pixels.end * rows.channels;
  const int64_t size = strip_height(rows.columns()) * width;
  for (int64_t first = pixels.begin * rows.channels; first < end;) {
    const int64_t left = end - first;
    const bool is_short = left < width;  // a last row that lacks some pixels
    const Range strip{first, first + (left >= size ? size : is_short ? left : left - left % width)};
    for_each_channel_vector(is_short ? Range{0, left} : rows.columns(),
                            [&](auto at) TRAINRT_INLINE { body(at, strip); });
    first = strip.end;
  }
}

// For an image that comes from main memory: the hardware does not foresee the order of a strip.
HWY_INLINE void prefetch_next_strip(const float* element, Range strip) {
  hwy::Prefetch(element + strip.size());
}

// Long sums are kept in float64. `totals` has room for a whole vector.
HWY_INLINE void add_to_totals(Vec sum, double* totals) {
  const hn::Repartition<double, Floats> dd;
  double* upper = totals + kLanes / 2;
  hn::StoreU(hn::LoadU(dd, totals) + hn::PromoteLowerTo(dd, sum), dd, totals);
  hn::StoreU(hn::LoadU(dd, upper) + hn::PromoteUpperTo(dd, sum), dd, upper);
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
