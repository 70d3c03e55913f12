// The "planar" kernel: all three passes with both images in planes. Neighbouring pixels fill the
// vector lanes, however few channels there are.
#include "fused/instructions.hpp"
#include "fused/planar/kernel.hpp"

namespace trainrt::planar {
namespace {

class PixelsInLanes : public PlanarKernel {
 public:
  std::string implementation() const override { return "planar:" + vector_target(); }

 protected:
  explicit PixelsInLanes(const Spec& spec)
      : PlanarKernel(spec, true), terms_(list_terms([&](int64_t channel, int64_t tap) {
          return channel * (is_data() ? filter_size_ : taps_) + tap;
        })) {}

  std::vector<std::vector<Term>> terms_;
};

class Convolve final : public PixelsInLanes {
 public:
  explicit Convolve(const Spec& spec)
      : PixelsInLanes(spec),
        positions_(spec.share.of(grid_.positions(), kPositionGranule)),
        is_dense_(spec[Shape::kResult].is_dense()) {}

  void run(const Frame& frame) override {
    const Planes from = source_.planes(frame), to = result_.planes(frame);
    const int64_t reads = is_data() ? outputs_ : inputs_, writes = is_data() ? inputs_ : outputs_;
    const float* bias = is_data() ? nullptr : frame.at(Shape::kBias);
    for_each_block(frame, positions_, [&](std::span<const Run> runs, int64_t positions) {
      const std::span<const float> upcoming = memory_of(runs, frame.at(Shape::kResult));
      const int64_t share = std::ssize(upcoming) / (result().phases() * shape_.groups);
      for (int64_t phase = 0; phase < result().phases(); ++phase) {
        for (int64_t group = 0; group < shape_.groups; ++group) {
          sum_over_terms({.terms = terms_[phase],
                          .source = from.from(group * reads).data,
                          .filters = frame.at(Shape::kSecond) + group * outputs_ * filter_size_,
                          .filter_stride = is_data() ? taps_ : filter_size_,
                          .outputs = to.from(phase * result().channels + group * writes),
                          .output_count = writes,
                          .positions = positions},
                         bias ? bias + group * writes : nullptr, shape_.rectifies,
                         upcoming.subspan((phase * shape_.groups + group) * share, share));
        }
      }
      join_planes(to, result(), runs, frame.at(Shape::kResult));
    });
  }

 private:
  // Empty unless the runs lie in one stretch of memory.
  std::span<const float> memory_of(std::span<const Run> runs, const float* images) const {
    if (runs.empty() || !is_dense_) return {};
    return {images + runs.front().offset,
            images + runs.back().offset + runs.back().pixels * result().channels};
  }

  Range positions_;
  bool is_dense_;  // the result
};

class WeightGradient final : public PixelsInLanes {
 public:
  explicit WeightGradient(const Spec& spec)
      : PixelsInLanes(spec), filters_{0, y_.channels}, elements_{0, filter_size_} {
    Range& divided = filters_.size() >= elements_.size() ? filters_ : elements_;
    divided = spec.share.of(divided.size());
  }

  void run(const Frame& frame) override {
    if (filters_.size() == 0 || elements_.size() == 0) return;
    float* gradient = frame.at(Shape::kResult);
    for (int64_t k = filters_.begin; k < filters_.end; ++k) {
      std::fill_n(gradient + k * filter_size_ + elements_.begin, elements_.size(), 0.0f);
    }
    const Planes x = source_.planes(frame), dy = result_.planes(frame);
    for_each_block(
        frame, {0, grid_.positions()}, [&](std::span<const Run> runs, int64_t positions) {
          split_into_planes(frame.at(Shape::kSecond), y_, runs, positions, dy);
          for (int64_t first = filters_.begin; first < filters_.end;) {
            const int64_t group = first / outputs_,
                          end = std::min((group + 1) * outputs_, filters_.end);
            sum_over_positions(
                {.terms = std::span(terms_[0]).subspan(elements_.begin, elements_.size()),
                 .source = x.from(group * inputs_).data,
                 .filters = gradient + first * filter_size_,
                 .filter_stride = filter_size_,
                 .outputs = dy.from(first),
                 .output_count = end - first,
                 .positions = positions});
            first = end;
          }
        });
  }

 private:
  Range filters_, elements_;  // this thread's part of the gradient
};

const bool registered = register_convolution<Convolve, WeightGradient>("planar");

}  // namespace
}  // namespace trainrt::planar
