// oneDNN's binary primitive, on a[outer, channels, inner] and b[channels].
#include "primitives/stock_kernel.hpp"

namespace trainrt {
namespace {

dnnl::algorithm find_algorithm(const Spec& spec) {
  static const std::map<std::string, dnnl::algorithm> algorithms = {
      {"add", dnnl::algorithm::binary_add},
      {"sub", dnnl::algorithm::binary_sub},
      {"mul", dnnl::algorithm::binary_mul},
      {"div", dnnl::algorithm::binary_div}};
  return chosen(spec, "function", algorithms);
}

class Binary final : public StockKernel {
  enum { kA, kB, kResult };

 public:
  explicit Binary(const Spec& spec) : StockKernel(spec) {
    Dims whole = common_shape(spec, {kA, kResult});
    const int64_t size = spec[kA].size(), channels = spec.dense(kB).size();
    require(whole.size() == 3 && whole[1] == channels, "binary shapes");
    // Axes of extent 1 would make the primitive take short rows, or no threads.
    Dims part{1, channels, 1};
    if (channels == 1 || channels == size) {
      whole = {size};
      part = {channels};
    } else if (whole[2] == 1) {
      whole.pop_back();
      part.pop_back();
    }
    wrap({dnnl::binary::primitive_desc(engine(), find_algorithm(spec), dense_desc(whole),
                                       dense_desc(part), dense_desc(whole), default_attributes()),
          {DNNL_ARG_SRC_0, DNNL_ARG_SRC_1, DNNL_ARG_DST}});
  }

  void run(const Frame& frame) override {
    call_({frame.at(kA), frame.at(kB), frame.at(kResult)}, scratchpad_.in(frame));
  }
};

const bool registered = register_stock<Binary>("onednn_binary");

}  // namespace
}  // namespace trainrt
