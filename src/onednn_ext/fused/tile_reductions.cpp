// Folds a fused loop's register into the accumulators of a sum, a maximum or a minimum.
#include <algorithm>

#include "fused/tiles.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/tile_reductions.cpp"
#include <hwy/foreach_target.h>

#include "fused/transpose-inl.hpp"
#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

struct Sum {
  static constexpr float kIdentity = 0;
  template <class T>
  static HWY_INLINE T fold(T a, T b) {
    if constexpr (std::is_same_v<T, int64_t>) return static_cast<uint64_t>(a) + b;
    return a + b;
  }
  static HWY_INLINE float across(Vec lanes) { return hn::ReduceSum(df, lanes); }
};

template <bool kLargest>
struct Extreme {
  static constexpr float kIdentity = kLargest ? -kInfinity : kInfinity;
  template <class T>
  static HWY_INLINE T fold(T a, T b) {
    if constexpr (std::is_same_v<T, Vec>) {
      return kLargest ? maximum(a, b) : minimum(a, b);
    } else {
      return (kLargest ? b > a : b < a) || b != b ? b : a;
    }
  }
  static HWY_INLINE float across(Vec lanes) {
    if (!hn::AllFalse(df, hn::IsNaN(lanes))) return NAN;
    return kLargest ? hn::ReduceMax(df, lanes) : hn::ReduceMin(df, lanes);
  }
};

template <class Rule, class From, class Total>
HWY_INLINE void fold_row(const From* from, Total* HWY_RESTRICT totals, int64_t count) {
  for (int64_t i = 0; i < count; ++i) totals[i] = Rule::fold(totals[i], Total{from[i]});
}

// Folds `count` floats into the first `step` lanes of a vector.
template <class Rule>
HWY_INLINE Vec fold_lanes(const float* from, int64_t count, int64_t step) {
  const auto load = [&](int64_t i) TRAINRT_INLINE { return hn::LoadU(df, from + i); };
  Vec lanes = splat(Rule::kIdentity);
  int64_t i = 0;
  // Four at a time, so that few folds wait for the one before.
  for (; i + 3 * step + kLanes <= count; i += 4 * step) {
    lanes = Rule::fold(lanes, Rule::fold(Rule::fold(load(i), load(i + step)),
                                         Rule::fold(load(i + 2 * step), load(i + 3 * step))));
  }
  for (; i + kLanes <= count; i += step) lanes = Rule::fold(lanes, load(i));
  for (; i < count; i += step) {
    const PartVector rest{i, static_cast<size_t>(count - i)};
    lanes = Rule::fold(lanes, rest.load(from, Rule::kIdentity));
  }
  return lanes;
}

// A long sum is widened every few vectors, so that its error stays near that of its terms.
template <class Rule>
HWY_INLINE double fold_all(const float* from, int64_t count) {
  constexpr int64_t kRun = 4 * kLanes;
  if (!std::is_same_v<Rule, Sum> || count <= 2 * kRun) {
    return Rule::across(fold_lanes<Rule>(from, count, kLanes));
  }
  const hn::Repartition<double, Floats> dd;
  auto sums = hn::Zero(dd);
  const auto add = [&](Vec run) TRAINRT_INLINE {
    sums += hn::PromoteLowerTo(dd, run) + hn::PromoteUpperTo(dd, run);
  };
  int64_t i = 0;
  for (; i + kRun <= count; i += kRun) add(fold_lanes<Sum>(from + i, kRun, kLanes));
  add(fold_lanes<Sum>(from + i, count - i, kLanes));
  return hn::ReduceSum(dd, sums);
}

// totals[j] takes in column j of dense rows.
template <class Rule>
void fold_columns(const float* from, int64_t rows, int64_t columns, double* totals) {
  float folded[kLanes];
  if (2 * columns <= kLanes) {  // several rows to a vector
    const int64_t step = kLanes / columns * columns;
    hn::StoreU(fold_lanes<Rule>(from, rows * columns, step), df, folded);
    for (int64_t column = 0; column < columns; ++column) {
      double total = totals[column];
      for (int64_t i = column; i < step; i += columns) total = Rule::fold(total, double{folded[i]});
      totals[column] = total;
    }
    return;
  }
  for_each_vector(columns, [&](auto at) TRAINRT_INLINE {
    Vec lanes = at.load(from);
    for (int64_t row = 1; row < rows; ++row) {
      lanes = Rule::fold(lanes, at.load(from + row * columns));
    }
    hn::StoreU(lanes, df, folded);
    fold_row<Rule>(folded, totals + at.index, std::min(kLanes, columns - at.index));
  });
}

template <class Rule>
void reduce_floats(const void* register_, const Tile& whole, void* accumulators) {
  const auto [rows, columns, row_stride, column_stride, start] = flattened(whole);
  const auto* from = static_cast<const float*>(register_);
  double* totals = static_cast<double*>(accumulators) + start;
  if (column_stride == 0 && row_stride == 1 && columns <= kLanes && rows >= kLanes) {
    // Transposing short rows costs less than folding across a vector for each.
    alignas(kCacheLine) float transposed[kTileElements];
    transpose(from, columns, rows, columns, transposed, rows);
    return fold_columns<Rule>(transposed, columns, rows, totals);
  }
  if (row_stride == 0 && rows > 1) return fold_columns<Rule>(from, rows, columns, totals);
  for (int64_t row = 0; row < rows; ++row, from += columns, totals += row_stride) {
    if (column_stride == 0) {
      *totals = Rule::fold(*totals, fold_all<Rule>(from, columns));
    } else {
      fold_row<Rule>(from, totals, columns);
    }
  }
}

template <class Rule>
void reduce_integers(const void* register_, const Tile& whole, void* accumulators) {
  const auto [rows, columns, row_stride, column_stride, start] = flattened(whole);
  const auto* from = static_cast<const int64_t*>(register_);
  int64_t* totals = static_cast<int64_t*>(accumulators) + start;
  const auto fold_into = [](int64_t& place, const int64_t* first, int64_t count, int64_t stride) {
    int64_t total = place;
    for (int64_t i = 0; i < count; ++i) total = Rule::fold(total, first[i * stride]);
    place = total;
  };
  if (row_stride == 0 && rows > 1 && columns < 8) {  // each row would wait for the last one's store
    for (int64_t i = 0; i < columns; ++i) fold_into(totals[i], from + i, rows, columns);
    return;
  }
  for (int64_t row = 0; row < rows; ++row, from += columns, totals += row_stride) {
    column_stride == 0 ? fold_into(*totals, from, columns, 1)
                       : fold_row<Rule>(from, totals, columns);
  }
}

template <class Rule>
TileStore reduction_of(DType dtype) {
  return dtype == DType::kInt64 ? &reduce_integers<Rule> : &reduce_floats<Rule>;
}

}  // namespace

TileStore reduction_for_target(const std::string& reduction, DType dtype) {
  if (reduction == "sum") return reduction_of<Sum>(dtype);
  if (reduction == "max") return reduction_of<Extreme<true>>(dtype);
  require(reduction == "min", "unknown reduction");
  return reduction_of<Extreme<false>>(dtype);
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(reduction_for_target);

TileStore find_tile_reduction(const std::string& reduction, DType dtype) {
  return HWY_DYNAMIC_DISPATCH(reduction_for_target)(reduction, dtype);
}

}  // namespace trainrt
#endif
