// Kernels on positions, the offsets of elements in a flattened tensor. Their cost depends on the
// number of positions, and not on the size of that tensor.
#include <algorithm>
#include <bit>

#include "runtime/kernel.hpp"

namespace trainrt {
namespace {

// Multiplies each index into an axis of `length` elements by `stride`, after checking its range.
class IndexOffsets final : public Kernel {
 public:
  explicit IndexOffsets(const Spec& spec)
      : range_(spec.share.of(spec.dense(0, DType::kInt64).size())),
        length_(spec.get("length")),
        stride_(spec.get("stride")),
        wrap_(spec.get("wrap_negative") ? length_ : 0) {
    require(spec.dense(1, DType::kInt64).size() == spec[0].size(),
            "index_offsets: expected one offset for each index");
  }

  void run(const Frame& frame) override {
    const int64_t* indices = frame.at<int64_t>(0);
    int64_t* offsets = frame.at<int64_t>(1);
    for (int64_t i = range_.begin; i < range_.end; ++i) {
      const int64_t index = indices[i] + (indices[i] < 0 ? wrap_ : 0);
      if (index < 0 || index >= length_) [[unlikely]] {
        return frame.report(FaultKind::kIndex, indices[i], length_);
      }
      offsets[i] = index * stride_;
    }
  }

  std::string implementation() const override { return "index_offsets"; }

 private:
  Range range_;
  int64_t length_, stride_, wrap_;
};

// A hash join. For query i, the result is the index of the last equal key, or key_count + i if no
// key is equal. Each thread builds its own table, with linear probing.
class MatchPositions final : public Kernel {
 public:
  explicit MatchPositions(const Spec& spec)
      : range_(spec.share.of(spec.dense(kQueries, DType::kInt64).size())),
        key_count_(spec.dense(kKeys, DType::kInt64).size()),
        slot_count_(std::bit_ceil(static_cast<uint64_t>(2 * key_count_ + 2))),
        slots_(reserve<int64_t>(static_cast<int64_t>(slot_count_))) {
    require(spec.dense(kMatches, DType::kInt64).size() == spec[kQueries].size(),
            "match_positions: expected one match for each query");
  }

  void run(const Frame& frame) override {
    if (range_.size() == 0) return;
    const int64_t *queries = frame.at<int64_t>(kQueries), *keys = frame.at<int64_t>(kKeys);
    int64_t *matches = frame.at<int64_t>(kMatches), *slots = slots_.in(frame);
    const uint64_t mask = slot_count_ - 1;
    const int shift = std::countl_zero(mask);
    const auto find_slot = [=](int64_t key) -> int64_t& {
      uint64_t slot = (static_cast<uint64_t>(key) * kFibonacciMultiplier) >> shift;
      while (slots[slot] != kEmpty && keys[slots[slot]] != key) slot = (slot + 1) & mask;
      return slots[slot];
    };
    std::fill_n(slots, slot_count_, kEmpty);
    for (int64_t i = 0; i < key_count_; ++i) find_slot(keys[i]) = i;
    for (int64_t i = range_.begin; i < range_.end; ++i) {
      const int64_t match = find_slot(queries[i]);
      matches[i] = match == kEmpty ? key_count_ + i : match;
    }
  }

  std::string implementation() const override { return "match_positions"; }

 private:
  enum { kQueries, kKeys, kMatches };
  static constexpr int64_t kEmpty = -1;
  static constexpr uint64_t kFibonacciMultiplier = 0x9E3779B97F4A7C15;

  Range range_;
  int64_t key_count_;
  uint64_t slot_count_;
  ScratchPiece<int64_t> slots_;
};

const bool registered = register_kernel<IndexOffsets>("index_offsets", Sharing::kDivides) &&
                        register_kernel<MatchPositions>("match_positions", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
