#include "fused/instructions.hpp"

#include <algorithm>
#include <numbers>
#include <type_traits>
#include <unordered_map>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/instructions.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

HWY_INLINE Vec flag(hn::Mask<Floats> mask) { return hn::IfThenElseZero(mask, splat(1)); }

// Highway's range reduction holds up to here; the C library takes the rare larger angles.
constexpr float kLargestVectorAngle = 39000;

HWY_INLINE Vec with_large_angles(Vec x, Vec result, float (*function)(float)) {
  if (hn::AllTrue(df, hn::Abs(x) <= splat(kLargestVectorAngle))) return result;
  float angles[kLanes], results[kLanes];
  hn::StoreU(x, df, angles);
  hn::StoreU(result, df, results);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (!(std::abs(angles[i]) <= kLargestVectorAngle)) results[i] = function(angles[i]);
  }
  return hn::LoadU(df, results);
}

using Doubles = hn::Repartition<double, Floats>;
using WideVec = hn::Vec<Doubles>;

// (mantissa 2^exponent)^y, for a mantissa within a factor of sqrt(2) of 1. The product with y
// magnifies the logarithm's error, so this works in float64; but both series stop at 1e-9, which
// makes it twice as fast as Highway's float64 functions.
HWY_INLINE WideVec wide_pow(WideVec mantissa, WideVec exponent, WideVec y) {
  const Doubles dd;
  const auto wide = [&](double value) TRAINRT_INLINE { return hn::Set(dd, value); };
  const WideVec s = (mantissa - wide(1)) / (mantissa + wide(1));
  const WideVec atanh = s * horner(s * s, 1. / 13, 1. / 11, 1. / 9, 1. / 7, 1. / 5, 1. / 3, 1.);
  WideVec t = y * hn::MulAdd(atanh, wide(2 * std::numbers::log2e), exponent);
  t = hn::IfThenElse(hn::Abs(t) > wide(200), hn::CopySign(wide(200), t), t);  // past any float
  // Adding this leaves round(t) + 1023, a double's exponent field, in the lowest bits.
  const WideVec rounder = wide(0x1.8p52 + 1023), rounded = t + rounder;
  const auto scale = hn::ShiftLeft<52>(hn::BitCast(hn::RebindToUnsigned<Doubles>(), rounded));
  const WideVec r = (t - (rounded - rounder)) * wide(std::numbers::ln2);
  return hn::BitCast(dd, scale) *
         horner(r, 1. / 40320, 1. / 5040, 1. / 720, 1. / 120, 1. / 24, 1. / 6, 1. / 2, 1., 1.);
}

HWY_INLINE Vec pow_of_size(Vec size, Vec y) {
  const hn::RebindToSigned<Floats> di;
  const auto bits = hn::BitCast(di, size);  // kernels take subnormal numbers for zero
  const auto power = hn::ShiftRight<23>(bits - hn::BitCast(di, splat(0.70710678f)));
  const Vec mantissa = hn::BitCast(df, bits - hn::ShiftLeft<23>(power));
  const Vec exponent = completed_log(size, hn::ConvertTo(df, power));
  const Doubles dd;
  const hn::Half<Floats> half;
  const WideVec lower = wide_pow(hn::PromoteLowerTo(dd, mantissa), hn::PromoteLowerTo(dd, exponent),
                                 hn::PromoteLowerTo(dd, y));
  const WideVec upper = wide_pow(hn::PromoteUpperTo(dd, mantissa), hn::PromoteUpperTo(dd, exponent),
                                 hn::PromoteUpperTo(dd, y));
  return hn::Combine(df, hn::DemoteTo(half, upper), hn::DemoteTo(half, lower));
}

HWY_INLINE Vec pow(Vec x, Vec y) {
  const Vec size = hn::Abs(x);
  Vec result = pow_of_size(size, y);
  const auto whole = hn::Floor(y) == y;
  const auto odd = hn::And(whole, hn::Floor(y * splat(0.5f)) != y * splat(0.5f));
  result = hn::IfThenElse(odd, hn::CopySign(result, x), result);
  const auto negative = hn::And(x < splat(0), hn::IsFinite(x));
  result = hn::IfThenElse(hn::AndNot(whole, negative), hn::NaN(df), result);
  const auto is_one = hn::Or(x == splat(1), hn::And(size == splat(1), hn::IsInf(y)));
  return hn::IfThenElse(hn::Or(y == splat(0), is_one), splat(1), result);
}

// Exact, as the C library's is. That one takes over where the quotient outgrows a float's digits.
HWY_INLINE Vec fmod(Vec x, Vec y) {
  const Vec size = hn::Abs(x), period = hn::Abs(y), quotient = hn::Trunc(size / period);
  if (HWY_NATIVE_FMA && hn::AllTrue(df, hn::And(quotient < splat(0x1p23f), hn::IsFinite(y)))) {
    const Vec rest = hn::NegMulAdd(quotient, period, size);
    return hn::CopySign(hn::IfThenElse(rest < splat(0), rest + period, rest), x);
  }
  float dividends[kLanes], divisors[kLanes];
  hn::StoreU(x, df, dividends);
  hn::StoreU(y, df, divisors);
  for (int64_t i = 0; i < kLanes; ++i) dividends[i] = std::fmod(dividends[i], divisors[i]);
  return hn::LoadU(df, dividends);
}

HWY_INLINE Vec clamp(Vec x, Vec low, Vec high) {
  const Vec raised = hn::IfThenElse(x < low, low, x);
  return hn::IfThenElse(raised > high, high, raised);
}

HWY_INLINE Vec sign(Vec x) { return flag(x > splat(0)) - flag(x < splat(0)); }

// The part of softplus that ReLU lacks.
HWY_INLINE Vec softplus_excess(Vec x) { return hn::Log1p(df, hn::Exp(df, hn::Neg(hn::Abs(x)))); }

HWY_INLINE Vec gelu_slope(Vec x) {
  const Vec scaled = hn::Abs(x) * splat(0.70710678119f);  // as in normal_cdf, to share its exp
  const Vec density = splat(0.3989422804f) * Decay(hn::Neg(scaled * scaled)).exp();
  return hn::MulAdd(x, density, normal_cdf(x));
}

// GELU's tanh approximation is x sigmoid(x (a + b x^2)).
constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = kGeluLinear * 0.044715f;

HWY_INLINE Vec gelu_tanh_gate(Vec x) { return sigmoid(x * horner(x * x, kGeluCubic, kGeluLinear)); }

// The slope of x sigmoid(u), given that sigmoid and x du/dx.
HWY_INLINE Vec gated_slope(Vec gate, Vec growth) {
  return hn::MulAdd(gate * (splat(1) - gate), growth, gate);
}

HWY_INLINE Vec gelu_tanh_slope(Vec x) {
  return gated_slope(gelu_tanh_gate(x), x * horner(x * x, 3 * kGeluCubic, kGeluLinear));
}

// Mish is x tanh(softplus(x)). With e = exp(x) and n = e (e + 2), that gate is n / (n + 2).
HWY_INLINE Vec mish_exponential(Vec x) { return hn::Exp(df, hn::Min(x, splat(20))); }

HWY_INLINE Vec mish(Vec x) {
  const Vec e = mish_exponential(x), n = e * (e + splat(2));
  return x * (n / (n + splat(2)));
}

HWY_INLINE Vec mish_slope(Vec x) {
  const Vec e = mish_exponential(x), n = e * (e + splat(2)), inverse = splat(1) / (n + splat(2));
  const Vec slope = inverse * hn::MulAdd(splat(4) * x * inverse, e * (e + splat(1)), n);
  return hn::IfThenElse(x > splat(20), splat(1), slope);
}

HWY_INLINE Vec hardswish(Vec x) {
  return x * hn::Clamp(x + splat(3), splat(0), splat(6)) * splat(1.0f / 6);
}

HWY_INLINE Vec hardswish_gradient(Vec x, Vec g) {
  const Vec inside = g * hn::MulAdd(x, splat(1.0f / 3), splat(0.5f));
  return hn::IfThenZeroElse(x <= splat(-3), hn::IfThenElse(x < splat(3), inside, g));
}

HWY_INLINE Vec huber(Vec error, Vec delta) {
  const Vec size = hn::Abs(error), quadratic = hn::Min(size, delta);
  return quadratic * hn::NegMulAdd(quadratic, splat(0.5f), size);
}

// PyTorch's bounds keep the loss and its gradient finite at probabilities of 0 and 1.
HWY_INLINE Vec binary_cross_entropy(Vec p, Vec target) {
  const Vec floor = splat(-100);
  return (target - splat(1)) * maximum(log1p(hn::Neg(p)), floor) - target * maximum(log(p), floor);
}

HWY_INLINE Vec binary_cross_entropy_gradient(Vec p, Vec target, Vec g) {
  return g * (p - target) / hn::Max(p * (splat(1) - p), splat(1e-12f));
}

HWY_INLINE Vec round_to_bfloat16(Vec x) {
  const hn::Rebind<hwy::bfloat16_t, Floats> narrow;
  return hn::PromoteTo(df, hn::DemoteTo(narrow, x));
}

template <class F>
bool on_floats(void* out, const void* a, const void* b, const void* c, int64_t count) {
  const auto input = [](const void* pointer) { return static_cast<const float*>(pointer); };
  const auto compute = [&](auto at) TRAINRT_INLINE {
    const Vec x = at.load(input(a));
    if constexpr (std::is_invocable_v<F, Vec>) {
      return F{}(x);
    } else if constexpr (std::is_invocable_v<F, Vec, Vec>) {
      return F{}(x, at.load(input(b)));
    } else {
      return F{}(x, at.load(input(b)), at.load(input(c)));
    }
  };
  // A few vectors at a time, whose chains of dependent instructions the compiler interleaves.
  constexpr int kTogether = 4;
  auto* results = static_cast<float*>(out);
  int64_t start = 0;
  for (; start + kTogether * kLanes <= count; start += kTogether * kLanes) {
    Vec vectors[kTogether];
    const auto at = [&](int i) { return WholeVector{start + i * kLanes}; };
    unrolled<kTogether>([&](auto i) TRAINRT_INLINE { vectors[i] = compute(at(i)); });
    unrolled<kTogether>([&](auto i) TRAINRT_INLINE { at(i).store(vectors[i], results); });
  }
  for_each_vector(count - start, [&](auto at) TRAINRT_INLINE {
    at.index += start;
    at.store(compute(at), results);
  });
  return true;
}

// Plain loops, which the compiler vectorises for each target.
template <class F, class First>
bool on_scalars(void* out, const void* a, const void* b, const void* c, int64_t count) {
  const auto* x = static_cast<const First*>(a);
  const auto *y = static_cast<const int64_t*>(b), *z = static_cast<const int64_t*>(c);
  const auto element = [&](int64_t i) {
    if constexpr (std::is_invocable_v<F, First>) {
      return F{}(x[i]);
    } else if constexpr (std::is_invocable_v<F, First, int64_t>) {
      return F{}(x[i], y[i]);
    } else {
      return F{}(x[i], y[i], z[i]);
    }
  };
  for (int64_t i = 0; i < count; ++i) {
    const auto result = element(i);
    if constexpr (std::is_same_v<decltype(result), const bool>) {
      // A selection is vectorised, and a conversion is not.
      static_cast<int32_t*>(out)[i] = result ? hwy::BitCastScalar<int32_t>(1.0f) : 0;
    } else {
      static_cast<std::remove_const_t<decltype(result)>*>(out)[i] = result;
    }
  }
  return true;
}

template <class F>
Instruction floats(F) {
  return &on_floats<F>;
}

template <class First = int64_t, class F>
Instruction scalars(F) {
  return &on_scalars<F, First>;
}

// Integers wrap around, as PyTorch's do; signed overflow would be undefined.
HWY_INLINE uint64_t bits(int64_t x) { return static_cast<uint64_t>(x); }

bool floor_divide(void* out, const void* a, const void* b, const void*, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    const int64_t x = static_cast<const int64_t*>(a)[i], y = static_cast<const int64_t*>(b)[i];
    if (y == 0) return false;
    static_cast<int64_t*>(out)[i] =
        y == -1 ? static_cast<int64_t>(-bits(x)) : x / y - ((x % y != 0) & ((x ^ y) < 0));
  }
  return true;
}

int64_t power(int64_t base, int64_t exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  uint64_t result = 1, factor = bits(base);
  for (uint64_t rest = bits(exponent); rest; rest >>= 1, factor *= factor) {
    if (rest & 1) result *= factor;
  }
  return static_cast<int64_t>(result);
}

int64_t truncate(float x) {
  return std::abs(x) < 0x1p63f ? static_cast<int64_t>(x) : std::numeric_limits<int64_t>::min();
}

}  // namespace

Instruction find_for_target(const std::string& name) {
  using Int = int64_t;
  static const std::unordered_map<std::string, Instruction> instructions = {
      {"add", floats([](Vec a, Vec b) { return a + b; })},
      {"sub", floats([](Vec a, Vec b) { return a - b; })},
      {"mul", floats([](Vec a, Vec b) { return a * b; })},
      {"div", floats([](Vec a, Vec b) { return a / b; })},
      {"pow", floats([](Vec a, Vec b) { return pow(a, b); })},
      {"fmod", floats([](Vec a, Vec b) { return fmod(a, b); })},
      {"substitute", floats([](Vec, Vec b) { return b; })},
      {"maximum", floats([](Vec a, Vec b) { return maximum(a, b); })},
      {"minimum", floats([](Vec a, Vec b) { return minimum(a, b); })},
      {"eq", floats([](Vec a, Vec b) { return flag(a == b); })},
      {"ne", floats([](Vec a, Vec b) { return flag(hn::Not(a == b)); })},
      {"lt", floats([](Vec a, Vec b) { return flag(a < b); })},
      {"le", floats([](Vec a, Vec b) { return flag(a <= b); })},
      {"where", floats([](Vec p, Vec a, Vec b) { return hn::IfThenElse(p == splat(0), b, a); })},
      {"copy", floats([](Vec x) { return x; })},
      {"neg", floats([](Vec x) { return hn::Neg(x); })},
      {"abs", floats([](Vec x) { return hn::Abs(x); })},
      {"floor", floats([](Vec x) { return hn::Floor(x); })},
      {"round", floats([](Vec x) { return hn::Round(x); })},
      {"trunc", floats([](Vec x) { return hn::Trunc(x); })},
      {"sign", floats([](Vec x) { return sign(x); })},
      {"clamp", floats([](Vec x, Vec low, Vec high) { return clamp(x, low, high); })},
      {"only_if_lt", floats([](Vec a, Vec b, Vec g) { return hn::IfThenElseZero(a < b, g); })},
      {"only_if_le", floats([](Vec a, Vec b, Vec g) { return hn::IfThenElseZero(a <= b, g); })},
      {"square", floats([](Vec x) { return x * x; })},
      {"rsqrt", floats([](Vec x) { return splat(1) / hn::Sqrt(x); })},
      {"sqrt", floats([](Vec x) { return hn::Sqrt(x); })},
      {"exp", floats([](Vec x) { return exp(x); })},
      {"expm1", floats([](Vec x) { return expm1(x); })},
      {"log", floats([](Vec x) { return log(x); })},
      {"log1p", floats([](Vec x) { return log1p(x); })},
      {"sin", floats([](Vec x) { return with_large_angles(x, hn::Sin(df, x), sinf); })},
      {"cos", floats([](Vec x) { return with_large_angles(x, hn::Cos(df, x), cosf); })},
      {"atan", floats([](Vec x) { return hn::IfThenElse(hn::IsNaN(x), x, hn::Atan(df, x)); })},
      {"erf", floats([](Vec x) { return erf(x); })},
      {"tanh", floats([](Vec x) { return tanh(x); })},
      {"tanh_gradient", floats([](Vec y, Vec g) { return g * hn::NegMulAdd(y, y, splat(1)); })},
      {"sigmoid", floats([](Vec x) { return sigmoid(x); })},
      {"sigmoid_gradient", floats([](Vec y, Vec g) { return g * y * (splat(1) - y); })},
      {"relu", floats([](Vec x) { return relu(x); })},
      {"relu_gradient", floats([](Vec y, Vec g) { return hn::IfThenZeroElse(y <= splat(0), g); })},
      {"prelu", floats([](Vec x, Vec a) { return hn::IfThenElse(x > splat(0), x, a * x); })},
      {"prelu_gradient",
       floats([](Vec x, Vec a, Vec g) { return hn::IfThenElse(x > splat(0), g, a * g); })},
      {"prelu_slope_gradient",
       floats([](Vec x, Vec g) { return hn::IfThenZeroElse(x > splat(0), x * g); })},
      {"elu", floats([](Vec x, Vec a) {
         return hn::IfThenElse(x <= splat(0), a * hn::Expm1(df, hn::Max(x, splat(-100))), x);
       })},
      {"elu_gradient",
       floats([](Vec x, Vec a, Vec g) { return hn::IfThenElse(x > splat(0), g, g * a * exp(x)); })},
      {"gelu", floats([](Vec x) { return x * normal_cdf(x); })},
      {"gelu_gradient", floats([](Vec x, Vec g) { return g * gelu_slope(x); })},
      {"gelu_tanh", floats([](Vec x) { return x * gelu_tanh_gate(x); })},
      {"gelu_tanh_gradient", floats([](Vec x, Vec g) { return g * gelu_tanh_slope(x); })},
      {"silu", floats([](Vec x) { return x * sigmoid(x); })},
      {"silu_gradient", floats([](Vec x, Vec g) { return g * gated_slope(sigmoid(x), x); })},
      {"mish", floats([](Vec x) { return mish(x); })},
      {"mish_gradient", floats([](Vec x, Vec g) { return g * mish_slope(x); })},
      {"hardswish", floats([](Vec x) { return hardswish(x); })},
      {"hardswish_gradient", floats([](Vec x, Vec g) { return hardswish_gradient(x, g); })},
      {"softplus", floats([](Vec x) { return relu(x) + softplus_excess(x); })},
      {"huber", floats([](Vec error, Vec delta) { return huber(error, delta); })},
      {"logistic_loss",
       floats([](Vec x, Vec y) { return hn::NegMulAdd(x, y, relu(x)) + softplus_excess(x); })},
      {"binary_cross_entropy", floats([](Vec p, Vec y) { return binary_cross_entropy(p, y); })},
      {"binary_cross_entropy_gradient",
       floats([](Vec p, Vec y, Vec g) { return binary_cross_entropy_gradient(p, y, g); })},
      {"drop", floats([](Vec x, Vec uniform, Vec p) { return x * flag(uniform >= p); })},
      {"to_bfloat16", floats([](Vec x) { return round_to_bfloat16(x); })},
      {"to_int", scalars<float>([](float x) { return truncate(x); })},
      {"to_float.int", scalars([](Int x) { return static_cast<float>(x); })},
      {"add.int", scalars([](Int a, Int b) -> Int { return bits(a) + bits(b); })},
      {"sub.int", scalars([](Int a, Int b) -> Int { return bits(a) - bits(b); })},
      {"mul.int", scalars([](Int a, Int b) -> Int { return bits(a) * bits(b); })},
      {"floor_divide.int", &floor_divide},
      {"pow.int", scalars([](Int a, Int b) { return power(a, b); })},
      {"maximum.int", scalars([](Int a, Int b) { return std::max(a, b); })},
      {"minimum.int", scalars([](Int a, Int b) { return std::min(a, b); })},
      {"eq.int", scalars([](Int a, Int b) { return a == b; })},
      {"ne.int", scalars([](Int a, Int b) { return a != b; })},
      {"lt.int", scalars([](Int a, Int b) { return a < b; })},
      {"le.int", scalars([](Int a, Int b) { return a <= b; })},
      {"where.int", scalars<float>([](float p, Int a, Int b) { return p != 0 ? a : b; })},
      {"copy.int", scalars([](Int x) { return x; })},
      {"neg.int", scalars([](Int x) -> Int { return -bits(x); })},
      {"abs.int", scalars([](Int x) -> Int { return x < 0 ? -bits(x) : bits(x); })},
  };
  const auto found = instructions.find(name);
  require(found != instructions.end(), "unknown instruction");
  return found->second;
}

const char* target_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(find_for_target);
HWY_EXPORT(target_name);

Instruction find_instruction(const std::string& name) {
  return HWY_DYNAMIC_DISPATCH(find_for_target)(name);
}

std::string vector_target() { return HWY_DYNAMIC_DISPATCH(target_name)(); }

}  // namespace trainrt
#endif
