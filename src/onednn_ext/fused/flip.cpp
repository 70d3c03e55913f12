// The "flip" kernel: reverses the middle axis of [outer, length, inner].
#include "fused/grid.hpp"
#include "fused/row_copy.hpp"

namespace trainrt {
namespace {

class Flip final : public Kernel {
  enum { kX, kY };

 public:
  explicit Flip(const Spec& spec) {
    const DType dtype = spec[kX].dtype;
    const Dims& shape = spec.dense(kX, dtype).shape;
    require(shape.size() == 3 && spec.dense(kY, dtype).shape == shape, "flip shapes");
    part_ = GridPart(spec.share, shape[0], shape[1]);
    length_ = shape[1];
    row_bytes_ = shape[2] * item_bytes(dtype);
  }

  void run(const Frame& frame) override {
    if (row_bytes_ == 0) return;
    with_row_copy(row_bytes_, [&](auto bytes, auto copy) {
      const auto [outers, rows] = part_;
      const int64_t length = length_;
      for (int64_t outer = outers.begin; outer < outers.end; ++outer) {
        const std::byte* __restrict x = frame.at<std::byte>(kX) + outer * length * bytes;
        std::byte* __restrict y = frame.at<std::byte>(kY) + outer * length * bytes;
        for (int64_t i = rows.begin; i < rows.end; ++i) {
          copy(x + (length - 1 - i) * bytes, y + i * bytes);
        }
      }
    });
  }

  std::string implementation() const override { return "flip"; }

 private:
  GridPart part_;
  int64_t length_, row_bytes_;
};

const bool registered = register_kernel<Flip>("flip", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
