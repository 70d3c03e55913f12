// What the kernels "planar" and "planar_source" share: the grid, and blocks of positions whose
// planes stay in the core's own cache. They take the operands of "convolution", but an image that
// they copy to or from planes may be channels-first as well.
#pragma once

#include <algorithm>
#include <functional>

#include "fused/planar/products.hpp"
#include "primitives/convolution.hpp"

namespace trainrt::planar {

class PlanarKernel : public Kernel {
 protected:
  using Shape = ConvolutionShape;

  // Room for one block of an image.
  struct Store {
    ScratchPiece<Run> runs;
    ScratchPiece<float> memory;
    int64_t stride = 0;
    Planes planes(const Frame& frame) const { return {memory.in(frame), stride}; }
  };

  PlanarKernel(const Spec& spec, bool result_has_planes);

  bool is_data() const { return shape_.pass == Pass::kData; }
  // The weight gradient, like forward, has x as its source and y as its result.
  const Image& source() const { return is_data() ? y_ : x_; }
  const Image& result() const { return is_data() ? x_ : y_; }

  // For each phase of the result, the terms of one group's sums. Their other offset is what
  // `in_filters(channel of the source, tap)` returns.
  std::vector<std::vector<Term>> list_terms(
      const std::function<int64_t(int64_t, int64_t)>& in_filters) const;

  // Calls body(the result's runs, the number of positions) for each block, once its source is in
  // planes.
  template <class Body>
  void for_each_block(const Frame& frame, Range positions, const Body& body) const {
    for (int64_t begin = positions.begin; begin < positions.end; begin += block_) {
      const int64_t end = round_up(std::min(begin + block_, positions.end), kPositionGranule);
      const Range read{begin + halo_.begin, end + halo_.end};
      split_into_planes(frame.at(Shape::kFirst), source(),
                        list_runs(source(), grid_, read, source_.runs.in(frame)), read.size(),
                        source_.planes(frame));
      body(list_runs(result(), grid_, {begin, end}, result_.runs.in(frame)), end - begin);
    }
  }

  Shape shape_;
  int64_t inputs_, outputs_;  // the channels of one group
  int64_t taps_, filter_size_;
  Image x_, y_;
  Grid grid_;
  int64_t block_ = 0;
  Store source_, result_;

 private:
  int64_t cut_into_cells(size_t axis, Cells& cells) const;
  void merge_rows();
  int64_t distance(int64_t tap) const;
  Store reserve_block(const Image& image, int64_t planes, int64_t positions);

  Range halo_;  // the distances from a result's position to its sources'
};

}  // namespace trainrt::planar
