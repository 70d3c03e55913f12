#pragma once

#include <numeric>

#include "runtime/kernel.hpp"

namespace trainrt {

// Threads divide channels in whole cache lines, which are also whole vectors on every target.
constexpr int64_t kChannelGranule = kLineFloats;

// Channels-last pixels as the rows of a matrix. A row is one pixel, or, if a pixel would not fill
// a vector, as many as fill whole vectors. Values for each channel then repeat along a row.
struct PixelRows {
  int64_t channels = 0;
  Range mine;         // the channels that this thread computes
  int64_t width = 0;  // of a row

  PixelRows() = default;
  PixelRows(int64_t pixels, int64_t channel_count, Share share = {})
      : channels(channel_count), mine(share.of(channels, kChannelGranule)), width(channels) {
    const int64_t long_row = std::lcm(channels, kChannelGranule);
    // Repeating and gathering cost about as much for each float of a row as a pixel does.
    if (channels < kChannelGranule && mine.size() > 0 && pixels >= long_row) width = long_row;
  }

  Range columns() const { return width == channels ? mine : Range{0, width}; }
  int64_t padded_width() const { return round_up(width, kChannelGranule); }

  // Copies a row's first pixel to the others.
  void repeat(float* row) const {
    for (int64_t first = channels; first < width; first += channels) {
      for (int64_t c = 0; c < channels; ++c) row[first + c] = row[c];
    }
  }

  // Adds a row's other pixels to its first.
  void gather(double* row) const {
    for (int64_t first = channels; first < width; first += channels) {
      for (int64_t c = 0; c < channels; ++c) row[c] += row[first + c];
    }
  }
};

}  // namespace trainrt
