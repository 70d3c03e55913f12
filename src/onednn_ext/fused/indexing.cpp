// "gather" and "scatter_add": rows of a table, picked by integer arrays. Both see the table as
// [n1, ..., nk, width], k index arrays as [picks], and the rows as [picks, width].
#include <algorithm>

#include "fused/instructions.hpp"
#include "fused/row_copy.hpp"
#include "fused/rows.hpp"

namespace trainrt {
namespace {

// Operands: the source, the index arrays, the destination.
class Indexing : public Kernel {
 protected:
  Indexing(const Spec& spec, const Operand& table, const Operand& rows)
      : destination_(spec.operands.size() - 1), wraps_(spec.get("wrap_negative")) {
    require(destination_ > 1 && table.shape.size() == destination_ && rows.shape.size() == 2 &&
                table.shape.back() == rows.shape[1] && table.is_dense() && rows.is_dense() &&
                table.dtype == rows.dtype,
            "indexing shapes");
    extents_.assign(table.shape.begin(), table.shape.end() - 1);
    picks_ = rows.shape[0];
    width_ = rows.shape[1];
    for (size_t i = 1; i < destination_; ++i) {
      require(spec.dense(i, DType::kInt64).size() == picks_, "index shapes");
    }
  }

  // Calls visit(pick, the row of the table that it names), and stops early at a bad index.
  void for_each_pick(const Frame& frame, Range picks, auto visit) const {
    // A block's rows are found first, so that the reads of many can be under way at once.
    constexpr int64_t kBlock = 256;
    int64_t rows[kBlock];
    for (int64_t start = picks.begin; start < picks.end; start += kBlock) {
      const int64_t count = std::min(kBlock, picks.end - start);
      std::fill_n(rows, count, 0);
      for (size_t axis = 0; axis < extents_.size(); ++axis) {
        const int64_t* indices = frame.at<int64_t>(1 + axis) + start;
        const int64_t extent = extents_[axis], wrap = wraps_ ? extent : 0;
        for (int64_t i = 0; i < count; ++i) {
          const int64_t index = indices[i] + (indices[i] < 0 ? wrap : 0);
          if (index < 0 || index >= extent) [[unlikely]] {
            return frame.report(FaultKind::kIndex, indices[i], extent);
          }
          rows[i] = rows[i] * extent + index;
        }
      }
      for (int64_t i = 0; i < count; ++i) visit(start + i, rows[i]);
    }
  }

  size_t destination_;
  bool wraps_;
  Dims extents_;
  int64_t picks_, width_;
};

class Gather final : public Indexing {
 public:
  explicit Gather(const Spec& spec)
      : Indexing(spec, spec[0], spec[spec.operands.size() - 1]),
        mine_(spec.share.of(picks_)),
        row_bytes_(width_ * item_bytes(spec[0].dtype)) {}

  void run(const Frame& frame) override {
    if (row_bytes_ == 0) return for_each_pick(frame, mine_, [](int64_t, int64_t) {});
    std::byte *table = frame.at<std::byte>(0), *rows = frame.at<std::byte>(destination_);
    with_row_copy(row_bytes_, [&](auto bytes, auto copy) {
      for_each_pick(frame, mine_, [=](int64_t pick, int64_t row) {
        copy(table + row * bytes, rows + pick * bytes);
      });
    });
  }

  std::string implementation() const override { return "gather"; }

 private:
  Range mine_;
  int64_t row_bytes_;
};

// Each thread owns a range of the table's rows, so the sums need no locks and have a fixed order.
class ScatterAdd final : public Indexing {
 public:
  explicit ScatterAdd(const Spec& spec)
      : Indexing(spec, spec.dense(spec.operands.size() - 1), spec.dense(0)),
        mine_(spec.share.of(width_ ? spec[destination_].size() / width_ : 0)),
        skipped_(spec.get("skipped_row")) {}

  void run(const Frame& frame) override {
    constexpr int64_t kWidthWorthACall = 8;
    float *rows = frame.at(0), *table = frame.at(destination_);
    std::fill(table + mine_.begin * width_, table + mine_.end * width_, 0.0f);
    for_each_pick(frame, {0, picks_}, [=, this](int64_t pick, int64_t row) {
      if (row < mine_.begin || row >= mine_.end || row == skipped_) return;
      float *from = rows + pick * width_, *to = table + row * width_;
      if (width_ >= kWidthWorthACall) return add_rows(from, 1, width_, to);
      for (int64_t i = 0; i < width_; ++i) to[i] += from[i];
    });
  }

  std::string implementation() const override { return "scatter_add:" + vector_target(); }

 private:
  Range mine_;
  int64_t skipped_;
};

const bool registered = register_kernel<Gather>("gather", Sharing::kDivides) &&
                        register_kernel<ScatterAdd>("scatter_add", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
