// The "tap_products" kernel: the weight gradient of a convolution without groups, as one matrix
// product for each tap, dfilters[:, :, r, s] = dy^T x. It takes the operands of "convolution".
//
// It suits long rows of pixels, and 1x1 filters, for which the whole batch is one row. There oneDNN
// is slower, and for a wide dilation it first copies the image once for each tap.
#include <algorithm>

#include "fused/instructions.hpp"
#include "fused/small_gemm.hpp"
#include "primitives/convolution.hpp"

namespace trainrt {
namespace {

// A panel of x for this many pixels stays in the first-level cache.
constexpr int64_t kRunPixels = 128;

class TapProducts final : public Kernel {
  using Shape = ConvolutionShape;

 public:
  explicit TapProducts(const Spec& spec)
      : shape_(spec), taps_(shape_.filters[2] * shape_.filters[3]) {
    require(shape_.pass == Pass::kWeights && shape_.groups == 1, "not a case for tap_products");
    Dims &x = shape_.x, &y = shape_.y;
    if (taps_ == 1 && shape_.stride == Dims{1, 1} && x[1] == y[1] && x[2] == y[2]) {
      x = {1, 1, x[0] * x[1] * x[2], x[3]};
      y = {1, 1, x[2], y[3]};
    }
    filters_ = spec.share.of(y[3]);
    product_scratch_ = reserve(small_gemm_scratch(product(kRunPixels)));
    if (taps_ > 1) sums_ = reserve(taps_ * filters_.size() * x[3]);
  }

  void run(const Frame& frame) override {
    const Dims &x = shape_.x, &y = shape_.y;
    const int64_t matrix = filters_.size() * x[3];
    float* gradient = frame.at(Shape::kResult) + filters_.begin * x[3] * taps_;
    float* sums = taps_ > 1 ? sums_.in(frame) : gradient;
    std::fill_n(sums, taps_ * matrix, 0.0f);
    for (int64_t row = 0; row < y[0] * y[1]; ++row) {
      const float* image = frame.at(Shape::kFirst) + row / y[1] * x[1] * x[2] * x[3];
      const float* dy = frame.at(Shape::kSecond) + row * y[2] * y[3] + filters_.begin;
      for (int64_t first = 0; first < y[2]; first += kRunPixels) {
        for (int64_t tap = 0; tap < taps_; ++tap) {
          add_run(image, dy, row % y[1], {first, std::min(first + kRunPixels, y[2])}, tap,
                  sums + tap * matrix, product_scratch_.in(frame));
        }
      }
    }
    for (int64_t tap = 0; taps_ > 1 && tap < taps_; ++tap) {
      for (int64_t i = 0; i < matrix; ++i) gradient[i * taps_ + tap] = sums[tap * matrix + i];
    }
  }

  std::string implementation() const override { return "tap_products:" + vector_target(); }

 private:
  GemmShape product(int64_t pixels) const {
    const int64_t channels = shape_.x[3];
    return {.m = filters_.size(),
            .n = channels,
            .k = pixels,
            .a = {1, shape_.y[3]},
            .b = {shape_.stride[1] * channels, 1},
            .c = {channels, 1},
            .accumulate = true};
  }

  // Adds those of the columns of one row of dy for which the tap lies inside the image.
  void add_run(const float* image, const float* dy, int64_t row, Range columns, int64_t tap,
               float* sum, float* scratch) const {
    const auto& [pass, x, y, filters, stride, dilation, padding, groups, rectifies] = shape_;
    const int64_t source_row = row * stride[0] + tap / filters[3] * dilation[0] - padding[0];
    const int64_t shift = tap % filters[3] * dilation[1] - padding[1];
    const int64_t begin = std::max(columns.begin, ceil_div(-shift, stride[1]));
    const int64_t end = std::min(columns.end, ceil_div(x[2] - shift, stride[1]));
    if (source_row < 0 || source_row >= x[1] || begin >= end) return;
    small_gemm(product(end - begin), dy + begin * y[3],
               image + (source_row * x[2] + begin * stride[1] + shift) * x[3], nullptr, sum,
               scratch);
  }

  Shape shape_;
  int64_t taps_;
  Range filters_;
  ScratchPiece<float> sums_, product_scratch_;
};

const bool registered = register_kernel<TapProducts>("tap_products", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
