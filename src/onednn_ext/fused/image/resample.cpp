// The "resample" kernel: each pixel of a channels-last image is a weighted sum of input pixels.
// That covers average pooling, interpolation and padding, and with "transposed" their gradients.
#include "fused/image/taps.hpp"
#include "fused/instructions.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/image/resample.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

void resample_rows(const float* x, float* y, const Taps& down, const Taps& across, int64_t channels,
                   Range rows) {
  const int64_t row_size = across.inputs() * channels;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const float* image = x + row / down.outputs() * down.inputs() * row_size;
    const auto row_taps = down[row % down.outputs()];
    const float row_scale = down.get_scale(row % down.outputs());
    for (int64_t column = 0; column < across.outputs(); ++column) {
      const auto column_taps = across[column];
      const Vec scale = splat(row_scale * across.get_scale(column));
      for_each_vector(channels, [&](auto at) TRAINRT_INLINE {
        Vec total = splat(0);
        for (const Tap& i : row_taps) {
          Vec sum = splat(0);
          for (const Tap& j : column_taps) {
            const Vec pixel = at.load(image + i.index * row_size + j.index * channels);
            sum = hn::MulAdd(pixel, splat(j.weight), sum);
          }
          total = hn::MulAdd(sum, splat(i.weight), total);
        }
        at.store(total * scale, y + (row * across.outputs() + column) * channels);
      });
    }
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

HWY_EXPORT(resample_rows);

class Resample final : public Kernel {
  enum { kX, kY };

 public:
  explicit Resample(const Spec& spec) {
    const Dims &x = spec.dense(kX).shape, &y = spec.dense(kY).shape;
    require(x.size() == 4 && y.size() == 4 && x[0] == y[0] && x[3] == y[3], "resample shapes");
    const auto taps = [&](size_t axis) {
      return spec.get("transposed")
                 ? Taps(spec, axis, y[1 + axis], x[1 + axis], Taps::Direction::kTransposed)
                 : Taps(spec, axis, x[1 + axis], y[1 + axis]);
    };
    down_ = taps(0);
    across_ = taps(1);
    channels_ = x[3];
    rows_ = spec.share.of(y[0] * y[1]);
  }

  void run(const Frame& frame) override {
    HWY_DYNAMIC_DISPATCH(resample_rows)
    (frame.at(kX), frame.at(kY), down_, across_, channels_, rows_);
  }

  std::string implementation() const override { return "resample:" + vector_target(); }

 private:
  Taps down_, across_;
  int64_t channels_;
  Range rows_;
};

const bool registered = register_kernel<Resample>("resample", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
#endif
