// A matrix product of a recurrent layer: prepared for several row counts, and divided among the
// members of a team so that each touches only its own part of the weights or of their gradient.
#pragma once

#include <vector>

#include "primitives/gemm.hpp"
#include "runtime/team.hpp"

namespace trainrt {

class LayerProduct {
 public:
  LayerProduct() = default;
  // Rows [size, k] times weights [k, n]. The members divide n.
  static LayerProduct with_weights(GemmShape shape, const Dims& sizes, int members);
  // A weight's gradient [m, n], summed over `size` rows. The members divide m.
  static LayerProduct over_rows(GemmShape shape, const Dims& sizes, int members);

  // The least prepared size that covers `rows`. Products run at that size.
  int64_t covering(int64_t rows) const { return sizes_[position(rows)]; }
  void operator()(int member, int64_t rows, const float* a, const float* b, const float* bias,
                  float* c, std::byte* scratch);

  int64_t scratch_bytes() const;  // for one member
  std::string implementation() const { return parts_.back().gemms.back().implementation(); }

 private:
  struct Part {
    int64_t a = 0, b = 0, bias = 0, c = 0;  // where it starts in each operand
    std::vector<Gemm> gemms = {};           // by size
  };

  void add(Part part, GemmShape shape, int64_t GemmShape::* extent);
  size_t position(int64_t rows) const;

  Dims sizes_;
  std::vector<Part> parts_;
};

}  // namespace trainrt
