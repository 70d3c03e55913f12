#include "primitives/unusual.hpp"

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "primitives/unusual.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

bool all_between(const float* x, int64_t count, float low, float high) {
  auto inside = hn::FirstN(df, kLanes);
  for_each_vector(count, [&](auto at) TRAINRT_INLINE {
    const Vec value = at.load(x, low);
    inside = hn::And(inside, hn::And(value >= splat(low), value <= splat(high)));
  });
  return hn::AllTrue(df, inside);
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(all_between);

bool Domain::contains_all(const float* x, int64_t count) const {
  constexpr int64_t kBlock = 1 << 15;
  const auto check = HWY_DYNAMIC_POINTER(all_between);
  if (count <= kBlock) return check(x, count, low, high);
  bool inside = true;
#pragma omp parallel for schedule(static) reduction(&& : inside)
  for (int64_t start = 0; start < count; start += kBlock) {
    inside = inside && check(x + start, std::min(kBlock, count - start), low, high);
  }
  return inside;
}

}  // namespace trainrt
#endif
