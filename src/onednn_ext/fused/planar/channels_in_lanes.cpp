// The "planar_source" kernel: all three passes, without groups, with only the source in planes. The
// result's channels fill the vector lanes, so it must be channels-last.
#include "fused/image/channels.hpp"
#include "fused/instructions.hpp"
#include "fused/planar/kernel.hpp"
#include "fused/transpose.hpp"

namespace trainrt::planar {
namespace {

// Few enough that a product's piece of the result stays in the first-level cache.
constexpr size_t kPixelsWritten = 24, kPixelsSummed = 128;

class ChannelsInLanes : public PlanarKernel {
 public:
  std::string implementation() const override { return "planar_source:" + vector_target(); }

 protected:
  ChannelsInLanes(const Spec& spec, Share channel_share)
      : PlanarKernel(spec, false),
        channels_(channel_share.of(result().channels, kChannelGranule)),
        row_(round_up(channels_.size(), kChannelGranule)),
        terms_(list_terms(
            [&](int64_t channel, int64_t tap) { return (channel * taps_ + tap) * row_; })),
        filters_(reserve(source().channels * taps_ * row_)),
        pixels_(reserve<Term>(block_)) {
    require(shape_.groups == 1 && (result().is_channels_last() || grid_.images == 0),
            "not a case for planar_source");
  }

  // Calls body(pixels) for the result's pixels of one phase, at most `count` at a time.
  template <class Body>
  void for_pixels(const Frame& frame, std::span<const Run> runs, int64_t phase, size_t count,
                  const Body& body) const {
    const Cells across = result().across;
    const int64_t column = phase % across.phases;
    Term *const first = pixels_.in(frame), *next = first;
    for (const Run run : runs) {
      if (run.phase != phase - column) continue;
      for (int64_t cell = 0, pixel = column; pixel < run.pixels; ++cell, pixel += across.size) {
        *next++ = {run.position + cell, run.offset + pixel * across.pixel_stride};
      }
    }
    for (std::span<const Term> left(first, next); !left.empty();) {
      const auto piece = left.first(std::min(count, left.size()));
      body(piece);
      left = left.subspan(piece.size());
    }
  }

  Range channels_;  // this thread's part of the result's
  int64_t row_;
  std::vector<std::vector<Term>> terms_;
  ScratchPiece<float> filters_;  // or their gradient, with a row for each channel and tap

 private:
  ScratchPiece<Term> pixels_;
};

class Convolve final : public ChannelsInLanes {
 public:
  explicit Convolve(const Spec& spec)
      : ChannelsInLanes(spec, Share()),
        positions_(spec.share.of(grid_.positions(), kPositionGranule)) {}

  void run(const Frame& frame) override {
    if (positions_.size() == 0) return;
    transpose_filters(frame.at(Shape::kSecond), filters_.in(frame));
    for_each_block(frame, positions_, [&](std::span<const Run> runs, int64_t) {
      for (int64_t phase = 0; phase < result().phases(); ++phase) {
        for_pixels(frame, runs, phase, kPixelsWritten, [&](std::span<const Term> pixels) {
          multiply({.rows = pixels,
                    .terms = terms_[phase],
                    .source = source_.planes(frame).data,
                    .b = filters_.in(frame),
                    .bias = is_data() ? nullptr : frame.at(Shape::kBias),
                    .c = frame.at(Shape::kResult),
                    .width = channels_.size(),
                    .rectifies = shape_.rectifies});
        });
      }
    });
  }

 private:
  void transpose_filters(const float* from, float* to) const {
    if (!is_data()) return transpose_matrix(from, filter_size_, outputs_, filter_size_, to, row_);
    for (int64_t k = 0; k < outputs_; ++k) {
      transpose_matrix(from + k * filter_size_, taps_, inputs_, taps_, to + k * taps_ * row_, row_);
    }
  }

  Range positions_;
};

class WeightGradient final : public ChannelsInLanes {
 public:
  explicit WeightGradient(const Spec& spec) : ChannelsInLanes(spec, spec.share) {}

  void run(const Frame& frame) override {
    if (channels_.size() == 0) return;
    float* sums = filters_.in(frame);
    std::fill_n(sums, filter_size_ * row_, 0.0f);
    for_each_block(frame, {0, grid_.positions()}, [&](std::span<const Run> runs, int64_t) {
      for_pixels(frame, runs, 0, kPixelsSummed, [&](std::span<const Term> pixels) {
        multiply({.rows = terms_[0],
                  .terms = pixels,
                  .source = source_.planes(frame).data,
                  .b = frame.at(Shape::kSecond) + channels_.begin,
                  .bias = nullptr,
                  .c = sums,
                  .width = channels_.size(),
                  .accumulate = true});
      });
    });
    transpose_matrix(sums, row_, filter_size_, channels_.size(),
                     frame.at(Shape::kResult) + channels_.begin * filter_size_, filter_size_);
  }
};

const bool registered = register_convolution<Convolve, WeightGradient>("planar_source");

}  // namespace
}  // namespace trainrt::planar
