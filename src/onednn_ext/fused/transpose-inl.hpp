// Transposes a matrix of floats: by squares of vectors, or, if its rows are at most half a vector
// long, with several rows in each vector.
#if defined(TRAINRT_FUSED_TRANSPOSE_INL) == defined(HWY_TARGET_TOGGLE)
#ifdef TRAINRT_FUSED_TRANSPOSE_INL
#undef TRAINRT_FUSED_TRANSPOSE_INL
#else
#define TRAINRT_FUSED_TRANSPOSE_INL
#endif

#include <algorithm>
#include <array>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {

inline constexpr int64_t kNarrowRow = kLanes / 2;

// log2(kCount) perfect shuffles turn kCount columns into kLanes rows.
template <int kCount>
HWY_INLINE void columns_to_rows(Vec (&vectors)[kCount]) {
  unrolled<hwy::CeilLog2(kCount)>([&](auto) TRAINRT_INLINE {
    Vec shuffled[kCount];
    unrolled<kCount / 2>([&](auto i) TRAINRT_INLINE {
      shuffled[2 * i] = hn::InterleaveWholeLower(df, vectors[i], vectors[i + kCount / 2]);
      shuffled[2 * i + 1] = hn::InterleaveWholeUpper(df, vectors[i], vectors[i + kCount / 2]);
    });
    unrolled<kCount>([&](auto i) TRAINRT_INLINE { vectors[i] = shuffled[i]; });
  });
}

template <int kCount>
HWY_INLINE void rows_to_columns(Vec (&vectors)[kCount]) {
  unrolled<hwy::CeilLog2(kCount)>([&](auto) TRAINRT_INLINE {
    Vec shuffled[kCount];
    unrolled<kCount / 2>([&](auto i) TRAINRT_INLINE {
      shuffled[i] = hn::ConcatEven(df, vectors[2 * i + 1], vectors[2 * i]);
      shuffled[i + kCount / 2] = hn::ConcatOdd(df, vectors[2 * i + 1], vectors[2 * i]);
    });
    unrolled<kCount>([&](auto i) TRAINRT_INLINE { vectors[i] = shuffled[i]; });
  });
}

// Lanes that hold rows `from` apart, rearranged so that the rows lie `to` apart.
constexpr std::array<int32_t, kLanes> respaced_lanes(int from, int to) {
  std::array<int32_t, kLanes> lanes{};
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = (lane / to * from + lane % to) % kLanes;
  return lanes;
}

// Shuffles need a power of two, so narrow rows are padded to one while they are in registers.
template <int kPadded, bool kPad>
HWY_INLINE Vec respace(Vec rows, int64_t width) {
  static constexpr auto kByWidth = [] {
    std::array<std::array<int32_t, kLanes>, kPadded> table{};
    for (int n = 1; n < kPadded; ++n) {
      table[n] = kPad ? respaced_lanes(n, kPadded) : respaced_lanes(kPadded, n);
    }
    return table;
  }();
  if (kPadded <= 2 || width == kPadded) return rows;
  const auto lanes = hn::LoadU(hn::RebindToSigned<Floats>(), kByWidth[width].data());
  return hn::TableLookupLanes(rows, hn::IndicesFromVec(df, lanes));
}

// Calls body(width rounded up to a power of two), as a constant.
template <class Body>
HWY_INLINE void with_padded_width(int64_t width, const Body& body) {
  unrolled<hwy::CeilLog2(kNarrowRow) + 1>([&](auto power) TRAINRT_INLINE {
    constexpr int kPadded = 1 << power;
    if (width > kPadded / 2 && width <= kPadded) body(std::integral_constant<int, kPadded>());
  });
}

// Of an array of `count` floats. Lanes past its end read as zeros, and are not written.
HWY_INLINE Vec load_within(const float* from, int64_t index, int64_t count) {
  if (index + kLanes <= count) return hn::LoadU(df, from + index);
  return index < count ? hn::LoadN(df, from + index, count - index) : splat(0);
}

HWY_INLINE void store_within(Vec value, float* to, int64_t index, int64_t count) {
  if (index + kLanes <= count) return hn::StoreU(value, df, to + index);
  if (index < count) hn::StoreN(value, df, to + index, count - index);
}

// Rows that follow each other without gaps. The last one may be cut short.
struct DenseRows {
  int64_t rows, width, floats;
};

// to[j * to_stride + i] = from[i * width + j], for j < columns.
template <int kPadded>
HWY_INLINE void deinterleave(const float* from, DenseRows shape, int64_t columns, float* to,
                             int64_t to_stride) {
  for_each_vector(shape.rows, [&](auto at) TRAINRT_INLINE {
    Vec vectors[kPadded];
    unrolled<kPadded>([&](auto i) TRAINRT_INLINE {
      const int64_t first = (at.index + i * kLanes / kPadded) * shape.width;
      vectors[i] = respace<kPadded, true>(load_within(from, first, shape.floats), shape.width);
    });
    rows_to_columns(vectors);
    unrolled<kPadded>([&](auto j) TRAINRT_INLINE {
      if (j < columns) at.store(vectors[j], to + j * to_stride);
    });
  });
}

// to[i * width + j] = from[j * from_stride + i]
template <int kPadded>
HWY_INLINE void interleave(const float* from, int64_t from_stride, DenseRows shape, float* to) {
  for_each_vector(shape.rows, [&](auto at) TRAINRT_INLINE {
    Vec vectors[kPadded];
    unrolled<kPadded>([&](auto j) TRAINRT_INLINE {
      vectors[j] = j < shape.width ? at.load(from + j * from_stride) : splat(0);
    });
    columns_to_rows(vectors);
    // Each store overwrites the unused lanes of the one before.
    unrolled<kPadded>([&](auto i) TRAINRT_INLINE {
      const int64_t first = (at.index + i * kLanes / kPadded) * shape.width;
      store_within(respace<kPadded, false>(vectors[i], shape.width), to, first, shape.floats);
    });
  });
}

template <bool kWhole>
HWY_INLINE void transpose_square(const float* from, int64_t from_stride, int64_t rows,
                                 int64_t columns, float* to, int64_t to_stride) {
  Vec square[kLanes];
  unrolled<kLanes>([&](auto i) TRAINRT_INLINE {
    const float* row = from + i * from_stride;
    square[i] = kWhole ? hn::LoadU(df, row) : i < rows ? hn::LoadN(df, row, columns) : splat(0);
  });
  columns_to_rows(square);
  unrolled<kLanes>([&](auto i) TRAINRT_INLINE {
    if (kWhole) return hn::StoreU(square[i], df, to + i * to_stride);
    if (i < columns) hn::StoreN(square[i], df, to + i * to_stride, rows);
  });
}

// to[j * to_stride + i] = from[i * from_stride + j], for i < rows and j < columns.
HWY_NOINLINE inline void transpose(const float* from, int64_t from_stride, int64_t rows,
                                   int64_t columns, float* to, int64_t to_stride) {
  if (to_stride == rows && rows <= kNarrowRow) {
    return with_padded_width(rows, [&](auto padded) TRAINRT_INLINE {
      interleave<padded>(from, from_stride, {columns, rows, columns * rows}, to);
    });
  }
  if (from_stride == columns && columns <= kNarrowRow) {
    return with_padded_width(columns, [&](auto padded) TRAINRT_INLINE {
      deinterleave<padded>(from, {rows, columns, rows * columns}, columns, to, to_stride);
    });
  }
  for (int64_t i = 0; i < rows; i += kLanes) {
    for (int64_t j = 0; j < columns; j += kLanes) {
      const int64_t height = std::min(kLanes, rows - i), width = std::min(kLanes, columns - j);
      const float* source = from + i * from_stride + j;
      float* target = to + j * to_stride + i;
      (height == kLanes && width == kLanes)
          ? transpose_square<true>(source, from_stride, height, width, target, to_stride)
          : transpose_square<false>(source, from_stride, height, width, target, to_stride);
    }
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
