// oneDNN's reduction primitive: the sum, maximum or minimum of each row of x[rows, width].
#include "primitives/stock_kernel.hpp"

namespace trainrt {
namespace {

using Algorithm = dnnl::algorithm;

Algorithm find_algorithm(const Spec& spec) {
  static const std::map<std::string, Algorithm> algorithms = {{"sum", Algorithm::reduction_sum},
                                                              {"max", Algorithm::reduction_max},
                                                              {"min", Algorithm::reduction_min}};
  return chosen(spec, "function", algorithms);
}

class Reduction final : public StockKernel {
  enum { kX, kResult };

 public:
  explicit Reduction(const Spec& spec) : StockKernel(spec), algorithm_(find_algorithm(spec)) {
    const Dims& shape = common_shape(spec, {kX});
    require(shape.size() == 2 && spec.dense(kResult).size() == shape[0], "reduction shapes");
    rows_ = shape[0];
    width_ = shape[1];
    wrap({dnnl::reduction::primitive_desc(engine(), algorithm_, dense_desc(shape),
                                          dense_desc({rows_, 1}), 0, 0, default_attributes()),
          {DNNL_ARG_SRC, DNNL_ARG_DST}});
  }

  void run(const Frame& frame) override {
    const float* x = frame.at(kX);
    float* result = frame.at(kResult);
    call_({x, result}, scratchpad_.in(frame));
    if (algorithm_ == Algorithm::reduction_sum) return;
    // The search starts from the last finite number, so it misses a row that is all beyond it.
    const float start = algorithm_ == Algorithm::reduction_max ? kFinite.low : kFinite.high;
    for (int64_t row = 0; row < rows_; ++row) {
      const float* first = x + row * width_;
      if (result[row] == start && !std::count(first, first + width_, start)) result[row] = *first;
    }
    kNumbers.for_each_outside(x, rows_ * width_, [&](int64_t i) { result[i / width_] = kNaN; });
  }

 private:
  Algorithm algorithm_;
  int64_t rows_, width_;
};

const bool registered = register_stock<Reduction>("onednn_reduction");

}  // namespace
}  // namespace trainrt
