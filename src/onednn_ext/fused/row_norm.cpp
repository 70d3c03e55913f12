// The "row_norm" and "row_norm_backward" kernels: layer and RMS normalisation of dense rows.
// Without `centred`, the mean is taken to be zero, and the variance is the mean square.
#include <algorithm>

#include "fused/conditioning.hpp"
#include "fused/instructions.hpp"

#ifndef TRAINRT_FUSED_ROW_NORM_ONCE
#define TRAINRT_FUSED_ROW_NORM_ONCE
namespace trainrt {

// What is absent is null.
struct RowNormArguments {
  const float *x, *weight;
  float *means, *variances;
  int64_t rows, width;
  float epsilon;
  bool centred;
};

}  // namespace trainrt
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/row_norm.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

// Rows are taken in blocks: their reductions overlap, and a block stays in cache between passes.
constexpr int64_t kBlockRows = 8;

template <class Term>
HWY_INLINE float mean_of(int64_t width, const Term& term) {
  return static_cast<float>(sum_of(width, term) / width);
}

HWY_INLINE float compute_mean_deviation(const float* x, int64_t width, float origin) {
  return mean_of(width, [&](auto at) TRAINRT_INLINE { return at.load(x) - splat(origin); });
}

// For an ill-conditioned row. Its mean is `mean + residual`, exactly so if the row is constant.
struct PreciseMoments {
  float mean, residual, variance;
};

HWY_NOINLINE PreciseMoments compute_precise_moments(const float* x, int64_t width) {
  const float mean = x[0] + compute_mean_deviation(x, width, x[0]);
  const float residual = compute_mean_deviation(x, width, mean);
  return {mean, residual, mean_of(width, [&](auto at) TRAINRT_INLINE {
            const Vec deviation = at.load(x) - splat(mean) - splat(residual);
            return deviation * deviation;
          })};
}

}  // namespace

void normalise_rows(RowNormArguments in, Range rows, const float* bias, float* y) {
  const int64_t width = in.width;
  for (int64_t first = rows.begin; first < rows.end; first += kBlockRows) {
    const int64_t count = std::min(kBlockRows, rows.end - first);
    float means[kBlockRows] = {}, residuals[kBlockRows] = {}, factors[kBlockRows];
    for (int64_t i = 0; in.centred && i < count; ++i) {
      const float* x = in.x + (first + i) * width;
      means[i] = mean_of(width, [&](auto at) TRAINRT_INLINE { return at.load(x); });
    }
    for (int64_t i = 0; i < count; ++i) {
      const float* x = in.x + (first + i) * width;
      float variance = mean_of(width, [&](auto at) TRAINRT_INLINE {
        const Vec deviation = at.load(x) - splat(means[i]);
        return deviation * deviation;
      });
      if (in.centred && width > 0 && is_ill_conditioned(means[i], variance)) [[unlikely]] {
        const PreciseMoments precise = compute_precise_moments(x, width);
        means[i] = precise.mean;
        residuals[i] = precise.residual;
        variance = precise.variance;
      }
      factors[i] = 1 / std::sqrt(variance + in.epsilon);
      if (in.means) in.means[first + i] = means[i];
      if (in.variances) in.variances[first + i] = variance;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t start = (first + i) * width;
      const Vec mean = splat(means[i]), factor = splat(factors[i]);
      const Vec correction = splat(residuals[i] * factors[i]);
      for_each_vector(width, [&](auto at) TRAINRT_INLINE {
        Vec result = hn::MulSub(at.load(in.x + start) - mean, factor, correction);
        if (in.weight) result *= at.load(in.weight);
        at.store(bias ? result + at.load(bias) : result, y + start);
      });
    }
  }
}

// The data gradient of `rows`, and the weight and bias gradients of `columns`.
void row_norm_gradients(RowNormArguments in, Range rows, Range columns, const float* g, float* dx,
                        float* dweight, float* dbias) {
  const int64_t width = in.width;
  for (float* sums : {dweight, dbias}) {
    if (sums) std::fill(sums + columns.begin, sums + columns.end, 0.0f);
  }
  if (!dweight && !dbias) columns = {};
  const Range visited = columns.size() ? Range{0, in.rows} : rows;
  for (int64_t first = visited.begin; first < visited.end; first += kBlockRows) {
    const int64_t count = std::min(kBlockRows, visited.end - first);
    float means[kBlockRows], factors[kBlockRows], offsets[kBlockRows], slopes[kBlockRows];
    float corrections[kBlockRows] = {};  // for the rounding error of an ill-conditioned mean
    for (int64_t i = 0; i < count; ++i) {
      means[i] = in.means ? in.means[first + i] : 0;
      factors[i] = 1 / std::sqrt(in.variances[first + i] + in.epsilon);
      if (in.means && is_ill_conditioned(means[i], in.variances[first + i])) [[unlikely]] {
        const float* x = in.x + (first + i) * width;
        corrections[i] = compute_mean_deviation(x, width, means[i]) * factors[i];
      }
    }
    const auto normalised = [&](auto at, int64_t i) TRAINRT_INLINE {
      return hn::MulSub(at.load(in.x + (first + i) * width) - splat(means[i]), splat(factors[i]),
                        splat(corrections[i]));
    };
    const auto weighted = [&](auto at, int64_t i) TRAINRT_INLINE {
      const Vec gradient = at.load(g + (first + i) * width);
      return in.weight ? gradient * at.load(in.weight) : gradient;
    };

    const Range mine{std::max(rows.begin - first, int64_t{0}),
                     dx ? std::min(rows.end - first, count) : 0};
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      slopes[i] = mean_of(
          width, [&](auto at) TRAINRT_INLINE { return weighted(at, i) * normalised(at, i); });
      offsets[i] =
          in.centred ? mean_of(width, [&](auto at) TRAINRT_INLINE { return weighted(at, i); }) : 0;
    }
    for (int64_t i = mine.begin; i < mine.end; ++i) {
      const Vec offset = splat(offsets[i]), slope = splat(slopes[i]), factor = splat(factors[i]);
      for_each_vector(width, [&](auto at) TRAINRT_INLINE {
        at.store(factor * hn::NegMulAdd(slope, normalised(at, i), weighted(at, i) - offset),
                 dx + (first + i) * width);
      });
    }
    for_each_vector(columns.size(), [&](auto at) TRAINRT_INLINE {
      at.index += columns.begin;
      Vec weight_sum = splat(0), bias_sum = splat(0);
      for (int64_t i = 0; i < count; ++i) {
        const Vec gradient = at.load(g + (first + i) * width);
        weight_sum = hn::MulAdd(gradient, normalised(at, i), weight_sum);
        bias_sum += gradient;
      }
      if (dweight) at.store(at.load(dweight) + weight_sum, dweight);
      if (dbias) at.store(at.load(dbias) + bias_sum, dbias);
    });
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {
namespace {

HWY_EXPORT(normalise_rows);
HWY_EXPORT(row_norm_gradients);

class RowKernel : public Kernel {
 public:
  std::string implementation() const override { return "row_norm:" + vector_target(); }

 protected:
  // `sizes` says for each operand whether it has the size of the [m]atrix, of one [r]ow, or of one
  // [c]olumn.
  RowKernel(const Spec& spec, std::string_view sizes)
      : epsilon_(spec.get<double>("epsilon")), centred_(spec.get("centred")) {
    require(spec.dense(0).shape.size() == 2, "row_norm takes a matrix");
    rows_ = spec[0].shape[0];
    width_ = spec[0].shape[1];
    for (size_t i = 0; i < sizes.size(); ++i) {
      const int64_t size = (sizes[i] == 'r' ? 1 : rows_) * (sizes[i] == 'c' ? 1 : width_);
      require(!spec[i] || spec.dense(i).size() == size, "row_norm shapes");
    }
    my_rows_ = spec.share.of(rows_);
    my_columns_ = spec.share.of(width_, kLineFloats);
  }

  RowNormArguments arguments(const Frame& frame, size_t means) const {
    return {frame.at(0), frame.at(1), frame.at(means), frame.at(means + 1),
            rows_,       width_,      epsilon_,        centred_};
  }

  float epsilon_;
  bool centred_;
  int64_t rows_, width_;
  Range my_rows_, my_columns_;
};

class RowNorm final : public RowKernel {
  enum { kX, kWeight, kBias, kY, kMeans, kVariances };

 public:
  explicit RowNorm(const Spec& spec) : RowKernel(spec, "mrrmcc") {}

  void run(const Frame& frame) override {
    HWY_DYNAMIC_DISPATCH(normalise_rows)
    (arguments(frame, kMeans), my_rows_, frame.at(kBias), frame.at(kY));
  }
};

class RowNormBackward final : public RowKernel {
  enum { kX, kWeight, kMeans, kVariances, kGradient, kXGradient, kWeightGradient, kBiasGradient };

 public:
  explicit RowNormBackward(const Spec& spec) : RowKernel(spec, "mrccmmrr") {}

  void run(const Frame& frame) override {
    HWY_DYNAMIC_DISPATCH(row_norm_gradients)
    (arguments(frame, kMeans), my_rows_, my_columns_, frame.at(kGradient), frame.at(kXGradient),
     frame.at(kWeightGradient), frame.at(kBiasGradient));
  }
};

const bool registered = register_kernel<RowNorm>("row_norm", Sharing::kDivides) &&
                        register_kernel<RowNormBackward>("row_norm_backward", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
#endif
