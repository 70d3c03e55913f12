// The update rules: one pass that sums the threads' gradients and applies an optimizer's formula.
// The formulas are those in the documentation of torch.optim.
#include "fused/optimizer.hpp"

#include <algorithm>
#include <cmath>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/optimizer.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using namespace update_setting;

// A bound on the gradient with its weight decay, and one on results with a margin for rounding.
constexpr double kDecayedLimit = 2.0 * kGradientLimit, kResultLimit = 0x1p120;

// `direction` bounds what the learning rate is multiplied by.
bool is_step_bounded(const double* settings, double direction) {
  return settings[kWeightDecay] * kStateLimit <= kGradientLimit &&
         std::max(settings[kLearningRate], 1.0) * std::max(direction, 1.0) <= kResultLimit;
}

HWY_INLINE Vec setting(double value) { return splat(static_cast<float>(value)); }

// Calls rule(at, parameter, gradient, track) for the new parameter, where track(value) is for the
// state that kStateLimit applies to. `decay` times the parameter is added to the gradient.
template <class Rule>
HWY_INLINE bool apply(const UpdateArguments arguments, double decay, const Rule& rule) {
  const Vec scale = setting(arguments.gradient_scale * arguments.settings[kSign]);
  const Vec weight_decay = setting(decay);
  const auto has_decay = weight_decay != setting(0);  // 0 times an infinite parameter is NaN
  Vec largest = splat(0);
  for_each_vector(arguments.count, [&](auto at) TRAINRT_INLINE {
    const auto track = [&](Vec value) TRAINRT_INLINE {
      largest = hn::Max(largest, hn::Abs(at.valid(value)));
      return value;
    };
    Vec gradient = at.load(arguments.gradient);
    for (int64_t term = 1; term < arguments.terms; ++term) {
      gradient += at.load(arguments.gradient + term * arguments.term_stride);
    }
    const Vec parameter = at.load(arguments.parameter);
    gradient = hn::MulAdd(weight_decay, hn::IfThenElseZero(has_decay, parameter), gradient * scale);
    at.store(track(rule(at, parameter, gradient, track)), arguments.parameter);
  });
  return hn::ReduceMax(df, largest) <= kStateLimit;
}

// state = keep * state + take * value
template <class At>
HWY_INLINE Vec blend(At at, float* state, Vec keep, Vec take, Vec value) {
  const Vec blended = hn::MulAdd(keep, at.load(state), take * value);
  at.store(blended, state);
  return blended;
}

// Own settings: momentum, dampening, nesterov. State: the momentum buffer.
bool sgd(const UpdateArguments& arguments) {
  const double* own = arguments.settings + kOwn;
  const Vec rate = setting(arguments.settings[kLearningRate]), momentum = setting(own[0]);
  const Vec take = setting(arguments.step == 1 ? 1 : 1 - own[1]);
  const bool nesterov = own[2] != 0;
  float* const buffer = own[0] != 0 ? arguments.states[0] : nullptr;
  return apply(arguments, arguments.settings[kWeightDecay],
               [&](auto at, Vec p, Vec g, auto track) TRAINRT_INLINE {
                 if (buffer) {
                   const Vec velocity = track(blend(at, buffer, momentum, take, g));
                   g = nesterov ? hn::MulAdd(momentum, velocity, g) : velocity;
                 }
                 return hn::NegMulAdd(rate, g, p);
               });
}

bool has_safe_sgd_settings(const double* settings) {
  const double momentum = settings[kOwn], dampening = settings[kOwn + 1];
  const double velocity = momentum * kStateLimit + (1 + dampening) * kDecayedLimit;
  return is_step_bounded(settings, (1 + momentum) * velocity);
}

// Own settings: beta1, beta2, eps, decoupled decay. States: mean, square, AMSGrad's maximum.
bool adam(const UpdateArguments& arguments) {
  const double* own = arguments.settings + kOwn;
  const double lr = arguments.settings[kLearningRate], decay = arguments.settings[kWeightDecay];
  const bool decoupled = own[3] != 0;
  const Vec beta1 = setting(own[0]), take1 = setting(1 - own[0]);
  const Vec beta2 = setting(own[1]), take2 = setting(1 - own[1]), epsilon = setting(own[2]);
  const Vec rate = setting(lr / (1 - std::pow(own[0], arguments.step)));
  const Vec correction = setting(1 / std::sqrt(1 - std::pow(own[1], arguments.step)));
  const Vec shrink = setting(decoupled ? 1 - lr * decay : 1);
  float *const means = arguments.states[0], *const squares = arguments.states[1];
  float* const largest = arguments.states[2];
  return apply(arguments, decoupled ? 0 : decay,
               [&](auto at, Vec p, Vec g, auto track) TRAINRT_INLINE {
                 const Vec mean = track(blend(at, means, beta1, take1, g));
                 Vec square = blend(at, squares, beta2, take2 * g, g);
                 if (largest) at.store(square = hn::Max(square, at.load(largest)), largest);
                 return hn::NegMulAdd(
                     rate, mean / hn::MulAdd(hn::Sqrt(square), correction, epsilon), p * shrink);
               });
}

bool has_safe_adam_settings(const double* settings) {
  const double beta1 = settings[kOwn], epsilon = settings[kOwn + 2];
  const double shrink = settings[kLearningRate] * settings[kWeightDecay];
  return shrink * kStateLimit <= kResultLimit &&
         is_step_bounded(settings, std::max(kDecayedLimit / epsilon, 1.0) / (1 - beta1));
}

// Own settings: alpha, eps, momentum. States: square, the momentum buffer, the mean if centred.
bool rmsprop(const UpdateArguments& arguments) {
  const double* own = arguments.settings + kOwn;
  const Vec rate = setting(arguments.settings[kLearningRate]), alpha = setting(own[0]);
  const Vec take = setting(1 - own[0]), epsilon = setting(own[1]), momentum = setting(own[2]);
  float *const squares = arguments.states[0], *const means = arguments.states[2];
  float* const buffer = own[2] != 0 ? arguments.states[1] : nullptr;
  return apply(arguments, arguments.settings[kWeightDecay],
               [&](auto at, Vec p, Vec g, auto track) TRAINRT_INLINE {
                 Vec variance = blend(at, squares, alpha, take * g, g);
                 if (means) {
                   const Vec mean = track(blend(at, means, alpha, take, g));
                   // Rounding can take the difference below zero.
                   variance = hn::ZeroIfNegative(hn::NegMulAdd(mean, mean, variance));
                 }
                 Vec direction = g / (hn::Sqrt(variance) + epsilon);
                 if (buffer) direction = track(blend(at, buffer, momentum, splat(1), direction));
                 return hn::NegMulAdd(rate, direction, p);
               });
}

bool has_safe_rmsprop_settings(const double* settings) {
  const double alpha = settings[kOwn], epsilon = settings[kOwn + 1], momentum = settings[kOwn + 2];
  return alpha <= 1 && is_step_bounded(settings, momentum * kStateLimit + kDecayedLimit / epsilon);
}

// Own settings: lr_decay, eps. State: the sum of squares.
bool adagrad(const UpdateArguments& arguments) {
  const double* own = arguments.settings + kOwn;
  const Vec rate = setting(arguments.settings[kLearningRate] / (1 + (arguments.step - 1) * own[0]));
  const Vec epsilon = setting(own[1]);
  float* const sums = arguments.states[0];
  return apply(
      arguments, arguments.settings[kWeightDecay], [&](auto at, Vec p, Vec g, auto) TRAINRT_INLINE {
        return hn::NegMulAdd(rate, g / (hn::Sqrt(blend(at, sums, splat(1), g, g)) + epsilon), p);
      });
}

bool has_safe_adagrad_settings(const double* settings) {
  return is_step_bounded(settings, kDecayedLimit / settings[kOwn + 1]);
}

}  // namespace

UpdateRule find_rule(const std::string& name) {
  if (name == "sgd") return {&sgd, &has_safe_sgd_settings};
  if (name == "adam") return {&adam, &has_safe_adam_settings};
  if (name == "rmsprop") return {&rmsprop, &has_safe_rmsprop_settings};
  require(name == "adagrad", "unknown optimizer rule");
  return {&adagrad, &has_safe_adagrad_settings};
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(find_rule);

UpdateRule find_update_rule(const std::string& name) {
  return HWY_DYNAMIC_DISPATCH(find_rule)(name);
}

}  // namespace trainrt
#endif
