// Gradients that are zero but for a few rows of a table: "sum_rows" makes one, and "sparse_update"
// applies it. Such a gradient is `sums` [picks, width] and `touched` [picks]: the table's rows in
// rising order. Where there are fewer of those than picks, the rest are zeros and kNoRow.
#include <algorithm>
#include <limits>

#include "fused/instructions.hpp"
#include "fused/optimizer.hpp"
#include "fused/rows.hpp"

namespace trainrt {
namespace {

constexpr int64_t kNoRow = std::numeric_limits<int64_t>::max();

// Every thread sorts all the picks, and then writes its own part of the result.
class SumRows final : public Kernel {
  enum { kRows, kIndices, kSums, kTouched };
  struct Pick {
    int64_t row, position;
    auto operator<=>(const Pick&) const = default;
  };

 public:
  explicit SumRows(const Spec& spec)
      : picks_(spec.dense(kIndices, DType::kInt64).size()),
        width_(spec.dense(kSums).shape.at(1)),
        table_rows_(spec.get("table_rows")),
        skipped_(spec.get("skipped_row")),
        wraps_(spec.get("wrap_negative")),
        mine_(spec.share.of(picks_)),
        sorted_(reserve<Pick>(picks_)) {
    require(spec.dense(kRows).size() == picks_ * width_ && spec[kSums].shape[0] == picks_ &&
                spec.dense(kTouched, DType::kInt64).size() == picks_,
            "sum_rows shapes");
  }

  void run(const Frame& frame) override {
    Pick *pick = sorted_.in(frame), *end = pick;
    for (int64_t position = 0; position < picks_; ++position) {
      const int64_t index = frame.at<int64_t>(kIndices)[position];
      const int64_t row = wraps_ && index < 0 ? index + table_rows_ : index;
      if (row < 0 || row >= table_rows_) return frame.report(FaultKind::kIndex, index, table_rows_);
      if (row != skipped_) *end++ = {row, position};
    }
    std::sort(pick, end);
    for (int64_t slot = 0; slot < mine_.end; ++slot) {
      const int64_t row = pick < end ? pick->row : kNoRow;
      const bool is_mine = slot >= mine_.begin;
      float* const sum = frame.at(kSums) + slot * width_;
      if (is_mine) {
        frame.at<int64_t>(kTouched)[slot] = row;
        std::fill_n(sum, width_, 0.0f);
      }
      for (; pick < end && pick->row == row; ++pick) {
        if (is_mine) add_rows(frame.at(kRows) + pick->position * width_, 1, width_, sum);
      }
    }
  }

  std::string implementation() const override { return "sum_rows:" + vector_target(); }

 private:
  int64_t picks_, width_, table_rows_, skipped_;
  bool wraps_;
  Range mine_;
  ScratchPiece<Pick> sorted_;
};

// Runs the "update" kernel, whose operands follow the touched rows, on pieces of the table. A rule
// that moves rows without a gradient sees it expanded a slab at a time, in the first-level cache.
// With the attribute "checks" it runs "check_update" instead.
class SparseUpdate final : public Kernel {
  static constexpr size_t kTouched = 0, kSums = 1, kSettings = 1 + update_operand::kSettings,
                          kParameter = 1 + update_operand::kParameter,
                          kStates = 1 + update_operand::kStates, kNorm = 1 + update_operand::kNorm;
  static constexpr int64_t kSlabFloats = 4096;

 public:
  explicit SparseUpdate(const Spec& spec)
      : picks_(spec.dense(kTouched, DType::kInt64).size()),
        width_(spec.dense(kSums).shape.at(1)),
        rule_(spec.get<std::string>("rule")),
        checks_(spec.get("checks")),
        update_rule_(find_update_rule(rule_)) {
    const int64_t size = spec.dense(kParameter).size();
    require(width_ > 0 && spec[kSums].shape[0] == picks_ && size % width_ == 0, "sparse shapes");
    for (size_t i = kStates; i < kNorm; ++i) {
      require(!spec[i] || spec.dense(i).size() == size, "optimizer state shape");
    }
    slab_rows_ = ceil_div(kSlabFloats, width_);
    my_rows_ = spec.share.of(size / width_);
    slab_ = reserve(slab_rows_ * width_);
    one_row_ = dense_update(spec, 1);
    whole_slab_ = dense_update(spec, slab_rows_);
    last_slab_ = dense_update(spec, my_rows_.size() % slab_rows_);
  }

  void run(const Frame& frame) override {
    const int64_t *const touched = frame.at<int64_t>(kTouched), *const end = touched + picks_;
    const int64_t* next = std::lower_bound(touched, end, my_rows_.begin);
    const auto sum_at = [&](const int64_t* at) {
      return frame.at(kSums) + (at - touched) * width_;
    };
    const Frame dense_frame{frame.operands + kSums, nullptr, frame.fault};
    if (checks_) {
      const int64_t count = (std::lower_bound(next, end, my_rows_.end) - next) * width_;
      if (prove_update_finite(update_rule_, dense_frame, sum_at(next), count, 1, 0)) return;
    } else if (leaves_other_rows_alone(frame.at<double>(kSettings))) {
      BoundRecord(dense_frame).mark_updated();
      for (; next < end && *next < my_rows_.end; ++next) {
        update(frame, *one_row_, *next, sum_at(next));
      }
      return;
    }
    float* const slab = slab_.in(frame);
    std::fill_n(slab, slab_rows_ * width_, 0.0f);
    for (int64_t first = my_rows_.begin; first < my_rows_.end; first += slab_rows_) {
      const int64_t rows = std::min(slab_rows_, my_rows_.end - first);
      const int64_t* written = next;
      for (; next < end && *next < first + rows; ++next) {
        std::copy_n(sum_at(next), width_, slab + (*next - first) * width_);
      }
      update(frame, rows == slab_rows_ ? *whole_slab_ : *last_slab_, first, slab);
      for (; written < next; ++written) {
        std::fill_n(slab + (*written - first) * width_, width_, 0.0f);
      }
    }
  }

  std::string implementation() const override { return "sparse_" + one_row_->implementation(); }

 private:
  // Settings change between steps without a new program, so this is asked at each.
  bool leaves_other_rows_alone(const double* settings) const {
    return settings[update_setting::kWeightDecay] == 0 &&
           (rule_ == "adagrad" || (rule_ == "sgd" && settings[update_setting::kOwn] == 0));
  }

  std::unique_ptr<Kernel> dense_update(Spec spec, int64_t rows) const {
    spec.kind = checks_ ? "check_update" : "update";
    spec.share = {};
    for (size_t i = kSums; i < kNorm; ++i) {
      if (i != kSums && i < kParameter) continue;
      spec.operands[i].shape = {1, rows * width_};
      spec.operands[i].strides = {rows * width_, 1};
    }
    spec.operands.erase(spec.operands.begin() + kTouched);
    return make_kernel(std::move(spec));
  }

  void update(const Frame& frame, Kernel& kernel, int64_t first_row, float* gradient) const {
    void* operands[kNorm + 1] = {nullptr, gradient};
    for (size_t i = kSums + 1; i < kNorm; ++i) {
      operands[i] = frame.at(i) + (i >= kParameter && frame.at(i) ? first_row * width_ : 0);
    }
    if (checks_) operands[kNorm] = frame.at(kNorm);
    kernel.run({operands + kSums, nullptr, frame.fault});
  }

  int64_t picks_, width_, slab_rows_;
  std::string rule_;
  bool checks_;
  UpdateRule update_rule_;
  Range my_rows_;
  ScratchPiece<float> slab_;
  std::unique_ptr<Kernel> one_row_, whole_slab_, last_slab_;
};

const bool registered = register_kernel<SumRows>("sum_rows", Sharing::kDivides) &&
                        register_kernel<SparseUpdate>("sparse_update", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
