#include "fused/loop_nest.hpp"

#include <algorithm>
#include <span>

#include "fused/grid.hpp"

namespace trainrt {
namespace {

using Axis = LoopNest::Axis;

constexpr int64_t kShortAxis = 10;

bool continues(const Axis& outer, const Axis& inner) {
  return std::ranges::equal(outer.strides, inner.strides,
                            [&](int64_t a, int64_t b) { return a == b * inner.extent; });
}

// True if more operands step further along `a` than along `b`.
bool belongs_outside(const Axis& a, const Axis& b) {
  int votes = 0;
  for (size_t i = 0; i < a.strides.size(); ++i) {
    if (a.strides[i] && b.strides[i]) votes += a.strides[i] > b.strides[i] ? 1 : -1;
  }
  return votes > 0;
}

// The outermost axis that divides evenly enough, or else the longest.
Axis* axis_to_divide(std::vector<Axis>& axes, size_t first_output, int threads) {
  Axis* longest = nullptr;
  for (Axis& axis : axes) {
    if (std::ranges::count(std::span(axis.strides).subspan(first_output), 0)) continue;
    if (divides_evenly(axis.extent, threads)) return &axis;
    if (!longest || axis.extent > longest->extent) longest = &axis;
  }
  return longest;
}

}  // namespace

LoopNest::LoopNest(const Dims& shape, const std::vector<Operand>& operands, size_t first_output,
                   Share share)
    : starts(operands.size()) {
  std::vector<Axis> ordered;
  for (size_t index = 0; index < shape.size(); ++index) {
    if (shape[index] == 1) continue;
    Axis axis{shape[index], {}};
    for (const Operand& operand : operands) {
      axis.strides.push_back(operand.shape.at(index) == 1 ? 0 : operand.strides.at(index));
    }
    auto position = ordered.end();
    while (position != ordered.begin() && belongs_outside(axis, position[-1])) --position;
    ordered.insert(position, std::move(axis));
  }
  for (Axis& axis : ordered) {
    if (!axes.empty() && axis.extent && axes.back().extent && continues(axes.back(), axis)) {
      axis.extent *= axes.back().extent;
      axes.pop_back();
    }
    axes.push_back(std::move(axis));
  }

  if (Axis* axis = axis_to_divide(axes, first_output, share.count)) {
    // Threads that wrote to one cache line would take turns at it.
    const Range mine = share.of(axis->extent, axis == &axes.back() ? kCacheLine / 4 : 1);
    for (size_t i = 0; i < starts.size(); ++i) starts[i] = mine.begin * axis->strides[i];
    axis->extent = mine.size();
    idle = mine.size() == 0;
  } else {
    idle = share.index != 0;
  }
  // An operand that is dense along an outer axis is transposed tile by tile, so that axis joins
  // the innermost one in the tile.
  for (size_t i = 0; i < operands.size() && axes.size() > 1 && !transposes; ++i) {
    if (axes.back().strides[i] <= 1 || item_bytes(operands[i].dtype) == 0) continue;
    const auto dense =
        std::ranges::find(axes, 1, [&](const Axis& axis) { return axis.strides[i]; });
    transposes = dense != axes.end();
    if (transposes) std::rotate(dense, dense + 1, axes.end() - 1);
  }
  // Two short axes make tiles too small to pay for themselves, so a long one gives the rows.
  if (axes.size() > 2 && axes.back().extent <= kShortAxis && axes.end()[-2].extent <= kShortAxis) {
    const auto longest = std::ranges::max_element(axes, {}, &Axis::extent);
    hoists_rows = longest->extent > 4 * kShortAxis;
    if (hoists_rows) std::rotate(longest, longest + 1, axes.end() - 1);
    transposes = transposes && !hoists_rows;
  }
  while (axes.size() < 2) axes.insert(axes.begin(), {1, Dims(operands.size())});
}

}  // namespace trainrt
