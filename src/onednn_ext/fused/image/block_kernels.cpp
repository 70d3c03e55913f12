// The kernels around fused/image/block.hpp: "block", "block_sums" and "block_backward"; and
// "fold_norm", which moves a block's constant normalisation into the filters before it.
#include <algorithm>
#include <cmath>
#include <limits>

#include "fused/image/block.hpp"
#include "fused/image/channels.hpp"
#include "fused/instructions.hpp"

namespace trainrt {
namespace {

constexpr float kNoBound = std::numeric_limits<float>::quiet_NaN();

// Every kernel's operands start with these. The exact mean is kMean + kMeanResidual. The passes
// over the image subtract only kMean, and the residual is folded into their coefficients and sums.
enum { kX, kMean, kVariance, kWeight, kBias, kSlope, kLow, kHigh, kMeanResidual, kOwnOperands };

class BlockKernel : public Kernel {
 public:
  std::string implementation() const override { return "block:" + vector_target(); }

 protected:
  explicit BlockKernel(const Spec& spec)
      : shape_(spec.dense(kX).shape), eps_(static_cast<float>(spec.get<double>("eps"))) {
    require(shape_.size() == 4, "a block takes images");
    block_.rows = PixelRows(pixels(), channels());
    require_sizes(spec, {kLow, kHigh}, 1);
    require_sizes(spec, {kMean, kVariance, kWeight, kBias, kSlope, kMeanResidual}, channels());
    coefficients_ = reserve(5 * block_.rows.width);
  }

  static void require_sizes(const Spec& spec, std::initializer_list<size_t> slots, int64_t size) {
    for (const size_t slot : slots) {
      require(!spec[slot] || spec.dense(slot).size() == size, "an operand does not fit the block");
    }
  }

  void use_pooling(const Spec& spec, const Dims& pooled) {
    require(pooled.size() == 4 && pooled[0] == shape_[0] && pooled[3] == shape_[3], "pooled shape");
    block_.down = Taps(spec, 0, shape_[1], pooled[1]);
    block_.across = Taps(spec, 1, shape_[2], pooled[2]);
  }

  int64_t pixels() const { return shape_[0] * shape_[1] * shape_[2]; }
  int64_t channels() const { return shape_[3]; }

  const Block& prepare(const Frame& frame) {
    float* next = coefficients_.in(frame);
    const auto row_of = [&](size_t slot, float absent, const auto& coefficient) {
      float* row = std::exchange(next, next + block_.rows.width);
      const float* given = frame.at(slot);
      for (int64_t c = 0; c < channels(); ++c) row[c] = coefficient(given ? given[c] : absent, c);
      block_.rows.repeat(row);
      return row;
    };
    const auto as_given = [](float value, int64_t) { return value; };
    const float eps = frame.at(kVariance) ? eps_ : 0;
    const float* inverse = block_.inverse_deviation = row_of(
        kVariance, 1, [&](float variance, int64_t) { return 1 / std::sqrt(variance + eps); });
    block_.scale = row_of(kWeight, 1, [&](float weight, int64_t c) { return weight * inverse[c]; });
    block_.mean = row_of(kMean, 0, as_given);
    const float* residual = frame.at(kMeanResidual);
    block_.bias = row_of(kBias, 0, [&](float bias, int64_t c) {
      return residual ? bias - residual[c] * block_.scale[c] : bias;
    });
    block_.slope = row_of(kSlope, 1, as_given);
    block_.low = frame.at(kLow) ? *frame.at(kLow) : kNoBound;
    block_.high = frame.at(kHigh) ? *frame.at(kHigh) : kNoBound;
    return block_;
  }

  Dims shape_;
  Block block_;

 private:
  float eps_;
  ScratchPiece<float> coefficients_;
};

class Forward final : public BlockKernel {
  enum { kResidual = kOwnOperands, kY, kChosen };

 public:
  explicit Forward(const Spec& spec) : BlockKernel(spec), pooled_(spec.get("pooled")) {
    const Operand& y = spec.dense(kY);
    require_sizes(spec, {kResidual, kChosen}, y.size());
    require(pooled_ ? !spec[kResidual] : y.shape == shape_, "block shapes");
    if (pooled_) use_pooling(spec, y.shape);
    part_ = spec.share.of(pooled_ ? y.shape[0] * y.shape[1] : pixels());
  }

  void run(const Frame& frame) override {
    if (pooled_) {
      block_forward_pooled(prepare(frame), part_, frame.at(kX), frame.at(kY), frame.at(kChosen));
    } else {
      block_forward(prepare(frame), part_, frame.at(kX), frame.at(kResidual), frame.at(kY));
    }
  }

 private:
  bool pooled_;
  Range part_;
};

// The gradients of the weight, the bias and the slope. After pooling, x is what the windows chose.
class Sums final : public BlockKernel {
  enum { kDy = kOwnOperands, kY, kDWeight, kDBias, kDSlope, kDz };

 public:
  explicit Sums(const Spec& spec) : BlockKernel(spec), padded_(block_.rows.padded_width()) {
    require(spec[kDy].present, "block_sums needs a gradient");
    require_sizes(spec, {kDy, kY, kDz}, spec[kX].size());
    require_sizes(spec, {kDWeight, kDBias, kDSlope}, channels());
    block_.rows = PixelRows(pixels(), channels(), spec.share);
    totals_ = reserve<double>(3 * padded_);
  }

  void run(const Frame& frame) override {
    double* totals = totals_.in(frame);
    std::fill_n(totals, 3 * padded_, 0.0);
    block_sums(prepare(frame), {0, pixels()},
               {.x = frame.at(kX),
                .dy = frame.at(kDy),
                .y = frame.at(kY),
                .dz = frame.at(kDz),
                .bias = totals + padded_,
                .weight = totals,
                .slope = frame.at(kDSlope) ? totals + 2 * padded_ : nullptr});
    const auto [begin, end] = block_.rows.mine;
    for (int64_t i = 0; i < 3; ++i) block_.rows.gather(totals + i * padded_);
    const float* residual = frame.at(kMeanResidual);
    for (int64_t c = begin; residual && c < end; ++c) {
      totals[c] -= totals[padded_ + c] * residual[c] * block_.inverse_deviation[c];
    }
    for (size_t slot = kDWeight; slot <= kDSlope; ++slot, totals += padded_) {
      if (frame.at(slot)) std::copy(totals + begin, totals + end, frame.at(slot) + begin);
    }
  }

 private:
  int64_t padded_;
  ScratchPiece<double> totals_;
};

// Given the whole batch's sums, the gradient passes through the statistics of its "pixels" too.
class Backward final : public BlockKernel {
  enum { kDy = kOwnOperands, kChosen, kDWeight, kDBias, kDx };

 public:
  explicit Backward(const Spec& spec)
      : BlockKernel(spec),
        pooled_(spec[kChosen].present),
        share_(1.0f / spec.get<Dims>("pixels").at(0)) {
    const Operand& dy = spec.dense(kDy);
    require_sizes(spec, {kChosen}, dy.size());
    require_sizes(spec, {kDWeight, kDBias}, channels());
    require(spec.dense(kDx).shape == shape_ && (pooled_ || dy.shape == shape_) &&
                spec[kDWeight].present == spec[kDBias].present,
            "block_backward shapes");
    part_ = spec.share.of(pooled_ ? shape_[0] : pixels());
    if (pooled_) use_pooling(spec, dy.shape);
    if (pooled_ && shape_[0] < spec.share.count) {
      part_ = {0, shape_[0]};
      block_.rows = PixelRows(pixels(), channels(), spec.share);
    }
    terms_ = reserve(2 * block_.rows.width);
    // In place, overlapping windows would read x after its gradient has been started. A vector that
    // is longer than a pixel would wait for the store to the pixel before.
    needs_copy_ = pooled_ && (!block_.is_tiled() || channels() < kChannelGranule);
    if (needs_copy_ && spec.share.count == 1) image_ = reserve(shape_[1] * shape_[2] * channels());
  }

  void run(const Frame& frame) override {
    const Block& block = prepare(frame);
    float *offset = nullptr, *tilt = nullptr;
    if (const float *dweight = frame.at(kDWeight), *dbias = frame.at(kDBias); dweight) {
      offset = terms_.in(frame);
      tilt = offset + block.rows.width;
      for (int64_t c = 0; c < channels(); ++c) {
        offset[c] = block.scale[c] * share_ * dbias[c];
        tilt[c] = block.scale[c] * share_ * dweight[c] * block.inverse_deviation[c];
        if (frame.at(kMeanResidual)) offset[c] -= tilt[c] * frame.at(kMeanResidual)[c];
      }
      block.rows.repeat(offset);
      block.rows.repeat(tilt);
    }
    BlockGradient io{frame.at(kX), frame.at(kDy), frame.at(kChosen), offset, tilt, frame.at(kDx)};
    if (!pooled_) return block_backward(block, part_, io);
    if (io.x != io.dx || !needs_copy_) return block_backward_pooled(block, part_, io);
    const int64_t size = shape_[1] * shape_[2] * channels();
    const int64_t pooled_size = block.down.outputs() * block.across.outputs() * channels();
    io.x = image_.in(frame);
    for (int64_t image = 0; image < shape_[0]; ++image) {
      std::copy_n(io.dx, size, image_.in(frame));
      block_backward_pooled(block, {0, 1}, io);
      io.dx += size;
      io.dy += pooled_size;
      io.chosen += pooled_size;
    }
  }

 private:
  bool pooled_, needs_copy_;
  float share_;
  Range part_;
  ScratchPiece<float> terms_, image_;
};

class FoldNorm final : public Kernel {
  enum { kFilters = kX, kFilterBias = kSlope, kFolded, kFoldedBias };

 public:
  explicit FoldNorm(const Spec& spec) : eps_(spec.get<double>("eps")) {
    const int64_t count = spec.dense(kMean).size();
    require(count > 0 && spec.dense(kFolded).size() == spec.dense(kFilters).size() &&
                spec[kVariance] && spec[kFoldedBias],
            "fold_norm shapes");
    for (const size_t slot : Dims{kVariance, kWeight, kBias, kFilterBias, kFoldedBias}) {
      require(!spec[slot] || spec.dense(slot).size() == count, "one coefficient a filter");
    }
    size_ = spec[kFilters].size() / count;
    filters_ = spec.share.of(count);
  }

  void run(const Frame& frame) override {
    for (int64_t k = filters_.begin; k < filters_.end; ++k) {
      const auto given = [&](size_t slot, double absent) {
        return frame.at(slot) ? frame.at(slot)[k] : absent;
      };
      const double scale = given(kWeight, 1) / std::sqrt(given(kVariance, 1) + eps_);
      const float* filter = frame.at(kFilters) + k * size_;
      std::transform(filter, filter + size_, frame.at(kFolded) + k * size_,
                     [&](float tap) { return static_cast<float>(tap * scale); });
      frame.at(kFoldedBias)[k] =
          static_cast<float>((given(kFilterBias, 0) - given(kMean, 0)) * scale + given(kBias, 0));
    }
  }

  std::string implementation() const override { return "fold_norm"; }

 private:
  double eps_;
  int64_t size_;
  Range filters_;
};

const bool registered = register_kernel<Forward>("block", Sharing::kDivides) &&
                        register_kernel<Sums>("block_sums", Sharing::kDivides) &&
                        register_kernel<Backward>("block_backward", Sharing::kDivides) &&
                        register_kernel<FoldNorm>("fold_norm", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
