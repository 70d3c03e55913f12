// The transforms of Winograd's F(4, 3), along one axis and along both.
//
// Four outputs of a three-tap filter are A^T [(G g) * (B^T d)], which takes 6 products instead of
// 12. The polynomials are evaluated at 0, +-5/8, +-3/2 and infinity: these round several times less
// than the textbook's +-1 and +-2.
#if defined(TRAINRT_FUSED_WINOGRAD_TRANSFORMS_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINRT_FUSED_WINOGRAD_TRANSFORMS_INL
#undef TRAINRT_FUSED_WINOGRAD_TRANSFORMS_INL
#else
#define TRAINRT_FUSED_WINOGRAD_TRANSFORMS_INL
#endif

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE::winograd {

template <size_t kCount>
struct Line {
  Vec at[kCount];
  HWY_INLINE Vec operator[](size_t i) const { return at[i]; }
};

inline constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;
// What Lagrange interpolation divides by at each finite point.
inline constexpr float kAtZero = 1 / (kAA * kBB), kAtA = 1 / (2 * kAA * (kAA - kBB)),
                       kAtB = 1 / (2 * kBB * (kBB - kAA));

HWY_INLINE Vec fma(float a, Vec x, Vec y) { return hn::MulAdd(splat(a), x, y); }

struct Input {  // B^T
  static constexpr size_t kFrom = 6, kTo = 6;
  static HWY_INLINE Line<6> apply(const Line<6>& d) {
    const Vec even_a = fma(-kBB, d[2], d[4]), odd_a = fma(-kBB, d[1], d[3]);
    const Vec even_b = fma(-kAA, d[2], d[4]), odd_b = fma(-kAA, d[1], d[3]);
    return {fma(kAA * kBB, d[0], fma(-kAA - kBB, d[2], d[4])),
            fma(kA, odd_a, even_a),
            fma(-kA, odd_a, even_a),
            fma(kB, odd_b, even_b),
            fma(-kB, odd_b, even_b),
            fma(kAA * kBB, d[1], fma(-kAA - kBB, d[3], d[5]))};
  }
};

struct Filter {  // G
  static constexpr size_t kFrom = 3, kTo = 6;
  static HWY_INLINE Line<6> apply(const Line<3>& g) {
    const Vec even_a = fma(kAtA * kAA, g[2], splat(kAtA) * g[0]);
    const Vec even_b = fma(kAtB * kBB, g[2], splat(kAtB) * g[0]);
    return {splat(kAtZero) * g[0],         fma(kAtA * kA, g[1], even_a),
            fma(-kAtA * kA, g[1], even_a), fma(kAtB * kB, g[1], even_b),
            fma(-kAtB * kB, g[1], even_b), g[2]};
  }
};

struct Output {  // A^T
  static constexpr size_t kFrom = 6, kTo = 4;
  static HWY_INLINE Line<4> apply(const Line<6>& m) {
    const Vec even_a = m[1] + m[2], odd_a = m[1] - m[2], even_b = m[3] + m[4], odd_b = m[3] - m[4];
    return {m[0] + even_a + even_b, fma(kA, odd_a, splat(kB) * odd_b),
            fma(kAA, even_a, splat(kBB) * even_b),
            fma(kAA * kA, odd_a, fma(kBB * kB, odd_b, m[5]))};
  }
};

struct OutputGradient {  // A
  static constexpr size_t kFrom = 4, kTo = 6;
  static HWY_INLINE Line<6> apply(const Line<4>& y) {
    const Vec even_a = fma(kAA, y[2], y[0]), odd_a = fma(kAA, y[3], y[1]);
    const Vec even_b = fma(kBB, y[2], y[0]), odd_b = fma(kBB, y[3], y[1]);
    return {y[0],
            fma(kA, odd_a, even_a),
            fma(-kA, odd_a, even_a),
            fma(kB, odd_b, even_b),
            fma(-kB, odd_b, even_b),
            y[3]};
  }
};

struct FilterGradient {  // G^T
  static constexpr size_t kFrom = 6, kTo = 3;
  static HWY_INLINE Line<3> apply(const Line<6>& u) {
    const Vec even_a = u[1] + u[2], odd_a = u[1] - u[2], even_b = u[3] + u[4], odd_b = u[3] - u[4];
    return {fma(kAtZero, u[0], fma(kAtA, even_a, splat(kAtB) * even_b)),
            fma(kAtA * kA, odd_a, splat(kAtB * kB) * odd_b),
            fma(kAtA * kAA, even_a, fma(kAtB * kBB, even_b, u[5]))};
  }
};

// Applies T down the columns of load(row, column), then along the rows, and calls
// store(row, column, value).
template <class T, class Load, class Store>
HWY_INLINE void transform(const Load& load, const Store& store) {
  Line<T::kFrom> half[T::kTo];
#pragma GCC unroll 6
  for (size_t column = 0; column < T::kFrom; ++column) {
    Line<T::kFrom> line;
#pragma GCC unroll 6
    for (size_t row = 0; row < T::kFrom; ++row) line.at[row] = load(row, column);
    const auto result = T::apply(line);
#pragma GCC unroll 6
    for (size_t row = 0; row < T::kTo; ++row) half[row].at[column] = result[row];
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < T::kTo; ++row) {
    const auto result = T::apply(half[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < T::kTo; ++column) store(row, column, result[column]);
  }
}

}  // namespace trainrt::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();

#endif
