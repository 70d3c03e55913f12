// The "argsort" kernel: for each dense row, the positions of its first elements in sorted order.
// An element's rank and position are packed into one integer, so ties keep their order.
#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "fused/instructions.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/argsort.cpp"
#define VQSORT_ONLY_STATIC 1  // the library has every type and target, and weighs 8 MB
#include <hwy/foreach_target.h>

// These must follow foreach_target.h.
#include <hwy/contrib/sort/vqsort-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// An integer in the same order as the number. NaN is the largest, and the two zeros tie.
HWY_INLINE int32_t rank_of(float x) {
  constexpr int32_t kInfinityBits = 0x7f800000, kLargest = std::numeric_limits<int32_t>::max();
  const int32_t bits = hwy::BitCastScalar<int32_t>(x), size = bits & kLargest;
  return size > kInfinityBits ? kLargest : bits < 0 ? -size : size;
}

HWY_INLINE int64_t rank_of(int64_t x) { return x; }

// Puts the smallest `count` of the keys first, in order. No two keys are equal.
void sort_first(int64_t* keys, int64_t width, int64_t count) {
  if (count < width / 2) {
    hn::VQSelectStatic(keys, width, count, hwy::SortAscending());
    width = count;
  }
  hn::VQSortStatic(keys, width, hwy::SortAscending());
}

template <class Element>
void argsort_rows(const Element* x, int64_t rows, int64_t width, int64_t count, bool descending,
                  int64_t* HWY_RESTRICT keys, int64_t* HWY_RESTRICT positions) {
  const int position_bits = std::bit_width<uint64_t>(width);
  const int64_t position_mask = (int64_t{1} << position_bits) - 1, reverse = -int64_t{descending};
  for (int64_t row = 0; row < rows; ++row, x += width, positions += count) {
    int64_t lost_bits = 0;
    for (int64_t i = 0; i < width; ++i) {
      const int64_t rank = rank_of(x[i]) ^ reverse;
      keys[i] = rank << position_bits | i;
      lost_bits |= (keys[i] >> position_bits) ^ rank;
    }
    if (lost_bits) {  // integers so large that they leave no room for a position
      const auto precedes = [&](int64_t a, int64_t b) {
        return std::pair(rank_of(x[a]) ^ reverse, a) < std::pair(rank_of(x[b]) ^ reverse, b);
      };
      std::iota(keys, keys + width, 0);
      std::nth_element(keys, keys + count, keys + width, precedes);
      std::sort(keys, keys + count, precedes);
    } else {
      sort_first(keys, width, count);
    }
    for (int64_t i = 0; i < count; ++i) positions[i] = keys[i] & position_mask;
  }
}

}  // namespace
}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

class Argsort final : public Kernel {
  enum { kX, kPositions };

 public:
  explicit Argsort(const Spec& spec)
      : integers_(spec[kX].dtype == DType::kInt64), descending_(spec.get("descending")) {
    const Operand& x = spec.dense(kX, integers_ ? DType::kInt64 : DType::kFloat32);
    const Operand& positions = spec.dense(kPositions, DType::kInt64);
    require(!x.shape.empty() && !positions.shape.empty(), "argsort ranks");
    width_ = x.shape.back();
    count_ = positions.shape.back();
    const int64_t rows = width_ ? x.size() / width_ : 0;
    require(count_ <= width_ && positions.size() == rows * count_, "argsort shapes");
    rows_ = spec.share.of(count_ ? rows : 0);
    keys_ = reserve<int64_t>(rows_.size() ? width_ : 0);
  }

  void run(const Frame& frame) override { integers_ ? sort<int64_t>(frame) : sort<float>(frame); }

  std::string implementation() const override { return "argsort:" + vector_target(); }

 private:
  template <class Element>
  void sort(const Frame& frame) const {
    HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(argsort_rows<Element>)
    (frame.at<Element>(kX) + rows_.begin * width_, rows_.size(), width_, count_, descending_,
     keys_.in(frame), frame.at<int64_t>(kPositions) + rows_.begin * count_);
  }

  bool integers_, descending_;
  int64_t width_, count_;
  Range rows_;
  ScratchPiece<int64_t> keys_;
};

const bool registered = register_kernel<Argsort>("argsort", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
#endif
