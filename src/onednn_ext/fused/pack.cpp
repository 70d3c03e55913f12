// The "pack" kernel: lays a matrix B[k, n] out in the panels that a Gemm reads without copying.
#include "fused/instructions.hpp"
#include "fused/small_gemm.hpp"

namespace trainrt {
namespace {

class Pack final : public Kernel {
  enum { kMatrix, kPanels };

 public:
  explicit Pack(const Spec& spec) {
    const Operand& matrix = spec[kMatrix];
    require(matrix.shape.size() == 2, "pack takes a matrix");
    k_ = matrix.shape[0];
    strides_ = {matrix.strides[0], matrix.strides[1]};
    columns_ = spec.share.of(matrix.shape[1], kPanelColumns);
    require(spec.dense(kPanels).size() ==
                round_up(k_, kPanelRows) * round_up(matrix.shape[1], kPanelColumns),
            "the panels do not fit the matrix");
  }

  void run(const Frame& frame) override {
    pack_panels(frame.at(kMatrix) + columns_.begin * strides_.column, strides_, k_, columns_.size(),
                frame.at(kPanels) + columns_.begin * round_up(k_, kPanelRows));
  }

  std::string implementation() const override { return "pack:" + vector_target(); }

 private:
  int64_t k_;
  MatrixStrides strides_;
  Range columns_;
};

const bool registered = register_kernel<Pack>("pack", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
