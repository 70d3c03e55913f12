#include "fused/winograd/direct.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/winograd/direct.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using namespace trainrt::winograd;

// Channels of the source and of the result in one block of the filters.
constexpr int64_t kBlockChannels = 32;
using FilterBlock = float[kBlockChannels][kBlockChannels];  // [source, result]

void gather_filter_block(const Stencil& stencil, const float* tap, Range sources, Range results,
                         FilterBlock& block) {
  for (int64_t i = 0; i < sources.size(); ++i) {
    const float* row = tap + (sources.begin + i) * stencil.filter_source_stride;
    for (int64_t j = 0; j < results.size(); ++j) {
      block[i][j] = row[(results.begin + j) * stencil.filter_result_stride];
    }
  }
}

void add_products(const float* pixel, int64_t count, const FilterBlock& block, float* sums) {
  constexpr int kVectors = kBlockChannels / kLanes;
  Vec partial[kVectors];
  unrolled<kVectors>([&](int v) TRAINRT_INLINE { partial[v] = splat(0); });
  for (int64_t i = 0; i < count; ++i) {
    unrolled<kVectors>([&](int v) TRAINRT_INLINE {
      partial[v] = hn::MulAdd(splat(pixel[i]), hn::LoadU(df, block[i] + v * kLanes), partial[v]);
    });
  }
  unrolled<kVectors>([&](int v) TRAINRT_INLINE {
    hn::StoreU(hn::LoadU(df, sums + v * kLanes) + partial[v], df, sums + v * kLanes);
  });
}

}  // namespace

void convolve_channels(const Stencil& stencil, const ImageOperands& operands,
                       const TilePixels& tile, Range results) {
  float sums[kTile * kTile][kBlockChannels] = {};
  FilterBlock block = {};
  for (int64_t first = 0; first < stencil.source_channels; first += kBlockChannels) {
    const Range sources{first, std::min(first + kBlockChannels, stencil.source_channels)};
    for (int64_t tap = 0; tap < stencil.tap_count; ++tap) {
      const int64_t row = tap / stencil.across.tap_count, column = tap % stencil.across.tap_count;
      gather_filter_block(stencil, operands.filters + tap, sources, results, block);
      for (int64_t i = 0; i < tile.count; ++i) {
        const float* pixel = stencil.find_source(operands.source, tile.pixels[i], row, column);
        if (pixel) add_products(pixel + first, sources.size(), block, sums[i]);
      }
    }
  }
  for (int64_t i = 0; i < tile.count; ++i) {
    float* pixel = operands.result + stencil.get_result_offset(tile.pixels[i]);
    for (int64_t channel = results.begin; channel < results.end; ++channel) {
      pixel[channel] = operands.apply_bias_and_relu(sums[i][channel - results.begin], channel);
    }
  }
}

void convolve_tile(const Stencil& stencil, const ImageOperands& operands, const TilePixels& tile) {
  const auto [begin, end] = operands.channels;
  for (int64_t first = begin; first < end; first += kBlockChannels) {
    convolve_channels(stencil, operands, tile, {first, std::min(first + kBlockChannels, end)});
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(convolve_tile);

void winograd::convolve_tile_directly(const Stencil& stencil, const ImageOperands& operands,
                                      const TilePixels& tile) {
  HWY_DYNAMIC_DISPATCH(convolve_tile)(stencil, operands, tile);
}

}  // namespace trainrt
#endif
