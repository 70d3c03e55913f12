// The "update" kernel, which commits an optimizer's rule, and "check_update", which stops the step
// before the commit if that would store a NaN or an infinity. See optimizer.hpp.
#include <algorithm>
#include <atomic>
#include <cmath>
#include <limits>

#include "fused/instructions.hpp"
#include "fused/optimizer.hpp"
#include "fused/rows.hpp"

namespace trainrt {
namespace {

using namespace update_operand;

constexpr float kLargestFloat = std::numeric_limits<float>::max();

// A record's fields hold versions. Threads read one version's mark while another thread writes
// the next version's, so the two alternate between fields.
enum { kUpdated, kExceededEven, kExceededOdd, kRecordSize };

int64_t load_field(int64_t& field) {
  return std::atomic_ref(field).load(std::memory_order_relaxed);
}

void store_field(int64_t& field, int64_t version) {
  if (load_field(field) != version) {
    std::atomic_ref(field).store(version, std::memory_order_relaxed);
  }
}

bool are_terms_within(const float* gradient, int64_t count, int64_t terms, int64_t term_stride,
                      float limit) {
  for (int64_t term = 0; term < terms; ++term) {
    if (!all_within(gradient + term * term_stride, count, limit / static_cast<float>(terms))) {
      return false;
    }
  }
  return true;
}

float get_gradient_scale(const Frame& frame) { return frame.at(kScale) ? *frame.at(kScale) : 1; }

class UpdateKernel : public Kernel {
 public:
  explicit UpdateKernel(const Spec& spec)
      : name_(spec.get<std::string>("rule")), rule_(find_update_rule(name_)) {
    const int64_t size = spec.dense(kParameter).size();
    const Operand& gradient = spec[kGradient];
    require(gradient.shape.size() == 2 && gradient.shape[1] == size && gradient.is_dense() &&
                spec.dense(kSettings, DType::kFloat64).size() >= 7 &&
                spec.dense(kStepsDone, DType::kInt64).size() == 1 &&
                spec.dense(kVersion, DType::kInt64).size() == 1 &&
                spec.dense(kRecord, DType::kInt64).size() == kRecordSize,
            "update shapes");
    for (size_t i = kStates; i < kStates + kStateCount; ++i) {
      require(!spec[i] || spec.dense(i).size() == size, "optimizer state shape");
    }
    terms_ = gradient.shape[0];
    term_stride_ = size;
    range_ = spec.share.of(size, kCacheLine);
  }

 protected:
  UpdateArguments build_arguments(const Frame& frame, Range range) const {
    const auto part = [&](size_t i) { return frame.at(i) ? frame.at(i) + range.begin : nullptr; };
    return {.parameter = part(kParameter),
            .gradient = part(kGradient),
            .terms = terms_,
            .term_stride = term_stride_,
            .gradient_scale = get_gradient_scale(frame),
            .settings = frame.at<double>(kSettings),
            .step = *frame.at<int64_t>(kStepsDone) + 1,
            .states = {part(kStates), part(kStates + 1), part(kStates + 2)},
            .count = range.size()};
  }

  std::string name_;
  UpdateRule rule_;
  int64_t terms_, term_stride_;
  Range range_;
};

class Update final : public UpdateKernel {
 public:
  using UpdateKernel::UpdateKernel;

  void run(const Frame& frame) override {
    if (range_.size() == 0) return;
    const BoundRecord record(frame);
    if (!rule_.apply(build_arguments(frame, range_))) record.mark_exceeded();
    if (range_.begin == 0) record.mark_updated();
  }

  std::string implementation() const override { return name_ + ":" + vector_target(); }
};

class CheckUpdate final : public UpdateKernel {
  enum { kGradientFault, kResultFault };  // as in runtime/faults.py
  static constexpr int64_t kBlockSize = 256;

 public:
  explicit CheckUpdate(const Spec& spec) : UpdateKernel(spec) {
    require(!spec[kNorm] || spec.dense(kNorm).size() == 1, "gradient norm shape");
  }

  void run(const Frame& frame) override {
    if (range_.size() == 0) return;
    const float* gradient = frame.at(kGradient) + range_.begin;
    if (prove_update_finite(rule_, frame, gradient, range_.size(), terms_, term_stride_)) return;
    if (!are_terms_within(gradient, range_.size(), terms_, term_stride_, kLargestFloat)) {
      return frame.report(FaultKind::kNotFinite, kGradientFault);
    }
    for (int64_t begin = range_.begin; begin < range_.end; begin += kBlockSize) {
      if (!update_copy(frame, {begin, std::min(begin + kBlockSize, range_.end)})) {
        return frame.report(FaultKind::kNotFinite, kResultFault);
      }
    }
  }

  std::string implementation() const override { return "check_update:" + vector_target(); }

 private:
  // A parameter may hold a mask's infinities, or NaN in elements that nothing reads.
  static bool is_finite_or_unchanged(float updated, float old) {
    return std::isfinite(updated) || updated == old || std::isnan(old);
  }

  // Applies the rule to a copy of the block, and returns whether no value becomes non-finite.
  bool update_copy(const Frame& frame, Range block) const {
    UpdateArguments arguments = build_arguments(frame, block);
    float copies[(1 + kStateCount) * kBlockSize];
    float* end = copies;
    const auto redirect = [&](float*& array) {
      if (array) array = std::exchange(end, std::copy_n(array, block.size(), end));
    };
    const float* parameter = arguments.parameter;
    redirect(arguments.parameter);
    std::ranges::for_each(arguments.states, redirect);
    // A sparse update can skip rows, so it does not see all the values that this does.
    if (!rule_.apply(arguments)) BoundRecord(frame).mark_exceeded();
    const float* states = copies + block.size();
    return all_within(states, end - states, kLargestFloat) &&
           (all_within(copies, block.size(), kLargestFloat) ||
            std::equal(copies, copies + block.size(), parameter, is_finite_or_unchanged));
  }
};

const bool registered = register_kernel<Update>("update", Sharing::kDivides) &&
                        register_kernel<CheckUpdate>("check_update", Sharing::kDivides);

}  // namespace

BoundRecord::BoundRecord(const Frame& frame)
    : fields_(frame.at<int64_t>(kRecord)), version_(*frame.at<int64_t>(kVersion)) {}

bool BoundRecord::is_bounded() const {
  return load_field(fields_[kUpdated]) == version_ &&
         load_field(fields_[kExceededEven + (version_ & 1)]) != version_;
}

void BoundRecord::mark_updated() const { store_field(fields_[kUpdated], version_ + 1); }

void BoundRecord::mark_exceeded() const {
  store_field(fields_[kExceededEven + ((version_ + 1) & 1)], version_ + 1);
}

bool prove_update_finite(const UpdateRule& rule, const Frame& frame, const float* gradient,
                         int64_t count, int64_t terms, int64_t term_stride) {
  const float scale = std::abs(get_gradient_scale(frame));
  const bool is_gradient_bounded =
      frame.at(kNorm)
          ? *frame.at(kNorm) * scale <= kGradientLimit
          : scale <= 1 && are_terms_within(gradient, count, terms, term_stride, kGradientLimit);
  return is_gradient_bounded && BoundRecord(frame).is_bounded() &&
         *frame.at<int64_t>(kStepsDone) >= 0 && rule.has_safe_settings(frame.at<double>(kSettings));
}

}  // namespace trainrt
