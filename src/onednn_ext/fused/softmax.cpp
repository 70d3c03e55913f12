// Kernels over the last axis of dense rows: "softmax" and "cross_entropy".
#include <algorithm>

#include "fused/instructions.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/softmax.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

struct Normaliser {
  float largest;
  float sum;  // of exp(x - largest)
};

// Stores exp(x - largest) too, if `exponentials` is given.
HWY_INLINE Normaliser normaliser(const float* x, int64_t count, float* exponentials) {
  Vec largest = splat(-kInfinity);
  for_each_vector(
      count, [&](auto at) TRAINRT_INLINE { largest = hn::Max(largest, at.load(x, -kInfinity)); });
  largest = hn::MaxOfLanes(df, largest);
  const double total = sum_of(count, [&](auto at) TRAINRT_INLINE {
    const Vec exponential = Decay(at.load(x, -kInfinity) - largest).exp();
    if (exponentials) at.store(exponential, exponentials);
    return exponential;
  });
  return {hn::GetLane(largest), static_cast<float>(total)};
}

HWY_INLINE void scale(float* x, int64_t count, float factor) {
  for_each_vector(count, [&](auto at) TRAINRT_INLINE { at.store(at.load(x) * splat(factor), x); });
}

}  // namespace

void softmax_rows(const float* x, float* y, int64_t rows, int64_t width, bool logarithm) {
  for (int64_t row = 0; row < rows; ++row, x += width, y += width) {
    const Normaliser row_total = normaliser(x, width, logarithm ? nullptr : y);
    if (!logarithm) {
      scale(y, width, 1 / row_total.sum);
      continue;
    }
    const Vec largest = splat(row_total.largest), log_sum = splat(std::log(row_total.sum));
    for_each_vector(width,
                    [&](auto at) TRAINRT_INLINE { at.store(at.load(x) - largest - log_sum, y); });
  }
}

float cross_entropy_row(const float* logits, int64_t classes, int64_t label, float* residual) {
  const auto [largest, sum] = normaliser(logits, classes, residual);
  if (residual) {
    const hn::RebindToSigned<Floats> di;
    for_each_vector(classes, [&, sum = sum](auto at) TRAINRT_INLINE {
      const auto is_label = hn::Iota(di, 0) == hn::Set(di, static_cast<int32_t>(label - at.index));
      const Vec target = hn::IfThenElseZero(hn::RebindMask(df, is_label), splat(1));
      at.store(hn::MulSub(at.load(residual), splat(1 / sum), target), residual);
    });
  }
  return std::log(sum) - (logits[label] - largest);
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

HWY_EXPORT(softmax_rows);
HWY_EXPORT(cross_entropy_row);

class Softmax final : public Kernel {
  enum { kX, kY };

 public:
  explicit Softmax(const Spec& spec) : logarithm_(spec.get("log")) {
    const Operand& x = spec.dense(kX);
    require(!x.shape.empty() && spec.dense(kY).shape == x.shape, "softmax shapes");
    width_ = x.shape.back();
    rows_ = spec.share.of(width_ ? x.size() / width_ : 0);
  }

  void run(const Frame& frame) override {
    const int64_t start = rows_.begin * width_;
    HWY_DYNAMIC_DISPATCH(softmax_rows)
    (frame.at(kX) + start, frame.at(kY) + start, rows_.size(), width_, logarithm_);
  }

  std::string implementation() const override { return "softmax:" + vector_target(); }

 private:
  bool logarithm_;
  int64_t width_;
  Range rows_;
};

// Each row's loss and, for training, its residual: softmax(logits) - one_hot(label).
class CrossEntropy final : public Kernel {
  enum { kLogits, kLabels, kLosses, kResiduals };

 public:
  explicit CrossEntropy(const Spec& spec) : ignored_(spec.get("ignore_index")) {
    const Operand& logits = spec.dense(kLogits);
    const int64_t rows = spec.dense(kLabels, DType::kInt64).size();
    classes_ = logits.shape.at(logits.shape.size() - 1);
    require(logits.size() == rows * classes_ && spec.dense(kLosses).size() == rows &&
                (!spec[kResiduals] || spec.dense(kResiduals).shape == logits.shape),
            "cross_entropy shapes");
    rows_ = spec.share.of(rows);
  }

  void run(const Frame& frame) override {
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      const int64_t label = frame.at<int64_t>(kLabels)[row];
      float* residual = frame.at(kResiduals) ? frame.at(kResiduals) + row * classes_ : nullptr;
      float& loss = frame.at(kLosses)[row];
      if (label == ignored_) {
        loss = 0;
        if (residual) std::fill_n(residual, classes_, 0.0f);
      } else if (label < 0 || label >= classes_) {
        return frame.report(FaultKind::kIndex, label, classes_);
      } else {
        loss = HWY_DYNAMIC_DISPATCH(cross_entropy_row)(frame.at(kLogits) + row * classes_, classes_,
                                                       label, residual);
      }
    }
  }

  std::string implementation() const override { return "cross_entropy:" + vector_target(); }

 private:
  int64_t ignored_, classes_;
  Range rows_;
};

const bool registered = register_kernel<Softmax>("softmax", Sharing::kDivides) &&
                        register_kernel<CrossEntropy>("cross_entropy", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
#endif
