// The "winograd" kernel: all three passes, without groups, and for the data gradient without
// stride. It takes the operands of "convolution".
//
// Work goes by blocks of tiles and panels of channels. Filters are transformed a panel at a time,
// just before they are used: transformed, they are four times as large, and would leave the cache.
#include <algorithm>

#include "fused/instructions.hpp"
#include "fused/small_gemm.hpp"
#include "fused/winograd/direct.hpp"
#include "fused/winograd/exact_zeros.hpp"
#include "fused/winograd/pieces.hpp"

namespace trainrt::winograd {
namespace {

constexpr int64_t kPanel = 64;
constexpr int64_t kBlockTiles = kPanel;
static_assert(kBlockTiles <= 8 * sizeof(TileMask));

using Shape = ConvolutionShape;

int64_t panel_size(int64_t channels) {
  return std::min(round_up(channels, kChannelGranule), kPanel);
}

template <class Body>
void for_each_slice(Range whole, int64_t size, const Body& body) {
  for (int64_t begin = whole.begin; begin < whole.end; begin += size) {
    body(Range{begin, std::min(begin + size, whole.end)});
  }
}

struct Product {
  int64_t m, n, k;
  bool transposed_a = false;
  bool accumulate = false;

  GemmShape shape(int64_t a_row, int64_t b_row, int64_t c_row) const {
    const MatrixStrides a = transposed_a ? MatrixStrides{1, a_row} : MatrixStrides{a_row, 1};
    return {
        .m = m, .n = n, .k = k, .a = a, .b = {b_row, 1}, .c = {c_row, 1}, .accumulate = accumulate};
  }
};

// Room for the planes of some panels.
struct PlaneStore {
  ScratchPiece<float> memory;
  int64_t row_stride = 0, point_stride = 0;

  Planes in(const Frame& frame, int64_t panel = 0) const {
    return {memory.in(frame) + panel * kPoints * point_stride, row_stride, point_stride};
  }
};

class WinogradKernel : public Kernel {
 public:
  std::string implementation() const override { return "winograd:" + vector_target(); }

 protected:
  explicit WinogradKernel(const Spec& spec)
      : shape_(spec),
        stencil_(shape_),
        pieces_(cut_into_pieces(shape_)),
        taps_(shape_.filters[2] * shape_.filters[3]) {
    const Dims &filters = shape_.filters, &stride = shape_.stride, &dilation = shape_.dilation;
    require(shape_.groups == 1 && (stride == Dims{1, 1} || (!is_data() && dilation == Dims{1, 1})),
            "not a convolution for Winograd's method");
    const Dims &from = is_data() ? shape_.y : shape_.x, &to = is_data() ? shape_.x : shape_.y;
    const int64_t down = ceil_div(to[1], kTile * dilation[0]) * dilation[0];
    const int64_t across = ceil_div(to[2], kTile * dilation[1]) * dilation[1];
    source_ = {from[1],     from[2], from[3], down,      across,   dilation[0],
               dilation[1], 0,       0,       stride[0], stride[1]};
    result_ = {to[1], to[2], to[3], down, across, dilation[0], dilation[1]};
    depth_ = std::ssize(pieces_) * from[3];
    tiles_ = {0, to[0] * down * across};
    channels_ = {0, to[3]};
    widest_ = std::max(from[3], to[3]);
    spare_pixels_ = reserve(2 * widest_);
    if (!is_own_piece() || filters[0] % kChannelGranule || filters[1] % kChannelGranule) {
      staged_ = reserve(kPanel * kPanel * kTaps);
    }
  }

  bool is_data() const { return shape_.pass == Pass::kData; }
  bool is_own_piece() const { return pieces_.size() == 1 && taps_ == kTaps; }

  // Call once tiles_ and channels_ are this thread's.
  void reserve_blocks() {
    const int64_t tiles = std::max<int64_t>(tiles_.size(), 1);
    block_ = ceil_div(tiles, ceil_div(tiles, kBlockTiles));
    // A piece that starts inside a vector may store its last one past the end of the row.
    const int64_t overhang =
        pieces_.size() > 1 && source_.channels % kChannelGranule ? kChannelGranule : 0;
    inputs_ = reserve_planes(block_, depth_, ceil_div(depth_, kPanel), overhang);
    outputs_ = reserve_planes(block_, result_.channels);
    int64_t scratch = 0;
    for (int64_t n = 1; n <= kPanel; ++n) {
      const Product largest{kPanel, n, kPanel, shape_.pass == Pass::kWeights};
      scratch = std::max(scratch, small_gemm_scratch(largest.shape(kPanel, kPanel, kPanel)));
    }
    product_scratch_ = reserve(scratch);
    mask_table_ = reserve<ChannelMask>(get_mask_table_size(stencil_, channels_));
  }

  PlaneStore reserve_planes(int64_t rows, int64_t columns, int64_t panels = 1,
                            int64_t overhang = 0) {
    const int64_t row_stride = panel_size(columns) + overhang;
    // The extra line keeps the points out of each other's cache sets.
    const int64_t point_stride = rows * row_stride + kLineFloats;
    return {reserve(panels * kPoints * point_stride), row_stride, point_stride};
  }

  // Calls body(tiles, covered) for each block, with its inputs transformed. Every output of the
  // `covered` tiles reads a nonzero value among the first kProbeChannels source channels.
  template <class Body>
  void for_each_block(const Frame& frame, const Body& body) {
    if (channels_.size() == 0) return;
    std::fill_n(zeros(frame), widest_, 0.0f);
    for_each_slice(tiles_, block_, [&](Range tiles) {
      TileMask covered = 0;
      for_each_slice({0, depth_}, kPanel, [&](Range panel) {
        for_each_piece(panel, [&](const Piece& piece, Range channels, int64_t column) {
          Planes planes = inputs_.in(frame, panel.begin / kPanel);
          planes.data += column;
          const TileMask nonzero = transform_inputs(frame.at(Shape::kFirst), source_for(piece),
                                                    tiles, channels, zeros(frame), planes);
          // The last tap is present only in a piece that has all nine.
          if (panel.begin + column == 0 && piece.taps.back() >= 0) covered = nonzero;
        });
      });
      body(tiles, covered);
    });
  }

  // At each point, C[m, n] = A[m, k] B[k, n].
  void multiply(const Frame& frame, Product product, Planes a, Planes b, Planes c) const {
    const GemmShape shape = product.shape(a.row_stride, b.row_stride, c.row_stride);
    for (int64_t point = 0; point < kPoints; ++point) {
      small_gemm(shape, a.data + point * a.point_stride, b.data + point * b.point_stride, nullptr,
                 c.data + point * c.point_stride, product_scratch_.in(frame));
    }
  }

  float* zeros(const Frame& frame) const { return spare_pixels_.in(frame); }
  float* spare(const Frame& frame) const { return spare_pixels_.in(frame) + widest_; }

  // The filters between some of the result's channels and a panel of the depth. They are used where
  // they lie if they are whole vectors of 3x3 filters, and otherwise through a staged copy, whose
  // excess no product reads.
  bool needs_staging(Range channels, Range panel) const {
    return !is_own_piece() || channels.size() % kChannelGranule || panel.size() % kChannelGranule;
  }

  FilterPart filter_part(const Frame& frame, float* filters, Range channels, Range panel) const {
    const Range k = is_data() ? panel : channels, c = is_data() ? channels : panel;
    if (needs_staging(channels, panel)) {
      return {staged_.in(frame), kPanel * kTaps, panel_size(k.size()), panel_size(c.size())};
    }
    const int64_t stride = shape_.filters[1] * kTaps;
    return {filters + k.begin * stride + c.begin * kTaps, stride, k.size(), c.size()};
  }

  // Calls body(a tap of the filters, its staged copy). A tap past their edge is a zero.
  template <class Body>
  void for_each_staged_tap(const Frame& frame, float* filters, Range channels, Range panel,
                           const Body& body) const {
    for_each_piece(panel, [&](const Piece& piece, Range sources, int64_t column) {
      const Range k = is_data() ? sources : channels, c = is_data() ? channels : sources;
      float* staged = staged_.in(frame) + column * (is_data() ? kPanel : 1) * kTaps;
      for (int64_t i = 0; i < k.size(); ++i, staged += kPanel * kTaps) {
        float* row = filters + ((k.begin + i) * shape_.filters[1] + c.begin) * taps_;
        if (is_own_piece()) {
          for (int64_t j = 0, end = c.size() * kTaps; j < end; ++j) body(row[j], staged[j]);
          continue;
        }
        for (int64_t j = 0; j < c.size(); ++j, row += taps_) {
#pragma GCC unroll 9
          for (int64_t tap = 0; tap < kTaps; ++tap) {
            float absent = 0;
            body(piece.taps[tap] < 0 ? absent : row[piece.taps[tap]], staged[j * kTaps + tap]);
          }
        }
      }
    });
  }

  Shape shape_;
  Stencil stencil_;
  Tiling source_, result_;
  int64_t depth_;           // the source's channels, once for each piece
  Range tiles_, channels_;  // this thread's part of the result
  PlaneStore inputs_, outputs_;
  ScratchPiece<ChannelMask> mask_table_;

 private:
  // Calls body(piece, channels of the source, where they start in the panel).
  template <class Body>
  void for_each_piece(Range panel, const Body& body) const {
    for (int64_t first = panel.begin; first < panel.end;) {
      const int64_t channel = first % source_.channels;
      const int64_t count = std::min(source_.channels - channel, panel.end - first);
      body(pieces_[first / source_.channels], Range{channel, channel + count}, first - panel.begin);
      first += count;
    }
  }

  Tiling source_for(const Piece& piece) const {
    // The data gradient is a convolution of dy with the flipped filters.
    const auto padding = [&](size_t axis, int64_t tap) {
      const int64_t gap = shape_.dilation[axis], forward = shape_.padding[axis] - tap * gap;
      return is_data() ? 2 * gap - forward : forward;
    };
    Tiling tiling = source_;
    tiling.top = padding(0, piece.row);
    tiling.left = padding(1, piece.column);
    return tiling;
  }

  std::vector<Piece> pieces_;
  int64_t taps_, block_ = 0, widest_;
  ScratchPiece<float> spare_pixels_, staged_, product_scratch_;
};

class Convolve final : public WinogradKernel {
 public:
  explicit Convolve(const Spec& spec) : WinogradKernel(spec) {
    // Each thread repeats the transforms of whichever the team does not divide.
    if (tiles_.size() >= channels_.size()) {
      tiles_ = spec.share.of(tiles_.size());
    } else {
      channels_ = spec.share.of(channels_.size(), kChannelGranule);
    }
    reserve_blocks();
    filters_ = reserve_planes(panel_size(depth_), result_.channels);
  }

  void run(const Frame& frame) override {
    const Planes filters = filters_.in(frame), outputs = outputs_.in(frame);
    const bool one_panel = depth_ <= kPanel && channels_.size() <= kPanel;
    const ImageOperands operands{frame.at(Shape::kFirst),
                                 frame.at(Shape::kSecond),
                                 frame.at(Shape::kBias),
                                 frame.at(Shape::kResult),
                                 channels_,
                                 shape_.rectifies};
    FilterPattern pattern = probe_filters(stencil_, operands, mask_table_.in(frame));
    for_each_block(frame, [&](Range tiles, TileMask covered) {
      TileMask non_finite = 0;
      for_each_slice(channels_, kPanel, [&](Range to) {
        for_each_slice({0, depth_}, kPanel, [&](Range from) {
          if (!one_panel || tiles.begin == tiles_.begin) load_filters(frame, from, to);
          multiply(frame, {tiles.size(), to.size(), from.size(), false, from.begin > 0},
                   inputs_.in(frame, from.begin / kPanel), filters, outputs);
        });
        non_finite |= transform_outputs(outputs, result_, tiles, to, operands.bias,
                                        operands.fuse_relu, spare(frame), operands.result);
      });
      for (int64_t i = 0; i < tiles.size(); ++i) {
        if (non_finite >> i & 1) {
          convolve_tile_directly(stencil_, operands, {result_, tiles.begin + i});
        } else if (!(pattern.has_dense_probe && covered >> i & 1)) {
          restore_tile_zeros(stencil_, operands, {result_, tiles.begin + i}, pattern);
        }
      }
    });
  }

 private:
  void load_filters(const Frame& frame, Range from, Range to) const {
    float* filters = frame.at(Shape::kSecond);
    if (needs_staging(to, from)) {
      for_each_staged_tap(frame, filters, to, from, [](float tap, float& staged) { staged = tap; });
    }
    (is_data() ? transform_flipped_filters : transform_filters)(
        filter_part(frame, filters, to, from), filters_.in(frame));
  }

  PlaneStore filters_;
};

class WeightGradient final : public WinogradKernel {
 public:
  explicit WeightGradient(const Spec& spec) : WinogradKernel(spec) {
    channels_ = spec.share.of(channels_.size(), kChannelGranule);
    reserve_blocks();
    filters_ = reserve_planes(panel_size(result_.channels), depth_);
  }

  void run(const Frame& frame) override {
    if (tiles_.size() == 0) {
      const int64_t size = shape_.filter_elements() / result_.channels;
      std::fill_n(frame.at(Shape::kResult) + channels_.begin * size, channels_.size() * size, 0.0f);
    }
    const Planes filters = filters_.in(frame), outputs = outputs_.in(frame);
    for_each_block(frame, [&](Range tiles, TileMask) {
      for_each_slice(channels_, kPanel, [&](Range k) {
        transform_output_gradients(frame.at(Shape::kSecond), result_, tiles, k, zeros(frame),
                                   outputs);
        for_each_slice({0, depth_}, kPanel, [&](Range c) {
          multiply(frame, {k.size(), c.size(), tiles.size(), true}, outputs,
                   inputs_.in(frame, c.begin / kPanel), filters);
          store_gradient(frame, k, c, tiles.begin > 0);
        });
      });
    });
    restore_filter_gradient_zeros(stencil_, frame.at(Shape::kFirst), frame.at(Shape::kSecond),
                                  channels_, mask_table_.in(frame), frame.at(Shape::kResult));
  }

 private:
  void store_gradient(const Frame& frame, Range k, Range c, bool accumulate) const {
    float* gradient = frame.at(Shape::kResult);
    const bool staged = needs_staging(k, c);
    transform_filter_gradients(filters_.in(frame), filter_part(frame, gradient, k, c),
                               accumulate && !staged);
    if (!staged) return;
    for_each_staged_tap(frame, gradient, k, c, [accumulate](float& tap, float sum) {
      tap = accumulate ? tap + sum : sum;
    });
  }

  PlaneStore filters_;
};

const bool registered = register_convolution<Convolve, WeightGradient>("winograd");

}  // namespace
}  // namespace trainrt::winograd
