// The "attention" kernel: softmax(scale * Q K' + masks) V, with a running softmax over blocks of
// keys. For training it also writes each query's normaliser.
#include <cstring>
#include <limits>

#include "fused/attention/heads.hpp"

namespace trainrt::attention {
namespace {

enum { kOutput = kOwnOperands, kNormalisers };

class Forward final : public HeadsKernel {
 public:
  explicit Forward(const Spec& spec)
      : HeadsKernel(spec, 1),
        values_(reserve(keys_ * value_width_)),
        scaled_queries_(reserve(kQueryBlock * width_)),
        outputs_(reserve(kQueryBlock * value_width_)) {
    require_shape(kOutput, queries_, value_width_);
    require_shape(kNormalisers, queries_, 2);
  }

  void run(const Frame& frame) override {
    for (int64_t head = own_heads_.begin; head < own_heads_.end; ++head) run_head(frame, head, {});
    for (int64_t head = shared_heads_.begin; head < shared_heads_.end; ++head) {
      run_head(frame, head, share_);
    }
  }

 private:
  void run_head(const Frame& frame, int64_t head, Share share) {
    const Range all_keys{0, visible_keys({0, queries_})};
    for_each_block(all_keys.end, kKeyBlock, {}, [&](Range keys) {
      fill_panel(matrix(frame, kKey, head), keys, width_, key_panels_.in(frame));
    });
    const Matrix values =
        stage(matrix(frame, kValue, head), all_keys, value_width_, 1, values_.in(frame));
    for_each_block(queries_, kQueryBlock, share,
                   [&](Range queries) { run_queries(frame, head, queries, values); });
  }

  void run_queries(const Frame& frame, int64_t head, Range queries, Matrix values) {
    const Matrix scaled = stage(matrix(frame, kQuery, head), queries, width_, *frame.at(kScale),
                                scaled_queries_.in(frame));
    const Matrix outputs{outputs_.in(frame), value_width_};
    if (keys_ == 0) std::fill_n(outputs.data, queries.size() * value_width_, 0.0f);
    std::array<Normaliser, kQueryBlock> running;
    running.fill({-std::numeric_limits<float>::infinity(), 0});

    for_each_block(visible_keys(queries), kKeyBlock, {}, [&](Range keys) {
      const Scores scores = score(frame, head, queries, keys, scaled);
      routines_.exponentiate(scores, running.data(), outputs, value_width_);
      multiply(queries.size(), value_width_, keys.size(), scores.values, values.from(keys.begin),
               outputs, keys.begin > 0);
    });
    routines_.normalise(outputs, queries.size(), value_width_, probability(frame), running.data(),
                        matrix(frame, kOutput, head).from(queries.begin));
    if (const Matrix saved = matrix(frame, kNormalisers, head); saved.data) {
      std::memcpy(saved.row(queries.begin), running.data(), queries.size() * sizeof(Normaliser));
    }
  }

  ScratchPiece<float> values_, scaled_queries_, outputs_;
};

const bool registered = register_kernel<Forward>("attention", Sharing::kDivides);

}  // namespace
}  // namespace trainrt::attention
