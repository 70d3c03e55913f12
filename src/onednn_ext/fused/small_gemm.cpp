#include "fused/small_gemm.hpp"

#include <algorithm>
#include <array>

#include "runtime/kernel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/small_gemm.cpp"
#include <hwy/foreach_target.h>

#include "fused/transpose-inl.hpp"
#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

// A tile of C stays in registers, beside one row of B and one element of A.
constexpr int kTileVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
constexpr int kTileRows = 6;
// A narrower tile needs more rows, for enough independent sums to hide the latency.
constexpr int kNarrowTileRows = 8;
// The sum over k is cut here, which keeps its slice of B in cache and its rounding error small.
constexpr int64_t kDepth = 256;

// Up to kTileVectors vectors of columns of C, from one slice of k.
struct Strip {
  const float* a;
  MatrixStrides a_strides;
  const float* b;
  int64_t b_stride;
  const float* bias;
  float* c;
  int64_t c_stride;
  int64_t depth;
  size_t last_lanes;  // of the last vector
  bool accumulate;
};

template <int kRows, int kVectors, bool kWhole>
void multiply_tiles(const Strip& strip, int64_t first_row, int64_t tiles) {
  const auto [a_row, a_column] = strip.a_strides;
  const int64_t b_stride = strip.b_stride, c_stride = strip.c_stride;
  const size_t last_lanes = strip.last_lanes;
  const auto load = [&](const float* row, int j) TRAINRT_INLINE {
    return kWhole || j + 1 < kVectors ? hn::LoadU(df, row + j * kLanes)
                                      : hn::LoadN(df, row + j * kLanes, last_lanes);
  };
  for (int64_t row = first_row; row < first_row + tiles * kRows; row += kRows) {
    Vec sums[kRows][kVectors];
    unrolled<kVectors>([&](auto j) TRAINRT_INLINE {
      const Vec bias = strip.bias ? load(strip.bias, j) : splat(0);
      unrolled<kRows>([&](auto i) TRAINRT_INLINE { sums[i][j] = bias; });
    });
    const float *a = strip.a + row * a_row, *b = strip.b;
    for (int64_t k = strip.depth; k > 0; --k, a += a_column, b += b_stride) {
      Vec b_row[kVectors];
      unrolled<kVectors>([&](auto j) TRAINRT_INLINE { b_row[j] = load(b, j); });
      unrolled<kRows>([&](auto i) TRAINRT_INLINE {
        const Vec factor = splat(a[i * a_row]);
        unrolled<kVectors>(
            [&](auto j) TRAINRT_INLINE { sums[i][j] = hn::MulAdd(factor, b_row[j], sums[i][j]); });
      });
    }
    float* const c = strip.c + row * c_stride;
    if (strip.accumulate) {
      unrolled<kRows * kVectors>([&](auto n) TRAINRT_INLINE {
        sums[n / kVectors][n % kVectors] += load(c + n / kVectors * c_stride, n % kVectors);
      });
    }
    unrolled<kRows * kVectors>([&](auto n) TRAINRT_INLINE {
      constexpr int i = decltype(n)::value / kVectors, j = decltype(n)::value % kVectors;
      float* to = c + i * c_stride + j * kLanes;
      kWhole || j + 1 < kVectors ? hn::StoreU(sums[i][j], df, to)
                                 : hn::StoreN(sums[i][j], df, to, last_lanes);
    });
  }
}

template <int kVectors, bool kWhole>
void multiply_strip(const Strip& strip, int64_t rows) {
  constexpr int kMostRows = 2 * kVectors <= kTileVectors ? kNarrowTileRows : kTileRows;
  static constexpr auto kByHeight = []<int... kLess>(std::integer_sequence<int, kLess...>) {
    return std::array{&multiply_tiles<kLess + 1, kVectors, kWhole>...};
  }(std::make_integer_sequence<int, kMostRows>());
  // Tiles of nearly equal heights, since a low last one would wait on its own sums.
  const int64_t tiles = ceil_div(rows, kMostRows), height = rows / tiles, higher = rows % tiles;
  if (higher) kByHeight[height](strip, 0, higher);
  kByHeight[height - 1](strip, higher * (height + 1), tiles - higher);
}

void multiply(Strip strip, int64_t rows, int64_t columns) {
  const int64_t vectors = ceil_div(columns, kLanes);
  strip.last_lanes = columns - (vectors - 1) * kLanes;
  unrolled<kTileVectors>([&](auto less) TRAINRT_INLINE {
    constexpr int kVectors = decltype(less)::value + 1;
    if (vectors != kVectors) return;
    strip.last_lanes == kLanes ? multiply_strip<kVectors, true>(strip, rows)
                               : multiply_strip<kVectors, false>(strip, rows);
  });
}

// Copies part of B, whose rows or columns are dense, into one panel.
void fill_panel(const float* b, MatrixStrides strides, int64_t k, int64_t n, float* panel) {
  if (strides.column != 1 && n > 1) return transpose(b, strides.column, n, k, panel, kPanelColumns);
  for (int64_t row = 0; row < k; ++row, b += strides.row, panel += kPanelColumns) {
    for_each_vector(n, [&](auto at) TRAINRT_INLINE { at.store(at.load(b), panel); });
  }
}

bool needs_packing(const GemmShape& shape) {
  return !shape.packed_b && shape.b.column != 1 && shape.n > 1;
}

void multiply_panels(const GemmShape& shape, const float* a, const float* b, const float* bias,
                     float* c, float* scratch, PanelOrder order = PanelOrder::kFirstToLast) {
  if (shape.m == 0) return;
  const bool packs = needs_packing(shape);
  const auto multiply_part = [&](int64_t first, int64_t k) {
    const int64_t depth = std::min(kDepth, shape.k - k);
    const int64_t width = std::min(kPanelColumns, shape.n - first);
    const float* panel = shape.packed_b
                             ? b + first * round_up(shape.k, kPanelRows) + k * kPanelColumns
                             : b + k * shape.b.row + first * shape.b.column;
    if (packs) fill_panel(std::exchange(panel, scratch), shape.b, depth, width, scratch);
    for (int64_t column = 0; column < width; column += kTileVectors * kLanes) {
      multiply({.a = a + k * shape.a.column,
                .a_strides = shape.a,
                .b = panel + column,
                .b_stride = shape.packed_b || packs ? kPanelColumns : shape.b.row,
                .bias = shape.bias && k == 0 ? bias + first + column : nullptr,
                .c = c + first + column,
                .c_stride = shape.c.row,
                .depth = depth,
                .last_lanes = 0,
                .accumulate = shape.accumulate || k > 0},
               shape.m, std::min(kTileVectors * kLanes, width - column));
    }
  };
  // B is read as it lies in memory. An empty sum has one slice too, which writes its zeros.
  const int64_t panels = ceil_div(shape.n, kPanelColumns), depth = std::max<int64_t>(shape.k, 1);
  if (shape.packed_b) {
    for (int64_t i = 0; i < panels; ++i) {
      const int64_t panel = order == PanelOrder::kLastToFirst ? panels - 1 - i : i;
      for (int64_t k = 0; k < depth; k += kDepth) multiply_part(panel * kPanelColumns, k);
    }
    return;
  }
  for (int64_t k = 0; k < depth; k += kDepth) {
    for (int64_t panel = 0; panel < panels; ++panel) multiply_part(panel * kPanelColumns, k);
  }
}

// Adds the bias and, if the product accumulates, the row's old value. Either pointer may be null.
HWY_INLINE void finish_row(const GemmShape& shape, const float* product, const float* bias,
                           int64_t count, float* row) {
  for_each_vector(count, [&](auto at) TRAINRT_INLINE {
    const auto term = [&](const float* from)
                          TRAINRT_INLINE { return from ? at.load(from) : splat(0); };
    at.store(term(product) + term(bias) + term(shape.accumulate ? row : nullptr), row);
  });
}

// Whether to compute the transpose, C' = B' A', which puts the rows of A in the lanes.
bool is_better_transposed(const GemmShape& shape) {
  const int64_t m = shape.m, n = shape.n, k = shape.k;
  if (shape.packed_b || k < 2 * kLanes) return false;
  // A narrow result leaves lanes idle, as in the weight gradient of a layer with few inputs.
  if (shape.a.row == 1) return n < kLanes && m >= kPanelColumns;
  // For a small batch, transposing A and C is less work than transposing the weights. An element
  // takes about as long as a vector's multiply-add.
  const int64_t idle_lanes = round_up(m, kLanes) - m;
  return needs_packing(shape) && shape.a.column == 1 && m <= kPanelColumns &&
         idle_lanes * k * n + kLanes * m * (k + n) < kLanes * k * n * 3 / 4;
}

// Its scratch holds a tile of C', the same upright, and a panel of A'.
constexpr int64_t kTurnedRows = 96, kTurnedTile = kTurnedRows * kPanelColumns;

void multiply_transposed(const GemmShape& shape, const float* a, const float* b, const float* bias,
                         float* c, float* scratch) {
  float *const tile = scratch, *const upright = tile + kTurnedTile,
               *const panel = upright + kTurnedTile;
  const bool packs = shape.a.row != 1, adds = shape.bias || shape.accumulate;
  for (int64_t row = 0; row < shape.m; row += kPanelColumns) {
    const int64_t rows = std::min(kPanelColumns, shape.m - row), lanes = round_up(rows, kLanes);
    if (packs) transpose(a + row * shape.a.row, shape.a.row, rows, shape.k, panel, lanes);
    for (int64_t column = 0; column < shape.n; column += kTurnedRows) {
      const int64_t columns = std::min(kTurnedRows, shape.n - column);
      float* const to = c + row * shape.c.row + column;
      multiply_panels({.m = columns,
                       .n = rows,
                       .k = shape.k,
                       .a = {shape.b.column, shape.b.row},
                       .b = {packs ? lanes : shape.a.column, 1},
                       .c = {lanes, 1}},
                      b + column * shape.b.column, packs ? panel : a + row, nullptr, tile, nullptr);
      transpose(tile, lanes, columns, rows, adds ? upright : to, adds ? columns : shape.c.row);
      for (int64_t i = 0; adds && i < rows; ++i) {
        finish_row(shape, upright + i * columns, shape.bias ? bias + column : nullptr, columns,
                   to + i * shape.c.row);
      }
    }
  }
}

// With a few rows or columns, as in a batch of one or a regression head, panels would cost more to
// fill than to use, or leave lanes idle. If both operands are dense along k, the lanes run along
// it.
constexpr int kFewVectors = kTileVectors == 4 ? 4 : 3;
constexpr int kDotsAtOnce = 4;

bool is_better_as_dots(const GemmShape& shape) {
  return !shape.packed_b && shape.a.column == 1 && shape.b.row == 1 && shape.k >= 2 * kLanes &&
         std::min(shape.m, shape.n) <= kFewVectors;
}

// The rows of A or the columns of B, and where their products go.
struct Vectors {
  const float* first;
  int64_t count, stride, c_stride;
};

// Adds the dot products of all the few vectors with kMany of the others to C.
template <int kFew, int kMany>
void add_dots(const Vectors& few, const Vectors& many, int64_t start, Range depth, float* c) {
  const float *left = few.first + depth.begin,
              *right = many.first + start * many.stride + depth.begin;
  Vec sums[kFew * kMany];
  unrolled<kFew * kMany>([&](auto n) TRAINRT_INLINE { sums[n] = splat(0); });
  for_each_vector(depth.size(), [&](auto at) TRAINRT_INLINE {
    unrolled<kFew * kMany>([&](auto n) TRAINRT_INLINE {
      sums[n] = hn::MulAdd(at.load(left + n % kFew * few.stride),
                           at.load(right + n / kFew * many.stride), sums[n]);
    });
  });
  unrolled<kFew * kMany>([&](auto n) TRAINRT_INLINE {
    c[n % kFew * few.c_stride + (start + n / kFew) * many.c_stride] += hn::ReduceSum(df, sums[n]);
  });
}

void multiply_as_dots(const GemmShape& shape, const float* a, const float* b, const float* bias,
                      float* c) {
  for (int64_t row = 0; row < shape.m; ++row) {
    finish_row(shape, nullptr, shape.bias ? bias : nullptr, shape.n, c + row * shape.c.row);
  }
  Vectors few{a, shape.m, shape.a.row, shape.c.row}, many{b, shape.n, shape.b.column, 1};
  if (few.count > many.count) std::swap(few, many);
  unrolled<kFewVectors>([&](auto less) TRAINRT_INLINE {
    constexpr int kFew = decltype(less)::value + 1;
    for (int64_t k = 0; few.count == kFew && k < shape.k; k += kDepth * kLanes) {
      const Range depth{k, std::min(k + kDepth * kLanes, shape.k)};
      int64_t start = 0;
      for (; start + kDotsAtOnce <= many.count; start += kDotsAtOnce)
        add_dots<kFew, kDotsAtOnce>(few, many, start, depth, c);
      for (; start < many.count; ++start) add_dots<kFew, 1>(few, many, start, depth, c);
    }
  });
}

}  // namespace

int64_t scratch_for_target(const GemmShape& shape) {
  if (is_better_as_dots(shape)) return 0;
  if (is_better_transposed(shape))
    return 2 * kTurnedTile + (shape.a.row == 1 ? 0 : shape.k * round_up(shape.m, kLanes));
  return needs_packing(shape) ? std::min(shape.k, kDepth) * kPanelColumns : 0;
}

void gemm_for_target(const GemmShape& shape, const float* a, const float* b, const float* bias,
                     float* c, float* scratch, PanelOrder order) {
  if (is_better_as_dots(shape)) return multiply_as_dots(shape, a, b, bias, c);
  is_better_transposed(shape) ? multiply_transposed(shape, a, b, bias, c, scratch)
                              : multiply_panels(shape, a, b, bias, c, scratch, order);
}

void pack_for_target(const float* b, MatrixStrides strides, int64_t k, int64_t n, float* panels) {
  const int64_t panel_size = round_up(k, kPanelRows) * kPanelColumns;
  for (int64_t first = 0; first < n; first += kPanelColumns, panels += panel_size) {
    const int64_t width = std::min(kPanelColumns, n - first);
    // Only the padding is zeroed: another thread's call may be reading these same panels.
    for (int64_t row = 0; width < kPanelColumns && row < k; ++row) {
      std::fill_n(panels + row * kPanelColumns + width, kPanelColumns - width, 0.0f);
    }
    std::fill(panels + k * kPanelColumns, panels + panel_size, 0.0f);
    fill_panel(b + first * strides.column, strides, k, width, panels);
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(scratch_for_target);
HWY_EXPORT(gemm_for_target);
HWY_EXPORT(pack_for_target);

int64_t small_gemm_scratch(const GemmShape& shape) {
  return HWY_DYNAMIC_DISPATCH(scratch_for_target)(shape);
}

void small_gemm(const GemmShape& shape, const float* a, const float* b, const float* bias, float* c,
                float* scratch, PanelOrder order) {
  HWY_DYNAMIC_DISPATCH(gemm_for_target)(shape, a, b, bias, c, scratch, order);
}

void pack_panels(const float* b, MatrixStrides strides, int64_t k, int64_t n, float* panels) {
  HWY_DYNAMIC_DISPATCH(pack_for_target)(b, strides, k, n, panels);
}

}  // namespace trainrt
#endif
