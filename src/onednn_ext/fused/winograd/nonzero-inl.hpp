// A test for a nonzero value that stops at the first one. NaN is not zero.
#if defined(TRAINRT_FUSED_WINOGRAD_NONZERO_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINRT_FUSED_WINOGRAD_NONZERO_INL
#undef TRAINRT_FUSED_WINOGRAD_NONZERO_INL
#else
#define TRAINRT_FUSED_WINOGRAD_NONZERO_INL
#endif

#include "fused/image/channels-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

HWY_INLINE bool has_nonzero(const float* values, int64_t count) {
  int64_t index = 0;
  for (; index + kLanes <= count; index += kLanes) {
    if (!hn::AllTrue(df, WholeVector{index}.load(values) == splat(0))) return true;
  }
  const PartVector rest{index, static_cast<size_t>(count - index)};
  return index < count && !hn::AllTrue(df, rest.load(values) == splat(0));
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
