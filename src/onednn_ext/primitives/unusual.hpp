// NaN and infinity are outside oneDNN's contract: its ReLU, exp and maximum turn them into ordinary
// numbers, so a diverged run would look healthy. Wrappers find such inputs and mend the results.
#pragma once

#include <cstdint>
#include <limits>

namespace trainrt {

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// The numbers that a primitive gets right. NaN is never among them.
struct Domain {
  float low = std::numeric_limits<float>::lowest();
  float high = std::numeric_limits<float>::max();

  bool contains(float x) const { return (x >= low) & (x <= high); }
  // One vector pass, on as many threads as oneDNN may use.
  bool contains_all(const float* x, int64_t count) const;

  // Calls mend(i) for each x[i] outside the domain, by rising i.
  template <class Mend>
  void for_each_outside(const float* x, int64_t count, const Mend& mend) const {
    if (contains_all(x, count)) return;
    for (int64_t i = 0; i < count; ++i) {
      if (!contains(x[i])) mend(i);
    }
  }
};

constexpr Domain kFinite;
constexpr Domain kNumbers{-std::numeric_limits<float>::infinity(),
                          std::numeric_limits<float>::infinity()};

}  // namespace trainrt
