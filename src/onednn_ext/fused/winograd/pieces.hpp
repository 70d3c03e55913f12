// Larger or strided filters, as sums of 3x3 *pieces* whose taps lie one stride apart.
//
// Each piece reads the source at its own offset. So the convolution is a 3x3 one over as many
// copies of the source's channels as there are pieces, and a 3x3 filter is its own only piece.
#pragma once

#include <array>

#include "fused/winograd/steps.hpp"
#include "primitives/convolution.hpp"

namespace trainrt::winograd {

struct Piece {
  int64_t row, column;              // of its first tap
  std::array<int64_t, kTaps> taps;  // their offsets in the filter, or -1 past its edge
};

inline std::vector<Piece> cut_into_pieces(const ConvolutionShape& shape) {
  const auto first_taps = [&](size_t axis) {
    Dims taps;
    for (int64_t tap = 0; tap < shape.filters[2 + axis]; ++tap) {
      if (tap / shape.stride[axis] % 3 == 0) taps.push_back(tap);
    }
    return taps;
  };
  const int64_t height = shape.filters[2], width = shape.filters[3];
  std::vector<Piece> pieces;
  for (const int64_t row : first_taps(0)) {
    for (const int64_t column : first_taps(1)) {
      Piece& piece = pieces.emplace_back(Piece{row, column, {}});
      for (int64_t tap = 0; tap < kTaps; ++tap) {
        const int64_t r = row + tap / 3 * shape.stride[0], s = column + tap % 3 * shape.stride[1];
        piece.taps[tap] = r < height && s < width ? r * width + s : -1;
      }
    }
  }
  return pieces;
}

}  // namespace trainrt::winograd
