// Moves a rectangle of a strided tensor into or out of a fused loop's dense register.
#pragma once

#include <cstdint>
#include <string>
#include <utility>

#include "runtime/kernel.hpp"

namespace trainrt {

constexpr int64_t kTileElements = 1024;  // at most

struct Tile {
  int64_t rows, columns;
  int64_t row_stride, column_stride;
  int64_t start;  // the first element's position
};

// A tile whose rows follow each other evenly is one long row.
inline Tile flattened(Tile tile) {
  if (tile.row_stride == tile.columns * tile.column_stride) {
    tile.columns *= std::exchange(tile.rows, 1);
  }
  return tile;
}

using TileLoad = void (*)(const void* tensor, const Tile& tile, void* to);
using TileStore = void (*)(const void* from, const Tile& tile, void* tensor);

TileLoad find_tile_load(DType dtype);
TileStore find_tile_store(DType dtype);

// Folds a register into accumulators, whose stride is 0 along a reduced axis. Floats accumulate
// in float64, so that the error does not grow with the number of tiles; integers stay int64.
// `reduction` is "sum", "max" or "min".
TileStore find_tile_reduction(const std::string& reduction, DType dtype);

}  // namespace trainrt
