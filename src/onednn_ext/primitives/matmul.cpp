// The "matmul" kernel: C[..., m, n] = A[..., m, k] B[..., k, n] + bias[n].
#include <algorithm>

#include "primitives/gemm.hpp"

namespace trainrt {
namespace {

enum { kA, kB, kBias, kC };

// An extent such as batch × length takes thousands of values, and each would cost a JIT
// compilation. Cut into a multiple of this and a remainder, it takes few.
constexpr int64_t kVaryingGranule = 64;

MatrixStrides matrix_strides(const Operand& operand) {
  return {operand.strides.end()[-2], operand.strides.back()};
}

class Matmul final : public Kernel {
 public:
  explicit Matmul(const Spec& spec) : stock_(spec.get("stock")) {
    const Operand &a = spec[kA], &b = spec[kB], &c = spec[kC];
    require(a.shape.size() >= 2 && a.shape.size() == c.shape.size(), "matmul ranks");
    GemmShape shape{.m = c.shape.end()[-2],
                    .n = c.shape.back(),
                    .k = a.shape.back(),
                    .a = matrix_strides(a),
                    .c = matrix_strides(c),
                    .packed_b = spec.get("packed") != 0,
                    .bias = spec[kBias].present};
    if (!shape.packed_b) shape.b = matrix_strides(b);
    list_matrices(spec);

    // Each thread takes whole matrices if there are enough. If not, it takes part of the longer
    // side of each, so that the larger of A and B is read only once by the team. A weight gradient,
    // whose A is transposed, goes by rows if it has enough: that is how the update divides it.
    const int64_t enough = kPanelColumns * spec.share.count;
    const bool by_rows = shape.m > shape.n || (shape.a.column != 1 && shape.m >= enough);
    Offsets start;
    if (std::ssize(matrices_) >= spec.share.count) {
      const Range mine = spec.share.of(std::ssize(matrices_));
      matrices_ = {matrices_.begin() + mine.begin, matrices_.begin() + mine.end};
    } else if (!by_rows && shape.n >= enough) {
      const Range mine = spec.share.of(shape.n, kPanelColumns);
      const int64_t column = shape.packed_b ? round_up(shape.k, kPanelRows) : shape.b.column;
      start = {.b = mine.begin * column, .bias = mine.begin, .c = mine.begin};
      shape.n = mine.size();
    } else {
      const Range mine = spec.share.of(shape.m);
      start = {.a = mine.begin * shape.a.row, .c = mine.begin * shape.c.row};
      shape.m = mine.size();
    }
    add_pieces(shape, start, spec.get<std::string>("varying"));

    int64_t scratch = 0;
    for (const Piece& piece : pieces_) scratch = std::max(scratch, piece.gemm.scratch_bytes());
    reserve<std::byte>(scratch);
  }

  void run(const Frame& frame) override {
    for (const Offsets& matrix : matrices_) {
      for (auto& [gemm, start] : pieces_) {
        gemm(frame.at(kA) + matrix.a + start.a, frame.at(kB) + matrix.b + start.b,
             frame.at(kBias) + start.bias, frame.at(kC) + matrix.c + start.c, frame.scratch);
      }
    }
  }

  std::string implementation() const override { return pieces_[0].gemm.implementation(); }

 private:
  struct Offsets {
    int64_t a = 0, b = 0, bias = 0, c = 0;
  };
  struct Piece {
    Gemm gemm;
    Offsets start;
  };

  void list_matrices(const Spec& spec) {
    matrices_.emplace_back();
    for (size_t axis = 0; axis + 2 < spec[kC].shape.size(); ++axis) {
      std::vector<Offsets> finer;
      for (const Offsets& outer : matrices_) {
        for (int64_t i = 0; i < spec[kC].shape[axis]; ++i) {
          finer.push_back({.a = outer.a + i * spec[kA].strides[axis],
                           .b = outer.b + i * spec[kB].strides.at(axis),
                           .c = outer.c + i * spec[kC].strides[axis]});
        }
      }
      matrices_ = std::move(finer);
    }
  }

  void add_pieces(GemmShape shape, Offsets start, const std::string& varying) {
    int64_t& extent = varying == "m" ? shape.m : shape.k;
    const int64_t remainder = extent % kVaryingGranule;
    if (!varying.empty() && extent > 2 * kVaryingGranule && remainder) {
      extent -= remainder;
      pieces_.push_back({Gemm(shape, stock_), start});
      if (varying == "m") {
        start.a += extent * shape.a.row;
        start.c += extent * shape.c.row;
      } else {
        start.a += extent * shape.a.column;
        start.b += extent * shape.b.row;
        require(!shape.packed_b && !shape.bias, "k varies only in a plain product");
        shape.accumulate = true;
      }
      extent = remainder;
    }
    pieces_.push_back({Gemm(shape, stock_), start});
  }

  bool stock_;
  std::vector<Offsets> matrices_;
  std::vector<Piece> pieces_;
};

const bool registered = register_kernel<Matmul>("matmul", Sharing::kDivides);

}  // namespace
}  // namespace trainrt
