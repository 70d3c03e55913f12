#include "fused/planar/products.hpp"

#include <hwy/cache_control.h>

#include <algorithm>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/planar/products.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using planar::IndexedProduct, planar::Planes, planar::Products, planar::Term;

// A tile's sums stay in registers, beside one vector for each of its columns and one more.
constexpr int kTileOutputs = 6;
constexpr int kTileVectors = HWY_ARCH_X86 && HWY_TARGET > HWY_AVX3 ? 2 : 4;
// Few outputs need more columns, for enough independent sums to hide the latency.
constexpr int tile_columns(int outputs) { return kTileVectors * (outputs <= 2 ? 2 : 1); }
static_assert(planar::kPositionGranule % (tile_columns(1) * kLanes) == 0);

template <int kOutputs>
HWY_NOINLINE void sum_tile_over_terms(const Products& products, int64_t first, const float* bias,
                                      bool rectifies, std::span<const float> upcoming) {
  constexpr int kVectors = tile_columns(kOutputs);
  const int64_t filter_stride = products.filter_stride;
  const float* filters = products.filters + first * filter_stride;
  const Planes outputs = products.outputs.from(first);
  const int64_t each = std::ssize(upcoming) * kVectors * kLanes / products.positions;
  const float* ahead = upcoming.data();
  for (int64_t p = 0; p < products.positions; p += kVectors * kLanes, ahead += each) {
    for (int64_t i = 0; i < each; i += kLineFloats) hwy::Prefetch(ahead + i);
    Vec sums[kOutputs][kVectors];
    unrolled<kOutputs>([&](auto k) TRAINRT_INLINE {
      const Vec start = splat(bias ? bias[first + k] : 0);
      unrolled<kVectors>([&](auto j) TRAINRT_INLINE { sums[k][j] = start; });
    });
    for (const Term& term : products.terms) {
      const float *source = products.source + p + term.source, *taps = filters + term.other;
      Vec pixels[kVectors];
      unrolled<kVectors>([&](auto j)
                             TRAINRT_INLINE { pixels[j] = hn::LoadU(df, source + j * kLanes); });
      unrolled<kOutputs>([&](auto k) TRAINRT_INLINE {
        const Vec tap = splat(taps[k * filter_stride]);
        unrolled<kVectors>(
            [&](auto j) TRAINRT_INLINE { sums[k][j] = hn::MulAdd(tap, pixels[j], sums[k][j]); });
      });
    }
    unrolled<kOutputs>([&](auto k) TRAINRT_INLINE {
      unrolled<kVectors>([&](auto j) TRAINRT_INLINE {
        hn::StoreU(rectifies ? relu(sums[k][j]) : sums[k][j], df,
                   outputs.from(k).data + p + j * kLanes);
      });
    });
  }
}

// totals[i] = the sum of the lanes of vectors[i]. Each round adds neighbouring lanes, and so puts
// two vectors into one. `totals` has room for whole vectors.
template <int kCount, int kLanesEach = kLanes>
HWY_INLINE void sum_lanes(const Vec (&vectors)[kCount], float* totals) {
  if constexpr (kLanesEach == 1) {
    unrolled<kCount>([&](auto i)
                         TRAINRT_INLINE { hn::StoreU(vectors[i], df, totals + i * kLanes); });
  } else {
    Vec halved[(kCount + 1) / 2];
    unrolled<(kCount + 1) / 2>([&](auto i) TRAINRT_INLINE {
      const Vec lower = vectors[2 * i], upper = vectors[std::min(2 * i + 1, kCount - 1)];
      halved[i] = hn::ConcatEven(df, upper, lower) + hn::ConcatOdd(df, upper, lower);
    });
    sum_lanes<(kCount + 1) / 2, kLanesEach / 2>(halved, totals);
  }
}

template <int kOutputs, int kTerms>
HWY_INLINE void sum_terms_over_positions(const Products& products, int64_t first,
                                         const Term* terms) {
  const Planes outputs = products.outputs.from(first);
  Vec sums[kOutputs * kTerms];
  unrolled<kOutputs * kTerms>([&](auto i) TRAINRT_INLINE { sums[i] = splat(0); });
  for (int64_t p = 0; p < products.positions; p += kLanes) {
    Vec pixels[kTerms];
    unrolled<kTerms>([&](auto j) TRAINRT_INLINE {
      pixels[j] = hn::LoadU(df, products.source + terms[j].source + p);
    });
    unrolled<kOutputs>([&](auto k) TRAINRT_INLINE {
      const Vec output = hn::LoadU(df, outputs.from(k).data + p);
      unrolled<kTerms>([&](auto j) TRAINRT_INLINE {
        sums[k * kTerms + j] = hn::MulAdd(output, pixels[j], sums[k * kTerms + j]);
      });
    });
  }
  float totals[round_up(kOutputs * kTerms, kLanes)];
  sum_lanes(sums, totals);
  for (int k = 0; k < kOutputs; ++k) {
    float* filter = products.filters + (first + k) * products.filter_stride;
    for (int j = 0; j < kTerms; ++j) filter[terms[j].other] += totals[k * kTerms + j];
  }
}

// Takes kTerms terms at a time, and what is left over in ever smaller tiles.
template <int kOutputs, int kTerms = tile_columns(kOutputs)>
HWY_NOINLINE void sum_tile_over_positions(const Products& products, int64_t first,
                                          std::span<const Term> terms) {
  for (; terms.size() >= kTerms; terms = terms.subspan(kTerms)) {
    sum_terms_over_positions<kOutputs, kTerms>(products, first, terms.data());
  }
  if constexpr (kTerms > 1) sum_tile_over_positions<kOutputs, kTerms / 2>(products, first, terms);
}

// Calls body(first, count), with `count` a constant, for tiles of nearly equal sizes.
template <int kLargest, class Body>
HWY_INLINE void for_each_tile(int64_t total, const Body& body) {
  for (int64_t first = 0, tiles = ceil_div(total, kLargest); tiles > 0; --tiles) {
    const int64_t count = ceil_div(total - first, tiles);
    unrolled<kLargest>([&](auto less) TRAINRT_INLINE {
      if (count == less + 1) body(first, std::integral_constant<int, less + 1>());
    });
    first += count;
  }
}

// Some vectors of channels, of which `last` places the last.
template <int kVectors, class At>
HWY_NOINLINE void multiply_strip(const IndexedProduct& product, At last) {
  constexpr int kRows = kVectors < kTileVectors ? 8 : kTileOutputs;
  constexpr int64_t kBeforeLast = (kVectors - 1) * kLanes;
  const auto at = [&](auto j) TRAINRT_INLINE {
    if constexpr (j + 1 < kVectors || std::is_same_v<At, WholeVector>) {
      return WholeVector{j * kLanes};
    } else {
      return PartVector{kBeforeLast, last.lanes};
    }
  };
  const auto for_each_sum = [&](const auto& body) TRAINRT_INLINE {
    unrolled<kRows>([&](auto i) TRAINRT_INLINE {
      unrolled<kVectors>([&](auto j) TRAINRT_INLINE { body(i, j); });
    });
  };
  const int64_t column = last.index - kBeforeLast,
                next_product = std::ssize(product.rows) * product.width;
  const float *b = product.b + column, *bias = product.bias ? product.bias + column : nullptr;
  float* const c = product.c + column;
  for (size_t first = 0; first < product.rows.size(); first += kRows) {
    // A short last tile repeats its last row, and stores the same sums there more than once.
    const Term* rows = &product.rows[first];
    Term padded[kRows];
    if (const size_t left = product.rows.size() - first; left < kRows) {
      std::fill(std::copy_n(rows, left, padded), padded + kRows, product.rows.back());
      rows = padded;
    }
    const float* pixels[kRows];
    unrolled<kRows>([&](auto i) TRAINRT_INLINE { pixels[i] = product.source + rows[i].source; });
    Vec sums[kRows][kVectors];
    for_each_sum([&](auto i, auto j)
                     TRAINRT_INLINE { sums[i][j] = bias ? at(j).load(bias) : splat(0); });
    for (const Term& term : product.terms) {
      Vec factors[kVectors];
      unrolled<kVectors>([&](auto j) TRAINRT_INLINE { factors[j] = at(j).load(b + term.other); });
      for_each_sum([&](auto i, auto j) TRAINRT_INLINE {
        sums[i][j] = hn::MulAdd(splat(pixels[i][term.source]), factors[j], sums[i][j]);
      });
    }
    if (product.accumulate) {
      for_each_sum([&](auto i, auto j)
                       TRAINRT_INLINE { sums[i][j] += at(j).load(c + rows[i].other); });
    }
    if (product.rectifies) {
      for_each_sum([&](auto i, auto j) TRAINRT_INLINE { sums[i][j] = relu(sums[i][j]); });
    }
    unrolled<kRows>([&](auto i) TRAINRT_INLINE {
      float* const to = c + rows[i].other;
      unrolled<kVectors>([&](auto j) TRAINRT_INLINE {
        hwy::Prefetch(to + j * kLanes + next_product);
        at(j).store(sums[i][j], to);
      });
    });
  }
}

}  // namespace

void multiply_for_target(const IndexedProduct& product) {
  for_each_tile<kTileVectors>(ceil_div(product.width, kLanes), [&](int64_t first,
                                                                   auto count) TRAINRT_INLINE {
    const int64_t last = (first + count - 1) * kLanes, lanes = product.width - last;
    lanes >= kLanes ? multiply_strip<count>(product, WholeVector{last})
                    : multiply_strip<count>(product, PartVector{last, static_cast<size_t>(lanes)});
  });
}

void sum_over_terms_for_target(const Products& products, const float* bias, bool rectifies,
                               std::span<const float> upcoming) {
  const int64_t share = std::ssize(upcoming) / products.output_count;
  for_each_tile<kTileOutputs>(products.output_count, [&](int64_t first, auto count) TRAINRT_INLINE {
    sum_tile_over_terms<count>(products, first, bias, rectifies,
                               upcoming.subspan(first * share, count * share));
  });
}

void sum_over_positions_for_target(const Products& products) {
  for_each_tile<kTileOutputs>(products.output_count, [&](int64_t first, auto count) TRAINRT_INLINE {
    sum_tile_over_positions<count>(products, first, products.terms);
  });
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(multiply_for_target);
HWY_EXPORT(sum_over_terms_for_target);
HWY_EXPORT(sum_over_positions_for_target);

void planar::multiply(const IndexedProduct& product) {
  HWY_DYNAMIC_DISPATCH(multiply_for_target)(product);
}

void planar::sum_over_terms(const Products& products, const float* bias, bool rectifies,
                            std::span<const float> upcoming) {
  HWY_DYNAMIC_DISPATCH(sum_over_terms_for_target)(products, bias, rectifies, upcoming);
}

void planar::sum_over_positions(const Products& products) {
  HWY_DYNAMIC_DISPATCH(sum_over_positions_for_target)(products);
}

}  // namespace trainrt
#endif
