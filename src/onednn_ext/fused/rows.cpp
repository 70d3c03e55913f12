#include "fused/rows.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/rows.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

void add_rows_for_target(const float* rows, int64_t count, int64_t width, float* total) {
  // Four rows at a time: fewer stores, and a shallower sum that rounds less.
  for (; count >= 4; count -= 4, rows += 4 * width) {
    for_each_vector(width, [&](auto at) TRAINRT_INLINE {
      const Vec sum = (at.load(rows) + at.load(rows + width)) +
                      (at.load(rows + 2 * width) + at.load(rows + 3 * width));
      at.store(at.load(total) + sum, total);
    });
  }
  for (; count > 0; --count, rows += width) {
    for_each_vector(
        width, [&](auto at) TRAINRT_INLINE { at.store(at.load(total) + at.load(rows), total); });
  }
}

bool all_within_for_target(const float* x, int64_t count, float limit) {
  // Without their signs, floats order as their bits do, and NaN comes above infinity.
  const hn::RebindToSigned<Floats> di;
  auto largest = hn::Zero(di);
  for_each_vector(count, [&](auto at) TRAINRT_INLINE {
    largest = hn::Max(largest, hn::BitCast(di, hn::Abs(at.load(x))));
  });
  return hn::ReduceMax(di, largest) <= hwy::BitCastScalar<int32_t>(limit);
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(add_rows_for_target);
HWY_EXPORT(all_within_for_target);

void add_rows(const float* rows, int64_t count, int64_t width, float* total) {
  HWY_DYNAMIC_DISPATCH(add_rows_for_target)(rows, count, width, total);
}

bool all_within(const float* x, int64_t count, float limit) {
  return HWY_DYNAMIC_DISPATCH(all_within_for_target)(x, count, limit);
}

}  // namespace trainrt
#endif
