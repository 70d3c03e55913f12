// A batch's statistics for each channel, in two steps, so that each thread reads only its own
// images: "image_moments" gives each image's, and "batch_moments" combines them.
//
// An image's moments are [3, C]: one of its pixels, the mean distance from that pixel, and the
// variance. Measuring from a pixel keeps the variance accurate when the mean is large. For the
// same reason "batch_moments" also gives the residual that rounding the mean to float32 leaves.
//
// "image_mean" is global average pooling, and "spread_mean" its gradient.
#include "fused/image/channels.hpp"
#include "fused/instructions.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/image/moments.cpp"
#include <hwy/foreach_target.h>

#include "fused/image/channels-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

// `totals` has room for two rows, and `origin` for one.
void image_moments(const float* x, int64_t pixels, const PixelRows& rows, double* totals,
                   float* origin, float* moments) {
  const int64_t channels = rows.channels, width = rows.width;
  double *sums = totals, *squares = totals + rows.padded_width();
  std::copy_n(x + (pixels / 2 + pixels / 7) * channels, channels, origin);  // away from the borders
  rows.repeat(origin);
  std::fill_n(totals, 2 * rows.padded_width(), 0.0);
  for_each_strip(rows, {0, pixels}, [&](auto at, Range strip) TRAINRT_INLINE {
    const Vec from = at.load(origin);
    Vec sum = splat(0), square = splat(0);
    for (int64_t i = strip.begin; i < strip.end; i += width) {
      prefetch_next_strip(x + i + at.index, strip);
      const Vec distance = at.load(x + i) - from;
      sum += distance;
      square = hn::MulAdd(distance, distance, square);
    }
    add_to_totals(sum, sums + at.index);
    add_to_totals(square, squares + at.index);
  });
  rows.gather(sums);
  rows.gather(squares);
  const double share = 1.0 / pixels;
  for (int64_t c = rows.mine.begin; c < rows.mine.end; ++c) {
    const double mean = sums[c] * share;
    moments[c] = origin[c];
    moments[channels + c] = static_cast<float>(mean);
    moments[2 * channels + c] = static_cast<float>(squares[c] * share - mean * mean);
  }
}

void image_mean(const float* x, int64_t pixels, const PixelRows& rows, double* totals,
                float* mean) {
  const int64_t width = rows.width;
  std::fill_n(totals, rows.padded_width(), 0.0);
  for_each_strip(rows, {0, pixels}, [&](auto at, Range strip) TRAINRT_INLINE {
    Vec sum = splat(0);
    for (int64_t i = strip.begin; i < strip.end; i += width) {
      prefetch_next_strip(x + i + at.index, strip);
      sum += at.load(x + i);
    }
    add_to_totals(sum, totals + at.index);
  });
  rows.gather(totals);
  const double share = 1.0 / pixels;
  for (int64_t c = rows.mine.begin; c < rows.mine.end; ++c) {
    mean[c] = static_cast<float>(totals[c] * share);
  }
}

void spread_mean(const float* dy, int64_t pixels, const PixelRows& rows, float* row, float* dx) {
  const int64_t width = rows.width;
  const Vec share = splat(1.0f / pixels);
  std::copy_n(dy, rows.channels, row);
  rows.repeat(row);
  for_each_strip(rows, {0, pixels}, [&](auto at, Range strip) TRAINRT_INLINE {
    const Vec gradient = at.load(row) * share;
    for (int64_t i = strip.begin; i < strip.end; i += width) at.store(gradient, dx + i);
  });
}

void batch_moments(const float* moments, int64_t images, int64_t width, Range channels, float* mean,
                   float* variance, float* residual) {
  const Vec share = splat(1.0f / images);
  for_each_channel_vector(channels, [&](auto at) TRAINRT_INLINE {
    const Vec origin = images ? at.load(moments) : splat(0);
    const auto distance = [&](const float* image) TRAINRT_INLINE {
      return at.load(image) - origin + at.load(image + width);
    };
    // Kahan's summation, since a batch may be long.
    const auto average = [&](const auto& term) TRAINRT_INLINE {
      Vec sum = splat(0), lost = splat(0);
      for (int64_t image = 0; image < images; ++image) {
        const Vec next = term(moments + image * 3 * width) - lost, total = sum + next;
        lost = (total - sum) - next;
        sum = total;
      }
      return sum * share;
    };
    const Vec centre = average(distance);
    const Vec rounded_mean = origin + centre;
    at.store(rounded_mean, mean);
    at.store(origin - rounded_mean + centre, residual);
    at.store(average([&](const float* image) TRAINRT_INLINE {
               const Vec between = distance(image) - centre;
               return hn::MulAdd(between, between, relu(at.load(image + 2 * width)));
             }),
             variance);
  });
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

HWY_EXPORT(image_moments);
HWY_EXPORT(image_mean);
HWY_EXPORT(spread_mean);
HWY_EXPORT(batch_moments);

// Between images and a summary of each, which has some values for each channel.
class PerImage : public Kernel {
 public:
  void run(const Frame& frame) override {
    for (int64_t image = images_.begin; image < images_.end; ++image) {
      run_image(frame, frame.at(image_slot_) + image * pixels_ * rows_.channels,
                frame.at(1 - image_slot_) + image * summary_size_);
    }
  }

  std::string implementation() const override { return "moments:" + vector_target(); }

 protected:
  PerImage(const Spec& spec, size_t image_slot, int64_t values) : image_slot_(image_slot) {
    const Dims& x = spec.dense(image_slot).shape;
    require(x.size() == 4 && x[1] * x[2] > 0 &&
                spec.dense(1 - image_slot).size() == x[0] * values * x[3],
            "the summary does not fit the images");
    pixels_ = x[1] * x[2];
    summary_size_ = values * x[3];
    const bool by_image = x[0] >= spec.share.count;
    images_ = by_image ? spec.share.of(x[0]) : Range{0, x[0]};
    rows_ = PixelRows(pixels_, x[3], by_image ? Share() : spec.share);
    totals_ = reserve<double>(2 * rows_.padded_width());
    row_ = reserve(rows_.width);
  }

  virtual void run_image(const Frame& frame, float* image, float* summary) const = 0;

  int64_t pixels_;
  PixelRows rows_;
  ScratchPiece<double> totals_;
  ScratchPiece<float> row_;

 private:
  size_t image_slot_;
  int64_t summary_size_;
  Range images_;
};

struct ImageMoments final : PerImage {
  explicit ImageMoments(const Spec& spec) : PerImage(spec, 0, 3) {}
  void run_image(const Frame& frame, float* x, float* moments) const override {
    HWY_DYNAMIC_DISPATCH(image_moments)(x, pixels_, rows_, totals_.in(frame), row_.in(frame),
                                        moments);
  }
};

struct ImageMean final : PerImage {
  explicit ImageMean(const Spec& spec) : PerImage(spec, 0, 1) {}
  void run_image(const Frame& frame, float* x, float* mean) const override {
    HWY_DYNAMIC_DISPATCH(image_mean)(x, pixels_, rows_, totals_.in(frame), mean);
  }
};

struct SpreadMean final : PerImage {
  explicit SpreadMean(const Spec& spec) : PerImage(spec, 1, 1) {}
  void run_image(const Frame& frame, float* dx, float* dy) const override {
    HWY_DYNAMIC_DISPATCH(spread_mean)(dy, pixels_, rows_, row_.in(frame), dx);
  }
};

class BatchMoments final : public Kernel {
  enum { kMoments, kMean, kVariance, kMeanResidual };

 public:
  explicit BatchMoments(const Spec& spec)
      : images_(spec.dense(kMoments).shape.at(0)), width_(spec.dense(kMean).size()) {
    require(spec[kMoments].size() == images_ * 3 * width_ &&
                spec.dense(kVariance).size() == width_ &&
                spec.dense(kMeanResidual).size() == width_,
            "batch_moments shapes");
    channels_ = spec.share.of(width_, kChannelGranule);
  }

  void run(const Frame& frame) override {
    HWY_DYNAMIC_DISPATCH(batch_moments)
    (frame.at(kMoments), images_, width_, channels_, frame.at(kMean), frame.at(kVariance),
     frame.at(kMeanResidual));
  }

  std::string implementation() const override { return "moments:" + vector_target(); }

 private:
  int64_t images_, width_;
  Range channels_;
};

const bool registered = register_kernel<ImageMoments>("image_moments", Sharing::kDivides) &&
                        register_kernel<ImageMean>("image_mean", Sharing::kDivides) &&
                        register_kernel<SpreadMean>("spread_mean", Sharing::kDivides) &&
                        register_kernel<BatchMoments>("batch_moments", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
#endif
