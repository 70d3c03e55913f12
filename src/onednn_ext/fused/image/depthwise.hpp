// Which pixels a depthwise convolution multiplies by which taps. Offsets are counted in floats.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace trainrt {

// Along one axis. The offsets of the two axes add up.
struct FilterTap {
  int64_t pixel;  // in the source image
  int64_t tap;    // in the filters, which are [R, S, channels]
};

// Evenly spaced pixels of a result's row that use the same taps. `taps` are the first pixel's.
struct PixelRun {
  int64_t first, count;
  std::vector<FilterTap> taps;
};

struct DepthwisePlan {
  int64_t channels = 0, filter_floats = 0;
  bool rectifies = false;
  int64_t source_image = 0, result_row = 0;
  int64_t source_step = 0, result_step = 0;  // between the pixels of a run
  std::vector<std::vector<FilterTap>> down;  // for each row of the result
  std::vector<PixelRun> across;
  std::vector<int64_t> new_pixels;  // to prefetch, from the last pixel that an output reads
};

}  // namespace trainrt
