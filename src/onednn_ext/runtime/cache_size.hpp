#pragma once

#include <unistd.h>

#include <cstdint>

namespace trainrt {

// The second-level cache, which is the largest that a core has to itself.
inline int64_t core_cache_bytes() {
  static const int64_t reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
  return reported > 0 ? reported : 1 << 20;
}

}  // namespace trainrt
