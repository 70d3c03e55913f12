// The "attention_backward" kernel. It computes each block's weights again from the normalisers,
// and only the products that the gradients present need.
#include "fused/attention/heads.hpp"
#include "fused/rows.hpp"

namespace trainrt::attention {
namespace {

enum {
  kOutput = kOwnOperands,
  kNormalisers,
  kOutputGradient,
  kQueryGradient,
  kKeyGradient,
  kValueGradient,
  kScoreGradient,  // for a float mask; with one row, the sum over the queries
};

// A shared head takes two sweeps, and seven products instead of five.
constexpr double kSharingCost = 1.5;

// The blocks that a pass over one head visits, and the gradients that it sums.
struct Sweep {
  Share query_blocks{}, key_blocks{};
  bool queries = false, keys = false, values = false, masks = false;
  bool through_softmax() const { return queries || keys || masks; }
};

class Backward final : public HeadsKernel {
 public:
  explicit Backward(const Spec& spec)
      : HeadsKernel(spec, kSharingCost),
        all_{.queries = spec[kQueryGradient].present,
             .keys = spec[kKeyGradient].present,
             .values = spec[kValueGradient].present,
             .masks = spec[kScoreGradient].present},
        value_panels_(reserve_panels(all_.through_softmax() * value_width_)),
        scaled_keys_(reserve(all_.queries * keys_ * width_)),
        score_gradients_(reserve(kQueryBlock * kKeyStride)),
        scaled_queries_(reserve(kQueryBlock * width_)),
        output_gradients_(reserve(kQueryBlock * value_width_)) {
    require(spec[kOutput] || !all_.through_softmax(), "attention's gradient needs its output");
    require_shape(kOutput, queries_, value_width_);
    require_shape(kNormalisers, queries_, 2);
    require_shape(kOutputGradient, queries_, value_width_);
    require_shape(kQueryGradient, queries_, width_);
    require_shape(kKeyGradient, keys_, width_);
    require_shape(kValueGradient, keys_, value_width_);
    mask_rows_ = all_.masks && spec[kScoreGradient].shape.end()[-2] == 1 ? 1 : queries_;
    require_shape(kScoreGradient, mask_rows_, keys_);
    const auto scratch_for = [](int64_t width) {
      return small_gemm_scratch(transposed_product({0, kQueryBlock}, {0, kKeyBlock}, width, width));
    };
    gemm_scratch_ = reserve(std::max(scratch_for(width_), scratch_for(value_width_)));
  }

  void run(const Frame& frame) override {
    for (int64_t head = own_heads_.begin; head < own_heads_.end; ++head) {
      run_head(frame, head, all_);
    }
    // Each thread sums the gradients of its own queries, then of its own keys, so none waits.
    Sweep by_keys = all_;
    by_keys.key_blocks = share_;
    by_keys.queries = false;
    for (int64_t head = shared_heads_.begin; head < shared_heads_.end; ++head) {
      if (all_.queries) run_head(frame, head, {.query_blocks = share_, .queries = true});
      if (all_.keys || all_.values || all_.masks) run_head(frame, head, by_keys);
    }
  }

 private:
  void run_head(const Frame& frame, int64_t head, const Sweep& sweep) {
    for_each_block(keys_, kKeyBlock, sweep.key_blocks,
                   [&](Range keys) { begin_keys(frame, head, keys, sweep); });
    for_each_block(queries_, kQueryBlock, sweep.query_blocks,
                   [&](Range queries) { run_queries(frame, head, queries, sweep); });
  }

  void begin_keys(const Frame& frame, int64_t head, Range keys, const Sweep& sweep) {
    const Matrix key = matrix(frame, kKey, head);
    fill_panel(key, keys, width_, key_panels_.in(frame));
    if (sweep.through_softmax()) {
      fill_panel(matrix(frame, kValue, head), keys, value_width_, value_panels_.in(frame));
    }
    if (sweep.queries) {
      stage(key, keys, width_, *frame.at(kScale), scaled_keys_.in(frame) + keys.begin * width_);
    }
    if (sweep.masks) {
      clear(matrix(frame, kScoreGradient, head).from(0, keys.begin), {0, mask_rows_}, keys.size());
    }
    // The first block of queries overwrites the gradients of the keys that it sees.
    const int64_t seen = queries_ ? visible_keys({0, std::min(queries_, kQueryBlock)}) : 0;
    const Range unseen{std::max(seen, keys.begin), keys.end};
    if (sweep.keys) clear(matrix(frame, kKeyGradient, head), unseen, width_);
    if (sweep.values) clear(matrix(frame, kValueGradient, head), unseen, value_width_);
  }

  void run_queries(const Frame& frame, int64_t head, Range queries, const Sweep& sweep) {
    const auto from = [&](size_t operand, Range rows) {
      return matrix(frame, operand, head).from(rows.begin);
    };
    const int64_t rows = queries.size();
    const Matrix scaled = stage(matrix(frame, kQuery, head), queries, width_, *frame.at(kScale),
                                scaled_queries_.in(frame));
    const Matrix gradient = stage(matrix(frame, kOutputGradient, head), queries, value_width_, 1,
                                  output_gradients_.in(frame));
    const auto* normalisers = reinterpret_cast<const Normaliser*>(from(kNormalisers, queries).data);
    Matrix score_gradients;
    std::array<float, kQueryBlock> dots;
    if (sweep.through_softmax()) {
      score_gradients = {score_gradients_.in(frame), kKeyStride};
      routines_.row_dots(gradient, from(kOutput, queries), rows, value_width_, dots.data());
    }
    if (sweep.queries && keys_ == 0) clear(matrix(frame, kQueryGradient, head), queries, width_);

    for_each_block(visible_keys(queries), kKeyBlock, sweep.key_blocks, [&](Range keys) {
      const Scores scores = score(frame, head, queries, keys, scaled);
      if (sweep.through_softmax()) {
        multiply(rows, keys.size(), value_width_, gradient,
                 panel(value_panels_.in(frame), value_width_, keys), score_gradients);
      }
      routines_.differentiate(scores, normalisers, dots.data(), score_gradients);
      if (sweep.values) {
        sum_over_queries(frame, queries, keys, scores.values, gradient, from(kValueGradient, keys));
      }
      if (sweep.keys) {
        sum_over_queries(frame, queries, keys, score_gradients, scaled, from(kKeyGradient, keys));
      }
      if (sweep.queries) {
        multiply(rows, width_, keys.size(), score_gradients,
                 Matrix{scaled_keys_.in(frame), width_}.from(keys.begin),
                 from(kQueryGradient, queries), keys.begin > 0);
      }
      if (sweep.masks) add_to_masks(frame, head, queries, keys, score_gradients);
    });
  }

  // sums[keys, width] += the transpose of block[queries, keys], times staged[queries, width].
  void sum_over_queries(const Frame& frame, Range queries, Range keys, Matrix block, Matrix staged,
                        Matrix sums) const {
    small_gemm(transposed_product(queries, keys, staged.stride, sums.stride), block.data,
               staged.data, nullptr, sums.data, gemm_scratch_.in(frame));
  }

  static GemmShape transposed_product(Range queries, Range keys, int64_t width, int64_t stride) {
    return {.m = keys.size(),
            .n = width,
            .k = queries.size(),
            .a = {1, kKeyStride},
            .b = {width},
            .c = {stride},
            .accumulate = queries.begin > 0};
  }

  void add_to_masks(const Frame& frame, int64_t head, Range queries, Range keys, Matrix block) {
    const Matrix sums = matrix(frame, kScoreGradient, head).from(0, keys.begin);
    for (int64_t row = 0; row < queries.size(); ++row) {
      add_rows(block.row(row), 1, keys.size(), sums.row(mask_rows_ == 1 ? 0 : queries.begin + row));
    }
  }

  static void clear(Matrix matrix, Range rows, int64_t columns) {
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      std::fill_n(matrix.row(row), columns, 0.0f);
    }
  }

  Sweep all_;
  int64_t mask_rows_;
  ScratchPiece<float> gemm_scratch_;
  ScratchPiece<float> value_panels_, scaled_keys_;  // for all of a head's keys
  ScratchPiece<float> score_gradients_, scaled_queries_, output_gradients_;  // for one block
};

const bool registered = register_kernel<Backward>("attention_backward", Sharing::kDivides);

}  // namespace
}  // namespace trainrt::attention
