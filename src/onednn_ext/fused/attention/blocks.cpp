#include "fused/attention/blocks.hpp"

#include <algorithm>

#include "runtime/kernel.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/attention/blocks.cpp"
#include <hwy/foreach_target.h>

#include "fused/transpose-inl.hpp"
#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

using attention::Matrix;
using attention::Normaliser;
using attention::Scores;

void copy(Matrix from, int64_t rows, int64_t columns, float factor, Matrix to) {
  for (int64_t row = 0; row < rows; ++row) {
    for_each_vector(columns, [&](auto at) TRAINRT_INLINE {
      at.store(at.load(from.row(row)) * splat(factor), to.row(row));
    });
  }
}

void transpose_block(Matrix from, int64_t rows, int64_t columns, Matrix to) {
  transpose(from.data, from.stride, rows, columns, to.data, to.stride);
}

// Rows of scores are worked on in whole vectors.
HWY_INLINE int64_t padded_columns(const Scores& scores) { return round_up(scores.columns, kLanes); }

// Adds the masks to the scores, and hides the padding and what lies past the diagonal.
HWY_INLINE void apply_masks(const Scores& scores) {
  const int64_t padded = padded_columns(scores);
  for (size_t i = 0; i < scores.masks.size(); ++i) {
    const bool is_boolean = scores.is_boolean[i];
    for (int64_t row = 0; scores.masks[i].data && row < scores.rows; ++row) {
      float *const values = scores.values.row(row), *const mask = scores.masks[i].row(row);
      for_each_vector(scores.columns, [&](auto at) TRAINRT_INLINE {
        Vec term = at.load(mask);
        if (is_boolean) term = hn::IfThenElseZero(term == splat(0), splat(-kInfinity));
        at.store(at.load(values) + term, values);
      });
    }
  }
  for (int64_t row = 0; row < scores.rows; ++row) {
    const int64_t seen = std::clamp<int64_t>(row + scores.diagonal + 1, 0, scores.columns);
    if (seen == padded) break;
    float* const hidden = scores.values.row(row) + seen;
    for_each_vector(padded - seen,
                    [&](auto at) TRAINRT_INLINE { at.store(splat(-kInfinity), hidden); });
  }
}

HWY_INLINE float survivor_scale(float probability) {
  return probability < 1 ? 1 / (1 - probability) : 0;
}

// A row whose scores are all hidden gets weights of zero.
HWY_INLINE Vec finite_shift(Vec largest) {
  return hn::IfThenZeroElse(largest == splat(-kInfinity), largest);
}

void exponentiate(const Scores& block, Normaliser* running, Matrix outputs, int64_t width) {
  apply_masks(block);
  const Scores scores = block;
  const int64_t padded = padded_columns(scores);
  // A vector's worth of rows at a time, so that their reductions overlap.
  for (int64_t first = 0; first < scores.rows; first += kLanes) {
    const int64_t count = std::min(kLanes, scores.rows - first);
    float before[kLanes] = {}, shifts[kLanes] = {}, shrink[kLanes];
    for (int64_t i = 0; i < count; ++i) {
      const float* values = scores.values.row(first + i);
      Vec largest = splat(before[i] = running[first + i].shift);
      for (int64_t at = 0; at < padded; at += kLanes) {
        largest = hn::Max(largest, hn::LoadU(df, values + at));
      }
      running[first + i].shift = shifts[i] = hn::ReduceMax(df, largest);
    }
    const Vec shift_of_each = finite_shift(hn::LoadU(df, shifts));
    hn::StoreU(shift_of_each, df, shifts);
    hn::StoreU(Decay(hn::LoadU(df, before) - shift_of_each).exp(), df, shrink);

    for (int64_t i = 0, row = first; i < count; ++i, ++row) {
      float* const values = scores.values.row(row);
      const Vec shift = splat(shifts[i]);
      Vec sum = splat(0);
      for (int64_t at = 0; at < padded; at += kLanes) {
        Vec weight = Decay(hn::LoadU(df, values + at) - shift).exp();
        sum += weight;
        if (scores.uniform.data) {
          const Vec uniform = hn::LoadU(df, scores.uniform.row(row) + at);
          weight = hn::IfThenZeroElse(uniform < splat(scores.probability), weight);
        }
        hn::StoreU(weight, df, values + at);
      }
      if (running[row].factor != 0 && shrink[i] != 1) {
        copy(outputs.from(row), 1, width, shrink[i], outputs.from(row));
      }
      running[row].factor = running[row].factor * shrink[i] + hn::ReduceSum(df, sum);
    }
  }
}

void normalise(Matrix outputs, int64_t rows, int64_t width, float probability, Normaliser* running,
               Matrix to) {
  const float scale = survivor_scale(probability);
  for (int64_t row = 0; row < rows; ++row) {
    const auto [largest, sum] = running[row];
    running[row] = sum == 0 ? Normaliser{0, 0} : Normaliser{largest, 1 / sum};
    copy(outputs.from(row), 1, width, scale * running[row].factor, to.from(row));
  }
}

void row_dots(Matrix a, Matrix b, int64_t rows, int64_t width, float* dots) {
  for (int64_t row = 0; row < rows; ++row) {
    Vec sum = splat(0);
    for_each_vector(width, [&](auto at) TRAINRT_INLINE {
      sum = hn::MulAdd(at.load(a.row(row)), at.load(b.row(row)), sum);
    });
    dots[row] = hn::ReduceSum(df, sum);
  }
}

void differentiate(const Scores& block, const Normaliser* normalisers, const float* dots,
                   Matrix gradients) {
  apply_masks(block);
  const Scores scores = block;
  const int64_t padded = padded_columns(scores);
  const Vec scale = splat(survivor_scale(scores.probability));
  for (int64_t row = 0; row < scores.rows; ++row) {
    float* const values = scores.values.row(row);
    const Vec shift = splat(normalisers[row].shift), factor = splat(normalisers[row].factor);
    const Vec dot = splat(gradients.data ? dots[row] : 0);
    for (int64_t at = 0; at < padded; at += kLanes) {
      const Vec weight = factor * Decay(hn::LoadU(df, values + at) - shift).exp();
      Vec kept = scale;
      if (scores.uniform.data) {
        const Vec uniform = hn::LoadU(df, scores.uniform.row(row) + at);
        kept = hn::IfThenZeroElse(uniform < splat(scores.probability), scale);
      }
      hn::StoreU(weight * kept, df, values + at);
      if (!gradients.data) continue;
      float* const gradient = gradients.row(row) + at;
      hn::StoreU(weight * hn::MulSub(hn::LoadU(df, gradient), kept, dot), df, gradient);
    }
  }
}

}  // namespace

const attention::BlockRoutines* attention_routines() {
  static constexpr attention::BlockRoutines routines{copy,      transpose_block, exponentiate,
                                                     normalise, row_dots,        differentiate};
  return &routines;
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(attention_routines);

const attention::BlockRoutines& attention::block_routines() {
  return *HWY_DYNAMIC_DISPATCH(attention_routines)();
}

}  // namespace trainrt
#endif
