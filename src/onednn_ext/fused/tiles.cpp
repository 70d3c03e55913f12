#include "fused/tiles.hpp"

#include <algorithm>
#include <type_traits>

#include "fused/row_copy.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/tiles.cpp"
#include <hwy/foreach_target.h>

#include "fused/transpose-inl.hpp"
#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

// Registers hold bfloat16 values already rounded, so narrowing one only drops zeros.
template <class To, class From>
HWY_INLINE To convert(From value) {
  if constexpr (std::is_same_v<From, uint16_t>) {
    return hwy::BitCastScalar<float>(static_cast<uint32_t>(value) << 16);
  } else if constexpr (std::is_same_v<To, uint16_t>) {
    return static_cast<uint16_t>(hwy::BitCastScalar<uint32_t>(value) >> 16);
  } else if constexpr (sizeof(From) == 1 || sizeof(To) == 1) {
    return value != 0;
  } else {
    return static_cast<To>(value);
  }
}

template <class To, class From>
HWY_INLINE void copy_row(const From* from, int64_t from_stride, To* HWY_RESTRICT to,
                         int64_t to_stride, int64_t count) {
  if constexpr (std::is_same_v<From, float> && std::is_same_v<To, float>) {
    if (to_stride == 1 && from_stride == 1) {
      return for_each_vector(count, [&](auto at) TRAINRT_INLINE { at.store(at.load(from), to); });
    }
    if (to_stride == 1 && from_stride == 0) {
      return for_each_vector(count, [&](auto at) TRAINRT_INLINE { at.store(splat(*from), to); });
    }
  }
  if (from_stride == 1 && to_stride == 1) {
    for (int64_t i = 0; i < count; ++i) to[i] = convert<To>(from[i]);
  } else if (from_stride == 0 && to_stride == 1) {
    std::fill_n(to, count, convert<To>(*from));
  } else {
    for (int64_t i = 0; i < count; ++i) to[i * to_stride] = convert<To>(from[i * from_stride]);
  }
}

template <class T>
struct Strided {
  T* data;
  int64_t row_stride, column_stride;
};

template <class To, class From>
HWY_INLINE void copy_rows(Strided<const From> from, Strided<To> to, Range rows, int64_t columns) {
  const int64_t bytes = columns * sizeof(To);
  // Two overlapping copies cost less than a masked one, whose speed also depends on the addresses.
  if (std::is_same_v<From, To> && from.column_stride == 1 && to.column_stride == 1 && bytes >= 4 &&
      bytes < kCacheLine) {
    return with_row_copy(bytes, [=](auto, auto copy) {
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        copy(reinterpret_cast<const std::byte*>(from.data + row * from.row_stride),
             reinterpret_cast<std::byte*>(to.data + row * to.row_stride));
      }
    });
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    copy_row(from.data + row * from.row_stride, from.column_stride, to.data + row * to.row_stride,
             to.column_stride, columns);
  }
}

HWY_INLINE bool is_transposed(const Tile& tile) {
  return tile.row_stride == 1 && tile.column_stride > 1 && tile.rows > 1;
}

// Moves as many short rows at once as one vector spans, both in the tensor and in the register.
template <class T>
class ShortRows {
  using Tag = hn::ScalableTag<T>;
  using Index = hwy::MakeSigned<T>;
  static constexpr Tag d{};
  static constexpr int64_t kSize = hn::MaxLanes(d);

 public:
  explicit ShortRows(const Tile& tile) : tile_(tile) {
    if (tile.rows < kSize || 2 * tile.columns > kSize) return;
    const int64_t row_span = (tile.columns - 1) * tile.column_stride + 1;
    while ((group_ + 1) * tile.columns <= kSize && group_ * tile.row_stride + row_span <= kSize) {
      span_ = group_++ * tile.row_stride + row_span;
    }
  }

  // Each returns the number of rows that it has moved.
  int64_t load(const T* from, T* to) const {
    if (group_ < 2) return 0;
    Index sources[kSize] = {};
    for_each_lane([&](int64_t dense, int64_t strided) { sources[dense] = strided; });
    const auto order = hn::SetTableIndices(d, sources);
    const int64_t span = span_, count = group_ * tile_.columns;
    return for_each_group([&](int64_t dense, int64_t strided) TRAINRT_INLINE {
      const auto rows = hn::LoadN(d, from + strided, span);
      hn::StoreN(hn::TableLookupLanes(rows, order), d, to + dense, count);
    });
  }

  int64_t store(const T* from, T* to) const {
    if (group_ < 2) return 0;
    Index sources[kSize] = {};
    T used[kSize] = {};
    for_each_lane([&](int64_t dense, int64_t strided) {
      sources[strided] = dense;
      used[strided] = 1;
    });
    const auto order = hn::SetTableIndices(d, sources);
    const auto mask = hn::LoadU(d, used) != hn::Zero(d);
    const int64_t count = group_ * tile_.columns;
    return for_each_group([&](int64_t dense, int64_t strided) TRAINRT_INLINE {
      const auto rows = hn::LoadN(d, from + dense, count);
      hn::BlendedStore(hn::TableLookupLanes(rows, order), mask, d, to + strided);
    });
  }

 private:
  // These two call body(position in the register, position in the tensor).
  HWY_INLINE void for_each_lane(const auto& body) const {
    for (int64_t row = 0; row < group_; ++row) {
      for (int64_t i = 0; i < tile_.columns; ++i) {
        body(row * tile_.columns + i, row * tile_.row_stride + i * tile_.column_stride);
      }
    }
  }

  HWY_INLINE int64_t for_each_group(const auto& body) const {
    const int64_t group = group_, rows = tile_.rows, columns = tile_.columns;
    const int64_t row_stride = tile_.row_stride;
    int64_t row = 0;
    for (; row + group <= rows; row += group) body(row * columns, row * row_stride);
    return row;
  }

  Tile tile_;
  int64_t group_ = 0;  // rows to a vector
  int64_t span_ = 0;   // from their first element in the tensor to their last
};

// As one long row if its elements follow each other evenly, unless a few of them fit a vector.
HWY_INLINE Tile shaped_for_copy(const Tile& whole) {
  const Tile tile = flattened(whole);
  const bool is_spaced = tile.rows == 1 && tile.column_stride > 1;
  const bool is_close = 4 * tile.column_stride <= kLanes && tile.columns >= 4 * kLanes;
  return is_spaced && is_close ? Tile{tile.columns, 1, tile.column_stride, 0, tile.start} : tile;
}

template <class Stored, class Register>
void load(const void* tensor, const Tile& whole, void* register_) {
  constexpr bool kSameType = std::is_same_v<Stored, Register>;
  const Tile tile = kSameType ? shaped_for_copy(whole) : flattened(whole);
  const auto* from = static_cast<const Stored*>(tensor) + tile.start;
  auto* to = static_cast<Register*>(register_);
  int64_t row = 0;
  if constexpr (std::is_same_v<Stored, float>) {
    if (is_transposed(tile)) {
      return transpose(from, tile.column_stride, tile.columns, tile.rows, to, tile.columns);
    }
  }
  if constexpr (kSameType) row = ShortRows<Stored>(tile).load(from, to);
  copy_rows<Register, Stored>({from, tile.row_stride, tile.column_stride}, {to, tile.columns, 1},
                              {row, tile.rows}, tile.columns);
}

template <class Stored, class Register>
void store(const void* register_, const Tile& whole, void* tensor) {
  constexpr bool kSameType = std::is_same_v<Stored, Register>;
  const Tile tile = kSameType ? shaped_for_copy(whole) : flattened(whole);
  const auto* from = static_cast<const Register*>(register_);
  auto* to = static_cast<Stored*>(tensor) + tile.start;
  int64_t row = 0;
  if constexpr (std::is_same_v<Stored, float>) {
    if (is_transposed(tile)) {
      return transpose(from, tile.columns, tile.rows, tile.columns, to, tile.column_stride);
    }
  }
  if constexpr (kSameType) row = ShortRows<Stored>(tile).store(from, to);
  copy_rows<Stored, Register>({from, tile.columns, 1}, {to, tile.row_stride, tile.column_stride},
                              {row, tile.rows}, tile.columns);
}

void load_iota(const void*, const Tile& tile, void* to) {
  auto* out = static_cast<int64_t*>(to);
  const auto [rows, columns, row_stride, column_stride, start] = tile;
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t i = 0; i < columns; ++i) *out++ = start + row * row_stride + i * column_stride;
  }
}

// SplitMix64's finaliser.
HWY_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// MurmurHash3's finaliser.
template <class D, class V>
HWY_INLINE V mix32(D d, V x) {
  x = (x ^ hn::ShiftRight<16>(x)) * hn::Set(d, 0x85ebca6bu);
  x = (x ^ hn::ShiftRight<13>(x)) * hn::Set(d, 0xc2b2ae35u);
  return x ^ hn::ShiftRight<16>(x);
}

// Each number in [0, 1) is a hash of the generator's state (step, seed) and its own position, so
// it is the same however the tensor is cut up, and however often it is computed.
void load_uniform(const void* generator, const Tile& whole, void* to) {
  const Tile tile = flattened(whole);
  const auto* state = static_cast<const uint64_t*>(generator);
  const uint64_t step_key = mix64(mix64(state[1] + 0x9e3779b97f4a7c15) + state[0]);
  const hn::RebindToUnsigned<Floats> du;
  const auto stride = static_cast<uint32_t>(tile.column_stride);
  const auto lanes = hn::Iota(du, 0) * hn::Set(du, stride);
  for (int64_t row = 0; row < tile.rows; ++row) {
    const auto first = static_cast<uint64_t>(tile.start + row * tile.row_stride);
    const uint64_t key = mix64(step_key + (first >> 32));
    const auto start = static_cast<uint32_t>(first + key);
    const auto second_key = hn::Set(du, static_cast<uint32_t>(key >> 32));
    for_each_vector(tile.columns, [&](auto at) TRAINRT_INLINE {
      const auto position = lanes + hn::Set(du, start + static_cast<uint32_t>(at.index) * stride);
      const auto hash = mix32(du, mix32(du, position) ^ second_key);
      const auto top = hn::BitCast(hn::RebindToSigned<Floats>(), hn::ShiftRight<8>(hash));
      at.store(hn::ConvertTo(df, top) * splat(0x1p-24f),
               static_cast<float*>(to) + row * tile.columns);
    });
  }
}

}  // namespace

TileLoad load_for_target(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return &load<float, float>;
    case DType::kBFloat16:
      return &load<uint16_t, float>;
    case DType::kBool:
      return &load<uint8_t, float>;
    case DType::kFloat64:
      return &load<double, float>;
    case DType::kInt64:
      return &load<int64_t, int64_t>;
    case DType::kIota:
      return &load_iota;
    default:
      return &load_uniform;
  }
}

TileStore store_for_target(DType dtype) {
  if (dtype == DType::kBFloat16) return &store<uint16_t, float>;
  if (dtype == DType::kBool) return &store<uint8_t, float>;
  if (dtype == DType::kInt64) return &store<int64_t, int64_t>;
  require(dtype == DType::kFloat32, "a loop cannot write this type");
  return &store<float, float>;
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(load_for_target);
HWY_EXPORT(store_for_target);

TileLoad find_tile_load(DType dtype) { return HWY_DYNAMIC_DISPATCH(load_for_target)(dtype); }

TileStore find_tile_store(DType dtype) { return HWY_DYNAMIC_DISPATCH(store_for_target)(dtype); }

}  // namespace trainrt
#endif
