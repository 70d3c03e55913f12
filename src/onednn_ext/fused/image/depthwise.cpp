// The "depthwise" kernel: all three passes of a convolution with one filter for each channel. It
// takes the operands of "convolution".
//
// oneDNN has JIT code for the gradients of only some such convolutions, and runs the others as one
// matrix product for each channel.
#include <algorithm>

#include "fused/image/channels.hpp"
#include "fused/instructions.hpp"
#include "fused/transpose.hpp"
#include "primitives/convolution.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/image/depthwise.cpp"
#include <hwy/foreach_target.h>

#include "fused/image/channels-inl.hpp"
#include "fused/image/depthwise.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

// The source pixels that the next row of the result will be the first to read.
template <int kPixels>
HWY_INLINE void prefetch_new_rows(const DepthwisePlan& plan, std::span<const FilterTap> down,
                                  const PixelRun& run, const float* from) {
  if (down.empty() || run.taps.empty()) return;
  from += std::max(down.front().pixel, down.back().pixel) + run.taps.back().pixel;
  for (const int64_t offset : plan.new_pixels) {
    unrolled<kPixels>([&](auto p)
                          TRAINRT_INLINE { hwy::Prefetch(from + offset + p * plan.source_step); });
  }
}

// Pixels whose sums stay in registers, and share each load of a tap.
template <int kPixels, class At>
HWY_INLINE void convolve_pixels(At at, std::span<const FilterTap> down,
                                std::span<const FilterTap> across, const float* from,
                                int64_t from_step, const float* filters, const float* bias,
                                bool rectifies, float* to, int64_t to_step) {
  Vec sums[kPixels];
  unrolled<kPixels>([&](auto p) TRAINRT_INLINE { sums[p] = bias ? at.load(bias) : splat(0); });
  for (const FilterTap& i : down) {
    for (const FilterTap& j : across) {
      const Vec tap = at.load(filters + i.tap + j.tap);
      const float* pixel = from + i.pixel + j.pixel;
      unrolled<kPixels>([&](auto p) TRAINRT_INLINE {
        sums[p] = hn::MulAdd(at.load(pixel + p * from_step), tap, sums[p]);
      });
    }
  }
  unrolled<kPixels>([&](auto p) TRAINRT_INLINE {
    at.store(rectifies ? relu(sums[p]) : sums[p], to + p * to_step);
  });
}

}  // namespace

void convolve_rows(const DepthwisePlan& plan, Range rows, const float* source, const float* filters,
                   const float* bias, float* result) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* image = source + row / std::ssize(plan.down) * plan.source_image;
    const auto& down = plan.down[row % std::ssize(plan.down)];
    for (const PixelRun& run : plan.across) {
      for (int64_t done = 0; done < run.count;) {
        const float* from = image + done * plan.source_step;
        float* to = result + row * plan.result_row + run.first + done * plan.result_step;
        const auto convolve = [&]<int kPixels>() TRAINRT_INLINE {
          if (run.count - done < kPixels) return false;
          for_each_vector(plan.channels, [&](auto at) TRAINRT_INLINE {
            prefetch_new_rows<kPixels>(plan, down, run, from + at.index);
            convolve_pixels<kPixels>(at, down, run.taps, from, plan.source_step, filters, bias,
                                     plan.rectifies, to, plan.result_step);
          });
          done += kPixels;
          return true;
        };
        convolve.template operator()<6>() || convolve.template operator()<3>() ||
            convolve.template operator()<2>() || convolve.template operator()<1>();
      }
    }
  }
}

// `totals` is [taps, padded channels], as the plan's filters are.
void sum_filter_gradients(const DepthwisePlan& plan, int64_t rows, Range channels, const float* x,
                          const float* dy, float* partial, double* totals) {
  constexpr int64_t kRowsPerSum = 32;
  for (int64_t row = 0; row < rows; ++row) {
    if (row % kRowsPerSum == 0) std::fill_n(partial, plan.filter_floats, 0.0f);
    const float* image = x + row / std::ssize(plan.down) * plan.source_image;
    const auto& down = plan.down[row % std::ssize(plan.down)];
    for (const PixelRun& run : plan.across) {
      for (int64_t done = 0; done < run.count;) {
        const float* from = image + done * plan.source_step;
        const float* gradient = dy + row * plan.result_row + run.first + done * plan.result_step;
        const auto add = [&]<int kPixels>() TRAINRT_INLINE {
          if (run.count - done < kPixels) return false;
          const int64_t step = plan.source_step;
          for_each_channel_vector(channels, [&](auto at) TRAINRT_INLINE {
            prefetch_new_rows<kPixels>(plan, down, run, from + at.index);
            Vec g[kPixels];
            unrolled<kPixels>([&](auto p) TRAINRT_INLINE {
              hwy::Prefetch(gradient + p * plan.result_step + at.index + plan.result_row);
              g[p] = at.load(gradient + p * plan.result_step);
            });
            for (const FilterTap& i : down) {
              for (const FilterTap& j : run.taps) {
                const float* pixel = from + i.pixel + j.pixel;
                float* total = partial + i.tap + j.tap;
                Vec sum = at.load(total);
                unrolled<kPixels>([&](auto p) TRAINRT_INLINE {
                  sum = hn::MulAdd(at.load(pixel + p * step), g[p], sum);
                });
                at.store(sum, total);
              }
            }
          });
          done += kPixels;
          return true;
        };
        add.template operator()<6>() || add.template operator()<3>() ||
            add.template operator()<2>() || add.template operator()<1>();
      }
    }
    if ((row + 1) % kRowsPerSum && row + 1 < rows) continue;
    for (int64_t i = 0; i < plan.filter_floats; i += kLanes) {
      add_to_totals(hn::LoadU(df, partial + i), totals + i);
    }
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

HWY_EXPORT(convolve_rows);
HWY_EXPORT(sum_filter_gradients);

class Depthwise final : public Kernel {
  using Shape = ConvolutionShape;

 public:
  explicit Depthwise(const Spec& spec)
      : shape_(spec),
        taps_(shape_.filters[2] * shape_.filters[3]),
        padded_(round_up(shape_.groups, kChannelGranule)) {
    require(shape_.filters[0] == shape_.groups && shape_.filters[1] == 1, "not depthwise");
    make_plan();
    filters_ = reserve(plan_.filter_floats);
    const int64_t rows = shape_.x[0] * std::ssize(plan_.down);
    rows_ = shape_.pass == Pass::kWeights ? Range{0, rows} : spec.share.of(rows);
    channels_ = spec.share.of(shape_.groups, kChannelGranule);
    if (shape_.pass == Pass::kWeights) totals_ = reserve<double>(plan_.filter_floats);
  }

  void run(const Frame& frame) override {
    const float *first = frame.at(Shape::kFirst), *second = frame.at(Shape::kSecond);
    float *filters = filters_.in(frame), *result = frame.at(Shape::kResult);
    if (shape_.pass != Pass::kWeights) {
      transpose_matrix(second, taps_, shape_.groups, taps_, filters, padded_);
      HWY_DYNAMIC_DISPATCH(convolve_rows)
      (plan_, rows_, first, filters, frame.at(Shape::kBias), result);
      return;
    }
    double* totals = totals_.in(frame);
    std::fill_n(totals, plan_.filter_floats, 0.0);
    HWY_DYNAMIC_DISPATCH(sum_filter_gradients)
    (plan_, rows_.size(), channels_, first, second, filters, totals);
    std::copy_n(totals, plan_.filter_floats, filters);
    transpose_matrix(filters + channels_.begin, padded_, taps_, channels_.size(),
                     result + channels_.begin * taps_, taps_);
  }

  std::string implementation() const override { return "depthwise:" + vector_target(); }

 private:
  // The taps that reach one position of the result, with their offsets scaled to floats.
  std::vector<FilterTap> taps_at(size_t axis, int64_t position, int64_t pixel_floats) const {
    const int64_t stride = shape_.stride[axis],
                  tap_floats = padded_ * (axis ? 1 : shape_.filters[3]);
    std::vector<FilterTap> taps;
    for (int64_t tap = 0; tap < shape_.filters[2 + axis]; ++tap) {
      const int64_t shift = tap * shape_.dilation[axis] - shape_.padding[axis];
      const bool data = shape_.pass == Pass::kData;
      if (data && (position - shift) % stride) continue;
      const int64_t pixel = data ? (position - shift) / stride : position * stride + shift;
      if (pixel < 0 || pixel >= (data ? shape_.y : shape_.x)[1 + axis]) continue;
      taps.push_back({pixel * pixel_floats, tap * tap_floats});
    }
    return taps;
  }

  void make_plan() {
    const bool data = shape_.pass == Pass::kData;
    const Dims &from = data ? shape_.y : shape_.x, &to = data ? shape_.x : shape_.y;
    const int64_t channels = shape_.groups, period = data ? shape_.stride[1] : 1;
    plan_.channels = channels;
    plan_.rectifies = shape_.rectifies;
    plan_.filter_floats = taps_ * padded_;
    plan_.source_image = from[1] * from[2] * channels;
    plan_.result_row = to[2] * channels;
    plan_.source_step = (data ? 1 : shape_.stride[1]) * channels;
    plan_.result_step = period * channels;
    const auto fresh = [&](size_t axis) {
      return data ? 1 : std::min(shape_.stride[axis], shape_.filters[2 + axis]);
    };
    for (int64_t i = 0; i < fresh(0) * fresh(1); ++i) {
      plan_.new_pixels.push_back(((1 + i / fresh(1)) * from[2] - i % fresh(1)) * channels);
    }
    for (int64_t row = 0; row < to[1]; ++row) {
      plan_.down.push_back(taps_at(0, row, from[2] * channels));
    }
    for (int64_t phase = 0; phase < std::min(period, to[2]); ++phase) {
      for (int64_t column = phase; column < to[2]; column += period) {
        auto taps = taps_at(1, column, channels);
        if (column > phase && std::ranges::equal(taps, plan_.across.back().taps, {},
                                                 &FilterTap::tap, &FilterTap::tap)) {
          ++plan_.across.back().count;
        } else {
          plan_.across.push_back({column * channels, 1, std::move(taps)});
        }
      }
    }
  }

  Shape shape_;
  int64_t taps_, padded_;
  DepthwisePlan plan_;
  Range rows_, channels_;
  ScratchPiece<float> filters_;
  ScratchPiece<double> totals_;
};

const bool registered = register_kernel<Depthwise>("depthwise", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
#endif
