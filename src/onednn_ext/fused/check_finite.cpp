// The "check_finite" kernel: reports a NaN or an infinity, so that the step does not commit.
// Any further operands are arrays that the first was selected from. A non-finite value that one of
// them holds, as a mask does, is allowed.
#include <cmath>
#include <limits>
#include <span>

#include "fused/instructions.hpp"
#include "fused/rows.hpp"

namespace trainrt {
namespace {

enum NonFinite { kNaN = 1, kPositiveInfinity = 2, kNegativeInfinity = 4 };

// The NonFinite bits of the values that occur in `x`.
int classify_non_finite(const float* x, int64_t count) {
  int bits = 0;
  for (const float value : std::span(x, count)) {
    if (std::isnan(value)) bits |= kNaN;
    if (std::isinf(value)) bits |= value > 0 ? kPositiveInfinity : kNegativeInfinity;
  }
  return bits;
}

class CheckFinite final : public Kernel {
 public:
  // The operand may be one of `terms` partial sums, whose total must not overflow either.
  explicit CheckFinite(const Spec& spec)
      : range_(spec.share.of(spec.dense(0).size(), kCacheLine)),
        limit_(std::numeric_limits<float>::max() / static_cast<float>(spec.get("terms"))),
        may_negate_(spec.get("may_negate")) {
    for (size_t i = 1; i < spec.operands.size(); ++i) source_sizes_.push_back(spec.dense(i).size());
  }

  void run(const Frame& frame) override {
    const float* x = frame.at(0) + range_.begin;
    if (all_within(x, range_.size(), limit_)) return;
    if (source_sizes_.empty() || classify_non_finite(x, range_.size()) & ~classify_sources(frame)) {
      frame.report(FaultKind::kNotFinite);
    }
  }

  std::string implementation() const override { return "check_finite:" + vector_target(); }

 private:
  int classify_sources(const Frame& frame) const {
    constexpr int kInfinities = kPositiveInfinity | kNegativeInfinity;
    int bits = 0;
    for (size_t i = 0; i < source_sizes_.size(); ++i) {
      bits |= classify_non_finite(frame.at(i + 1), source_sizes_[i]);
    }
    return may_negate_ && bits & kInfinities ? bits | kInfinities : bits;
  }

  Range range_;
  float limit_;
  bool may_negate_;
  Dims source_sizes_;
};

const bool registered = register_kernel<CheckFinite>("check_finite", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
