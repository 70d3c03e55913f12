#include "fused/winograd/steps.hpp"

#include <hwy/cache_control.h>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/winograd/steps.cpp"
#include <hwy/foreach_target.h>

#include "fused/image/channels-inl.hpp"
#include "fused/transpose-inl.hpp"
#include "fused/winograd/nonzero-inl.hpp"
#include "fused/winograd/transforms-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using namespace winograd;
using namespace trainrt::winograd;

HWY_INLINE Vec load(const float* from) { return hn::LoadU(df, from); }
HWY_INLINE void store(Vec value, float* to) { hn::StoreU(value, df, to); }

HWY_INLINE auto reader(Planes planes, int64_t row, int64_t column) {
  return [from = planes.data + row * planes.row_stride + column, step = planes.point_stride](
             size_t i, size_t j) TRAINRT_INLINE { return load(from + (i * 6 + j) * step); };
}

HWY_INLINE auto writer(Planes planes, int64_t row, int64_t column) {
  return [to = planes.data + row * planes.row_stride + column, step = planes.point_stride](
             size_t i, size_t j, Vec v) TRAINRT_INLINE { store(v, to + (i * 6 + j) * step); };
}

// Points at each pixel of a tile, or at `outside`.
template <size_t kSize, class Float>
HWY_INLINE void locate(Float* images, const Tiling& tiling, int64_t tile, Float* outside,
                       Float* (&pixels)[kSize][kSize]) {
  const auto [image, top, left] = get_tile_origin(tiling, tile);
  for (int64_t i = 0; i < int64_t{kSize}; ++i) {
    const int64_t row = (top + i * tiling.dilation_down) * tiling.stride_down - tiling.top;
    for (int64_t j = 0; j < int64_t{kSize}; ++j) {
      const int64_t column =
          (left + j * tiling.dilation_across) * tiling.stride_across - tiling.left;
      const bool inside = row >= 0 && row < tiling.height && column >= 0 && column < tiling.width;
      const int64_t pixel = (image * tiling.height + row) * tiling.width + column;
      pixels[i][j] = inside ? images + pixel * tiling.channels : outside;
    }
  }
}

// Calls inspect(tile, pixels) after each tile.
template <class T, class Inspect>
HWY_INLINE void transform_tiles(const float* images, const Tiling& tiling, Range tiles,
                                Range channels, const float* zeros, Planes to,
                                const Inspect& inspect) {
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    const float* pixels[T::kFrom][T::kFrom];
    locate(images, tiling, tile, zeros, pixels);
    for_each_channel_vector(channels, [&](auto at) TRAINRT_INLINE {
      transform<T>([&](size_t i, size_t j) TRAINRT_INLINE { return at.load(pixels[i][j]); },
                   writer(to, tile - tiles.begin, at.index - channels.begin));
    });
    inspect(tile, pixels);
  }
}

// Large filters come from main memory in short runs, which the hardware does not foresee.
HWY_INLINE void prefetch_taps(const float* taps) {
  for (int64_t i = 0; i < kTaps * kLanes; i += kLineFloats) hwy::Prefetch(taps + i);
}

}  // namespace

TileMask inputs(const float* x, const Tiling& tiling, Range tiles, Range channels,
                const float* zeros, Planes to) {
  TileMask covered = 0;
  const int64_t probe = std::min(kProbeChannels, channels.size());
  // Every 3x3 window of a 6x6 tile contains one of the four central pixels.
  const auto probe_centre = [&](int64_t tile, const auto& pixels) TRAINRT_INLINE {
    for (const float* pixel : {pixels[2][2], pixels[2][3], pixels[3][2], pixels[3][3]}) {
      if (!has_nonzero(pixel + channels.begin, probe)) return;
    }
    covered |= TileMask{1} << (tile - tiles.begin);
  };
  transform_tiles<Input>(x, tiling, tiles, channels, zeros, to, probe_centre);
  return covered;
}

void output_gradients(const float* dy, const Tiling& tiling, Range tiles, Range channels,
                      const float* zeros, Planes to) {
  transform_tiles<OutputGradient>(dy, tiling, tiles, channels, zeros, to,
                                  [](int64_t, const auto&) {});
}

TileMask outputs(Planes from, const Tiling& tiling, Range tiles, Range channels, const float* bias,
                 bool rectifies, float* spare, float* y) {
  TileMask non_finite = 0;
  for (int64_t tile = tiles.begin; tile < tiles.end; ++tile) {
    float* pixels[kTile][kTile];
    locate(y, tiling, tile, spare, pixels);
    Vec total = splat(0);
    for_each_channel_vector(channels, [&](auto at) TRAINRT_INLINE {
      const Vec shift = bias ? at.load(bias) : splat(0);
      Vec corners = splat(0);  // together they depend on all 36 points
      transform<Output>(reader(from, tile - tiles.begin, at.index - channels.begin),
                        [&](size_t i, size_t j, Vec v) TRAINRT_INLINE {
                          if (i % 3 == 0 && j % 3 == 0) corners += v;
                          at.store(rectifies ? relu(v + shift) : v + shift, pixels[i][j]);
                        });
      total += at.valid(corners);
    });
    non_finite |= TileMask{!hn::AllTrue(df, hn::IsFinite(total))} << (tile - tiles.begin);
  }
  return non_finite;
}

void filters(FilterPart from, Planes to) {
  HWY_ALIGN float taps[kLanes * kTaps * kLanes];  // [c, tap, k]
  for (int64_t k = 0; k < from.k; k += kLanes) {
    for (int64_t c = 0; c < from.c; c += kLanes) {
      const float* first = from.filters + k * from.stride + c * kTaps;
      transpose(first, from.stride, kLanes, kLanes * kTaps, taps, kLanes);
      const float* next =
          c + kLanes < from.c ? first + kLanes * kTaps : from.filters + (k + kLanes) * from.stride;
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        prefetch_taps(next + lane * from.stride);
        transform<Filter>(
            [&](size_t i, size_t j)
                TRAINRT_INLINE { return load(taps + (lane * kTaps + i * 3 + j) * kLanes); },
            writer(to, c + lane, k));
      }
    }
  }
}

void flipped_filters(FilterPart from, Planes to) {
  for (int64_t k = 0; k < from.k; ++k) {
    for (int64_t c = 0; c < from.c; c += kLanes) {
      const float* first = from.filters + k * from.stride + c * kTaps;
      prefetch_taps(first + 2 * from.stride);
      HWY_ALIGN float columns[3][3 * kLanes];  // [s, c, r]
      for (int64_t part = 0; part < 3; ++part) {
        Vec v[3];
        hn::LoadInterleaved3(df, first + part * 3 * kLanes, v[0], v[1], v[2]);
        for (int64_t s = 0; s < 3; ++s) store(v[s], columns[s] + part * kLanes);
      }
      Vec taps[3][3];
      for (int64_t s = 0; s < 3; ++s) {
        hn::LoadInterleaved3(df, columns[s], taps[0][s], taps[1][s], taps[2][s]);
      }
      transform<Filter>([&](size_t i, size_t j) TRAINRT_INLINE { return taps[2 - i][2 - j]; },
                        writer(to, k, c));
    }
  }
}

void filter_gradients(Planes from, FilterPart to, bool accumulate) {
  for (int64_t k = 0; k < to.k; ++k) {
    for (int64_t c = 0; c < to.c; c += kLanes) {
      float* first = to.filters + k * to.stride + c * kTaps;
      prefetch_taps(first + 2 * to.stride);
      Vec taps[3][3];
      transform<FilterGradient>(reader(from, k, c),
                                [&](size_t i, size_t j, Vec v) TRAINRT_INLINE { taps[i][j] = v; });
      HWY_ALIGN float columns[3][3 * kLanes], ordered[kTaps * kLanes];
      for (int64_t s = 0; s < 3; ++s) {
        hn::StoreInterleaved3(taps[0][s], taps[1][s], taps[2][s], df, columns[s]);
      }
      for (int64_t i = 0; i < 3 * kLanes; i += kLanes) {
        hn::StoreInterleaved3(load(columns[0] + i), load(columns[1] + i), load(columns[2] + i), df,
                              (accumulate ? ordered : first) + 3 * i);
      }
      for (int64_t i = 0; accumulate && i < kTaps * kLanes; i += kLanes) {
        store(load(first + i) + load(ordered + i), first + i);
      }
    }
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(inputs);
HWY_EXPORT(output_gradients);
HWY_EXPORT(outputs);
HWY_EXPORT(filters);
HWY_EXPORT(flipped_filters);
HWY_EXPORT(filter_gradients);

namespace winograd {

TileMask transform_inputs(const float* x, const Tiling& tiling, Range tiles, Range channels,
                          const float* zeros, Planes to) {
  return HWY_DYNAMIC_DISPATCH(inputs)(x, tiling, tiles, channels, zeros, to);
}

void transform_output_gradients(const float* dy, const Tiling& tiling, Range tiles, Range channels,
                                const float* zeros, Planes to) {
  HWY_DYNAMIC_DISPATCH(output_gradients)(dy, tiling, tiles, channels, zeros, to);
}

TileMask transform_outputs(Planes from, const Tiling& tiling, Range tiles, Range channels,
                           const float* bias, bool rectifies, float* spare, float* y) {
  return HWY_DYNAMIC_DISPATCH(outputs)(from, tiling, tiles, channels, bias, rectifies, spare, y);
}

void transform_filters(FilterPart from, Planes to) { HWY_DYNAMIC_DISPATCH(filters)(from, to); }

void transform_flipped_filters(FilterPart from, Planes to) {
  HWY_DYNAMIC_DISPATCH(flipped_filters)(from, to);
}

void transform_filter_gradients(Planes from, FilterPart to, bool accumulate) {
  HWY_DYNAMIC_DISPATCH(filter_gradients)(from, to, accumulate);
}

}  // namespace winograd
}  // namespace trainrt
#endif
