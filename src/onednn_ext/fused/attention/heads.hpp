// What attention's forward and backward kernels share.
//
// Operands are [heads..., length, width], with any strides but dense rows. The scores exist one
// block at a time. Blocks fit the cache, so their products go to small_gemm, which takes any shape
// without generating code.
#pragma once

#include <algorithm>

#include "fused/attention/blocks.hpp"
#include "fused/small_gemm.hpp"
#include "fused/tiles.hpp"

namespace trainrt::attention {

constexpr int64_t kQueryBlock = 64;
constexpr int64_t kKeyBlock = 256;
// Rows that lay a power of two apart would share a few cache sets.
constexpr int64_t kKeyStride = kKeyBlock + kLineFloats;

// The operands that both kernels start with.
enum { kQuery, kKey, kValue, kScale, kMasks, kUniform = kMasks + 2, kProbability, kOwnOperands };

// Calls body(block) for the blocks of [0, length) that are dealt to `share`. Dealing them in turn
// evens out causal attention, whose later queries cost more.
template <class Body>
void for_each_block(int64_t length, int64_t block, Share share, const Body& body) {
  for (int64_t begin = share.index * block; begin < length; begin += share.count * block) {
    body(Range{begin, std::min(length, begin + block)});
  }
}

// c[m, n] = a[m, k] b[k, n], or += with `accumulate`.
inline void multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix c,
                     bool accumulate = false) {
  small_gemm({m, n, k, {a.stride}, {b.stride}, {c.stride}, false, false, accumulate}, a.data,
             b.data, nullptr, c.data, nullptr);
}

class HeadsKernel : public Kernel {
 public:
  std::string implementation() const override;

 protected:
  // `sharing_cost` is how much more work a head is when the team shares it.
  HeadsKernel(const Spec& spec, double sharing_cost);

  void require_shape(size_t operand, int64_t rows, int64_t columns) const;

  // The keys that any of these queries sees.
  int64_t visible_keys(Range queries) const {
    return causal_ ? std::min(keys_, queries.end) : keys_;
  }
  Matrix matrix(const Frame& frame, size_t operand, int64_t head) const;

  // Copies rows to where they lie close together, since a product reads them many times.
  Matrix stage(Matrix from, Range rows, int64_t width, float factor, float* to) const {
    routines_.copy(from.from(rows.begin), rows.size(), width, factor, {to, width});
    return {to, width};
  }

  // A head's keys or values, transposed, are one panel [width, kKeyStride] for each block.
  ScratchPiece<float> reserve_panels(int64_t width) {
    return reserve(ceil_div(keys_, kKeyBlock) * width * kKeyStride);
  }
  static Matrix panel(float* panels, int64_t width, Range keys) {
    return {panels + keys.begin / kKeyBlock * width * kKeyStride, kKeyStride};
  }
  void fill_panel(Matrix from, Range keys, int64_t width, float* panels) const {
    routines_.transpose(from.from(keys.begin), keys.size(), width, panel(panels, width, keys));
  }

  // Computes a block's scores, and loads its masks and random numbers.
  Scores score(const Frame& frame, int64_t head, Range queries, Range keys,
               Matrix scaled_queries) const;
  float probability(const Frame& frame) const {
    return frame.at(kProbability) ? *frame.at(kProbability) : 0;
  }

  const BlockRoutines& routines_ = block_routines();
  std::vector<Operand> operands_;
  int64_t queries_, keys_, width_, value_width_;
  Share share_;
  Range own_heads_, shared_heads_;
  ScratchPiece<float> key_panels_;

 private:
  int64_t offset(size_t operand, int64_t head) const;
  Matrix load(const Frame& frame, size_t operand, int64_t head, Range queries, Range keys) const;

  bool causal_;
  ScratchPiece<float> scores_;
  std::array<TileLoad, kProbability> loads_{};
  std::array<ScratchPiece<float>, kProbability> loaded_{};
};

}  // namespace trainrt::attention
