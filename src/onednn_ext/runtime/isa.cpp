// Holds our vector kernels to the instruction set that oneDNN uses, so that ONEDNN_MAX_CPU_ISA
// limits both.
#include <hwy/targets.h>

#include <dnnl.hpp>

namespace trainrt {
namespace {

bool follow_onednn() {
#if defined(__x86_64__)
  // Each of oneDNN's levels has the bits of those that it includes.
  const auto uses = [](dnnl_cpu_isa_t level) {
    return (dnnl_get_effective_cpu_isa() & level) == level;
  };
  // Highway gives better targets lower bits.
  if (!uses(dnnl_cpu_isa_avx2)) {
    hwy::DisableTargets(2 * HWY_AVX2 - 1);
  } else if (!uses(dnnl_cpu_isa_avx512_core)) {
    hwy::DisableTargets(HWY_AVX2 - 1);
  }
#endif
  return true;
}

[[maybe_unused]] const bool followed = follow_onednn();

}  // namespace
}  // namespace trainrt
