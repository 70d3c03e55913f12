#include "fused/fma_peak.hpp"

#include <omp.h>

#include <algorithm>

#include "runtime/team.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/fma_peak.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

// Returns the number of floating-point operations done.
double multiply_and_add(int64_t rounds) {
  constexpr int kChains = 12;  // more than the latency times the number of FMA units
  volatile float opaque = 0.5f;
  const Vec factor = splat(opaque);
  Vec chains[kChains];
  for (Vec& chain : chains) chain = splat(opaque);
  for (int64_t round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
    for (Vec& chain : chains) chain = hn::MulAdd(chain, factor, factor);
  }
  for (const Vec& chain : chains) opaque = hn::ReduceSum(df, chain);
  return 2.0 * kChains * kLanes * rounds;
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(multiply_and_add);

double measure_fma_peak(int threads) {
  require(threads >= 1 && threads <= omp_get_num_procs(), "more threads than cores");
  reserve_workers(threads);
  double best = 0;
  for (int trial = 0; trial < 20; ++trial) {
    double operations = 0;
    const double start = omp_get_wtime();
#pragma omp parallel num_threads(threads) reduction(+ : operations) if (can_use_threads())
    operations += HWY_DYNAMIC_DISPATCH(multiply_and_add)(5'000'000);
    best = std::max(best, operations / (omp_get_wtime() - start));
  }
  return best / 1e9;
}

}  // namespace trainrt
#endif
