// The base of the kernels that wrap one oneDNN primitive, which brings its own threads.
#pragma once

#include <algorithm>
#include <map>

#include "primitives/primitive.hpp"
#include "primitives/unusual.hpp"

namespace trainrt {

class StockKernel : public Kernel {
 public:
  explicit StockKernel(const Spec& spec) : kind_(spec.kind) {}

  std::string implementation() const override { return kind_ + ":" + call_.implementation(); }

 protected:
  static dnnl::prop_kind propagation(const Spec& spec) {
    return spec.get("training") ? dnnl::prop_kind::forward_training
                                : dnnl::prop_kind::forward_inference;
  }

  // Checks that the operands are dense float32, not empty and of one shape, which it returns.
  static const Dims& common_shape(const Spec& spec, std::initializer_list<size_t> operands) {
    const Operand& first = spec.dense(*operands.begin());
    for (const size_t operand : operands) {
      require(first.size() > 0 && spec.dense(operand).shape == first.shape,
              spec.kind + " takes operands of one shape, not empty");
    }
    return first.shape;
  }

  // For a result that the primitive cannot skip: the operand, or `unwanted` if that is absent.
  static float* or_scratch(const Frame& frame, size_t operand, ScratchPiece<float> unwanted) {
    return frame.at(operand) ? frame.at(operand) : unwanted.in(frame);
  }

  // Sets the primitive. It shares its scratchpad with the helpers, since they run in turn.
  void wrap(Call call, std::initializer_list<int64_t> helper_scratch_bytes = {0}) {
    call_ = std::move(call);
    scratchpad_ =
        reserve<std::byte>(std::max(call_.scratch_bytes(), std::max(helper_scratch_bytes)));
  }

  Call call_;
  ScratchPiece<std::byte> scratchpad_;

 private:
  std::string kind_;
};

// The one of `choices` that an attribute names.
template <class T>
const T& chosen(const Spec& spec, const std::string& attribute,
                const std::map<std::string, T>& choices) {
  const auto found = choices.find(spec.get<std::string>(attribute));
  require(found != choices.end(), spec.kind + " has no such " + attribute);
  return found->second;
}

template <class K>
bool register_stock(std::string kind) {
  return register_kernel<K>(std::move(kind), Sharing::kOneThread);
}

}  // namespace trainrt
