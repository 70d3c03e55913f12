// The "cumsum" kernel: running sums along the middle axis of [outer, length, inner].
#include <algorithm>

#include "fused/grid.hpp"

namespace trainrt {
namespace {

// Up to here, a column at a time: a total in a register spares each step a trip through memory.
constexpr int64_t kFewColumns = 4;

class Cumsum final : public Kernel {
  enum { kX, kY };

 public:
  explicit Cumsum(const Spec& spec)
      : integers_(spec[kX].dtype == DType::kInt64), reverse_(spec.get("reverse")) {
    const DType dtype = integers_ ? DType::kInt64 : DType::kFloat32;
    const Dims& shape = spec.dense(kX, dtype).shape;
    require(shape.size() == 3 && spec.dense(kY, dtype).shape == shape, "cumsum shapes");
    part_ = GridPart(spec.share, shape[0], shape[2], kLineFloats);
    length_ = shape[1];
    inner_ = shape[2];
    reserve<double>(inner_);
  }

  void run(const Frame& frame) override {
    integers_ ? scan<int64_t, uint64_t>(frame) : scan<float, double>(frame);
  }

  std::string implementation() const override { return "cumsum"; }

 private:
  template <class Element, class Total>
  void scan(const Frame& frame) const {
    const Element* x = frame.at<Element>(kX);
    Element* y = frame.at<Element>(kY);
    Total* totals = reinterpret_cast<Total*>(frame.scratch);
    const auto [outers, columns] = part_;
    const int64_t stride = reverse_ ? -inner_ : inner_;
    for (int64_t outer = outers.begin; outer < outers.end; ++outer) {
      const int64_t first = (outer * length_ + (reverse_ ? length_ - 1 : 0)) * inner_;
      if (inner_ <= kFewColumns) {
        for (int64_t i = columns.begin; i < columns.end; ++i) {
          Total total = 0;
          for (int64_t step = 0, at = first + i; step < length_; ++step, at += stride) {
            y[at] = total += x[at];
          }
        }
        continue;
      }
      std::fill_n(totals, inner_, Total{0});
      for (int64_t step = 0, row = first; step < length_; ++step, row += stride) {
        for (int64_t i = columns.begin; i < columns.end; ++i) y[row + i] = totals[i] += x[row + i];
      }
    }
  }

  bool integers_, reverse_;
  GridPart part_;
  int64_t length_, inner_;
};

const bool registered = register_kernel<Cumsum>("cumsum", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
