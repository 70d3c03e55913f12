// Winograd's transforms spread a NaN or an infinity over a whole tile, and turn infinities into
// NaN. Such tiles are computed again by the definition, about ten times slower.
#pragma once

#include "fused/winograd/stencil.hpp"

namespace trainrt::winograd {

void convolve_tile_directly(const Stencil& stencil, const ImageOperands& operands,
                            const TilePixels& tile);

}  // namespace trainrt::winograd
