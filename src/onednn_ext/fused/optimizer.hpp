// An optimizer's update rules, and the proof that an update commits only finite values.
//
// The proof reads neither the parameter nor its state. Each update records whether the values that
// it stored are within kStateLimit. Given that record, bounded settings and a gradient within
// kGradientLimit, no intermediate value can overflow. If the proof fails, "check_update" computes
// the update on a copy.
#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "runtime/kernel.hpp"

namespace trainrt {

// Bounds the parameter and the state that is linear in the gradient. Sums of squares need no
// bound: adding less than 2^102 to a finite float gives a finite float.
constexpr float kStateLimit = 0x1p40f;
constexpr float kGradientLimit = 0x1p49f;

// The operands of "update". "check_update" also has the optional 2-norm of all gradients.
namespace update_operand {
enum { kGradient, kScale, kSettings, kStepsDone, kVersion, kRecord, kParameter, kStates };
constexpr int kStateCount = 3, kNorm = kStates + kStateCount;
}  // namespace update_operand

namespace update_setting {
enum { kLearningRate, kWeightDecay, kSign, kOwn };
}

struct UpdateArguments {
  float* parameter;
  const float* gradient;
  int64_t terms, term_stride;  // the gradient is the sum of this many arrays
  float gradient_scale;
  const double* settings;        // indexed by update_setting
  int64_t step;                  // 1 at the first update
  std::array<float*, 3> states;  // null where the rule's options need none
  int64_t count;
};

struct UpdateRule {
  // Returns whether the stored values that kStateLimit applies to are within it.
  bool (*apply)(const UpdateArguments&);
  // Whether the result is finite for any state and gradient within their limits.
  bool (*has_safe_settings)(const double* settings);
};

UpdateRule find_update_rule(const std::string& name);

// Says for which version of the parameter kStateLimit is known to hold. A commit increments the
// version, and so does any other write to the parameter, which invalidates the record.
class BoundRecord {
 public:
  explicit BoundRecord(const Frame& frame);

  bool is_bounded() const;
  // Both describe the version after this step's commit. `mark_exceeded` takes precedence.
  void mark_updated() const;
  void mark_exceeded() const;

 private:
  int64_t* fields_;
  int64_t version_;
};

// `frame` has the operands of "check_update". The gradient is `count` elements of each term.
bool prove_update_finite(const UpdateRule& rule, const Frame& frame, const float* gradient,
                         int64_t count, int64_t terms, int64_t term_stride);

}  // namespace trainrt
