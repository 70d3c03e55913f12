// Divides work that has two independent axes among a team.
#pragma once

#include "runtime/kernel.hpp"

namespace trainrt {

inline bool divides_evenly(int64_t extent, int threads) {
  return extent % threads == 0 || extent >= 8 * threads;
}

struct GridPart {
  Range outer, inner;

  GridPart() = default;
  // Cuts the outer axis, unless it is too short and the inner one has more pieces of `granule`.
  GridPart(Share share, int64_t outers, int64_t inners, int64_t granule = 1)
      : outer{0, outers}, inner{0, inners} {
    if (divides_evenly(outers, share.count) || outers >= ceil_div(inners, granule)) {
      outer = share.of(outers);
    } else {
      inner = share.of(inners, granule);
    }
  }
};

}  // namespace trainrt
