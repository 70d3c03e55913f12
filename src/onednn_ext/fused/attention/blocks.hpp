// The vector passes of attention, each over one block that fits the cache.
#pragma once

#include <array>
#include <cstdint>

namespace trainrt::attention {

struct Matrix {
  float* data = nullptr;
  int64_t stride = 0;
  float* row(int64_t index) const { return data + index * stride; }
  Matrix from(int64_t first_row, int64_t first_column = 0) const {
    return {row(first_row) + first_column, stride};
  }
};

// Some queries' scores for some keys, and what applies to them. An absent matrix is null.
struct Scores {
  Matrix values;  // with room to pad each row to whole vectors
  int64_t rows, columns;
  int64_t diagonal;  // row i sees the columns up to i + diagonal
  std::array<Matrix, 2> masks{};
  std::array<bool, 2> is_boolean{};  // 0 hides a score; any other mask is added to it
  Matrix uniform{};                  // a weight is dropped where this is below the probability
  float probability = 0;
};

// What turns a query's scores into weights. Kept apart, since their sum in the logarithm would
// round the second away behind a large finite mask.
struct Normaliser {
  float shift;
  float factor;
};

struct BlockRoutines {
  // to = factor * from, for `rows` by `columns` elements of `from`.
  void (*copy)(Matrix from, int64_t rows, int64_t columns, float factor, Matrix to);
  void (*transpose)(Matrix from, int64_t rows, int64_t columns, Matrix to);
  // Replaces scores by weights that are not yet normalised. `running` holds each row's largest
  // score and sum so far; where the largest grows, that row of `outputs` shrinks to match.
  void (*exponentiate)(const Scores& scores, Normaliser* running, Matrix outputs, int64_t width);
  // Normalises the outputs into `to`, and turns `running` into the final normalisers.
  void (*normalise)(Matrix outputs, int64_t rows, int64_t width, float probability,
                    Normaliser* running, Matrix to);
  void (*row_dots)(Matrix a, Matrix b, int64_t rows, int64_t width, float* dots);
  // Replaces scores by weights after dropout and, if given, the weights' gradients by the scores'.
  // `dots` holds each output's product with its gradient.
  void (*differentiate)(const Scores& scores, const Normaliser* normalisers, const float* dots,
                        Matrix gradients);
};

const BlockRoutines& block_routines();

}  // namespace trainrt::attention
