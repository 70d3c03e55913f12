#pragma once

namespace trainrt {

// The multiply-add throughput of `threads` cores in GFLOP/s: the ceiling for any matrix product.
double measure_fma_peak(int threads);

}  // namespace trainrt
