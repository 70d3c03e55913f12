// Vector routines on dense rows of floats that several kernels share.
#pragma once

#include <cstdint>

namespace trainrt {

// total[i] += rows[0][i] + ... + rows[count - 1][i]
void add_rows(const float* rows, int64_t count, int64_t width, float* total);

// False if an element is NaN or larger in size than `limit`.
bool all_within(const float* x, int64_t count, float limit);

}  // namespace trainrt
