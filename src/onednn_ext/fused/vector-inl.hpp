// Vector loops and float32 functions for Highway kernels. Unlike the bare Highway functions, these
// are defined on every input and carry NaN through, as PyTorch's do.
#if defined(TRAINRT_FUSED_VECTOR_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINRT_FUSED_VECTOR_INL
#undef TRAINRT_FUSED_VECTOR_INL
#else
#define TRAINRT_FUSED_VECTOR_INL
#endif

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <utility>

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;
using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
inline constexpr Floats df;
inline constexpr int64_t kLanes = hn::MaxLanes(df);
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vec splat(float value) { return hn::Set(df, value); }

struct WholeVector {
  int64_t index;
  HWY_INLINE Vec load(const float* from, float = 0) const { return hn::LoadU(df, from + index); }
  HWY_INLINE void store(Vec value, float* to) const { hn::StoreU(value, df, to + index); }
  HWY_INLINE Vec valid(Vec value) const { return value; }
};

struct PartVector {
  int64_t index;
  size_t lanes;
  HWY_INLINE Vec load(const float* from, float padding = 0) const {
    return hn::LoadNOr(splat(padding), df, from + index, lanes);
  }
  HWY_INLINE void store(Vec value, float* to) const { hn::StoreN(value, df, to + index, lanes); }
  // Zero in the lanes past the end.
  HWY_INLINE Vec valid(Vec value) const { return hn::IfThenElseZero(hn::FirstN(df, lanes), value); }
};

// Calls body(at) for each vector of `count` floats; `at` loads and stores at that position.
template <class Body>
HWY_INLINE void for_each_vector(int64_t count, const Body& body) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) body(WholeVector{index});
  if (index < count) body(PartVector{index, static_cast<size_t>(count - index)});
}

#define TRAINRT_INLINE __attribute__((always_inline))

// The sum of term(at) over `count` floats, in pieces, so that the error does not grow with them.
template <class Term>
HWY_INLINE double sum_of(int64_t count, const Term& term) {
  constexpr int64_t kPiece = 1024;
  double total = 0;
  for (int64_t start = 0; start < count; start += kPiece) {
    Vec sum = splat(0);
    for_each_vector(std::min(kPiece, count - start), [&](auto at) TRAINRT_INLINE {
      at.index += start;
      sum += at.valid(term(at));
    });
    total += hn::ReduceSum(df, sum);
  }
  return total;
}

// Calls body(0), ..., body(kCount - 1) with constants, so that arrays it indexes stay in registers.
template <int kCount, class Body>
HWY_INLINE void unrolled(const Body& body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) TRAINRT_INLINE {
    (body(std::integral_constant<int, kIndex>()), ...);
  }(std::make_integer_sequence<int, kCount>());
}

HWY_INLINE Vec maximum(Vec a, Vec b) {
  return hn::IfThenElse(hn::IsEitherNaN(a, b), a + b, hn::Max(a, b));
}

HWY_INLINE Vec minimum(Vec a, Vec b) {
  return hn::IfThenElse(hn::IsEitherNaN(a, b), a + b, hn::Min(a, b));
}

HWY_INLINE Vec relu(Vec x) { return hn::IfThenZeroElse(x <= splat(0), x); }

HWY_INLINE Vec exp(Vec x) {
  // Any larger argument overflows to the same infinity.
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Exp(df, hn::Min(x, splat(100))));
}

// The logarithm of x, given one that is right where x is positive and finite.
HWY_INLINE Vec completed_log(Vec x, Vec logarithm) {
  const Vec positive = hn::IfThenElse(x < hn::Inf(df), logarithm, x);
  return hn::IfThenElse(x > splat(0), positive,
                        hn::IfThenElse(x == splat(0), splat(-kInfinity), hn::NaN(df)));
}

HWY_INLINE Vec log(Vec x) { return completed_log(x, hn::Log(df, x)); }

HWY_INLINE Vec expm1(Vec x) {
  return hn::IfThenElse(hn::Abs(x) < splat(1), hn::Expm1(df, x), exp(x) - splat(1));
}

HWY_INLINE Vec log1p(Vec x) {
  const Vec sum = x + splat(1), rounding_error = x - (sum - splat(1));
  const Vec logarithm = completed_log(sum, hn::Log(df, sum) + rounding_error / sum);
  return hn::IfThenElse(sum == splat(1), x, logarithm);
}

// The polynomial with these coefficients, highest power first.
template <class V, class... Rest>
HWY_INLINE V horner(V x, hn::TFromV<V> leading, Rest... rest) {
  const hn::DFromV<V> d;
  V sum = hn::Set(d, leading);
  ((sum = hn::MulAdd(sum, x, hn::Set(d, rest))), ...);
  return sum;
}

// exp(x) = scale * (1 + excess), for x <= 0. With no overflow to handle it takes half the
// instructions of the general function, and gates and softmax need no more.
struct Decay {
  Vec scale, excess;

  HWY_INLINE explicit Decay(Vec x) {
    x = hn::IfThenElse(x < splat(-88), splat(-88), x);  // where the scale reaches zero
    // Adding this leaves round(x / ln 2) + 127, a float's exponent field, in the lowest bits.
    const Vec rounder = splat(0x1.8p23f + 127);
    const Vec rounded = hn::MulAdd(x, splat(1.44269504f), rounder), n = rounded - rounder;
    const Vec r = hn::MulAdd(n, splat(2.12194440e-4f), hn::NegMulAdd(n, splat(0.693359375f), x));
    scale =
        hn::BitCast(df, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), rounded)));
    // (expm1(r) - r) / r^2, interpolated at the Chebyshev nodes of |r| <= ln(2) / 2.
    excess = hn::MulAdd(r * r,
                        horner(r, 1.392692661e-03f, 8.363773874e-03f, 4.166655011e-02f,
                               1.666657338e-01f, 5.000000000e-01f),
                        r);
  }
  HWY_INLINE Vec exp() const { return hn::MulAdd(scale, excess, scale); }
  HWY_INLINE Vec expm1() const { return hn::MulAdd(scale, excess, scale - splat(1)); }
};

HWY_INLINE Vec tanh(Vec x) {
  const Vec shortfall = Decay(hn::Abs(x) * splat(-2)).expm1();
  return hn::CopySign(shortfall / (shortfall + splat(2)), x);
}

HWY_INLINE Vec sigmoid(Vec x) {
  const Vec small = Decay(hn::Or(x, hn::SignBit(df))).exp();
  return hn::IfThenElse(x < splat(0), small, splat(1)) / (splat(1) + small);
}

// erfc(x) for x >= 0, to 1.5e-7: Abramowitz and Stegun, formula 7.1.26.
HWY_INLINE Vec erfc_of_positive(Vec x) {
  const Vec t = splat(1) / hn::MulAdd(x, splat(0.3275911f), splat(1));
  return t * horner(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f) *
         Decay(hn::Neg(x * x)).exp();
}

HWY_INLINE Vec erf(Vec x) {
  // Near zero 1 - erfc(x) cancels, and the Taylor series converges fast.
  const Vec series = x * splat(1.1283791671f) *
                     horner(x * x, -1.0f / 1320, 1.0f / 216, -1.0f / 42, 0.1f, -1.0f / 3, 1.0f);
  const Vec size = hn::Abs(x);
  return hn::IfThenElse(size < splat(0.5f), series,
                        hn::CopySign(splat(1) - erfc_of_positive(size), x));
}

// The standard normal distribution function.
HWY_INLINE Vec normal_cdf(Vec x) {
  const Vec tail = splat(0.5f) * erfc_of_positive(hn::Abs(x) * splat(0.70710678119f));
  return hn::IfThenElse(x < splat(0), tail, splat(1) - tail);
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
