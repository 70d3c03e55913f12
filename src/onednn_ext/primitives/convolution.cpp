// oneDNN's convolution: the "convolution" kernel, and "pack_filters" for constant filters.
//
// The layout that oneDNN wants for filters depends on the whole problem, but packed filters serve
// many shapes. So they are laid out for one typical problem, which the attributes "typical_x",
// "typical_y" and "typical_threads" describe, and a shape that wants another layout reorders them.
#include "primitives/convolution.hpp"

#include <algorithm>

#include "primitives/image.hpp"
#include "runtime/headroom.hpp"
#include "runtime/team.hpp"

namespace trainrt {
namespace {

using dnnl::memory;

const Dims& image_shape(const Spec& spec, size_t slot, ConvolutionShape::Layout layout) {
  require(spec[slot] && spec[slot].dtype == DType::kFloat32, "an image holds floats");
  return layout == ConvolutionShape::Layout::kAny ? spec[slot].shape : spec.dense(slot).shape;
}

Dims grouped_filters(const ConvolutionShape& shape) {
  const Dims& f = shape.filters;
  return shape.groups == 1 ? f : Dims{shape.groups, f[0] / shape.groups, f[1], f[2], f[3]};
}

dnnl::primitive_desc describe(const ConvolutionShape& shape, bool has_bias) {
  const memory::desc x = image_desc(shape.x), y = image_desc(shape.y);
  const memory::desc filters(grouped_filters(shape), memory::data_type::f32,
                             memory::format_tag::any);
  const memory::desc bias = has_bias ? dense_desc({shape.filters[0]}) : memory::desc();
  Dims stride = shape.stride, gaps, after;
  for (size_t axis = 0; axis < 2; ++axis) {
    gaps.push_back(shape.dilation[axis] - 1);
    const int64_t reach = (shape.y[1 + axis] - 1) * shape.stride[axis] +
                          (shape.filters[2 + axis] - 1) * shape.dilation[axis] + 1;
    after.push_back(std::max<int64_t>(reach - shape.padding[axis] - shape.x[1 + axis], 0));
    // oneDNN's scratch memory grows with the stride, even with one that is longer than the image.
    stride[axis] = std::min(stride[axis], shape.padding[axis] + shape.x[1 + axis] + after[axis]);
  }
  const auto direct = dnnl::algorithm::convolution_direct;
  const auto attributes = default_attributes();
  // A convolution has no workspace, so training and inference share one forward primitive.
  const dnnl::convolution_forward::primitive_desc forward(
      engine(), dnnl::prop_kind::forward_training, direct, x, filters, bias, y, stride, gaps,
      shape.padding, after, attributes);
  if (shape.pass == Pass::kForward) return forward;
  if (shape.pass == Pass::kData) {
    return dnnl::convolution_backward_data::primitive_desc(
        engine(), direct, x, filters, y, stride, gaps, shape.padding, after, forward, attributes);
  }
  return dnnl::convolution_backward_weights::primitive_desc(
      engine(), direct, x, filters, y, stride, gaps, shape.padding, after, forward, attributes);
}

// The layout of packed filters: the typical problem's, or the plain one if that does not fit.
memory::desc packed_layout(const Spec& spec, const Operand& packed) {
  const ConvolutionShape typical(spec, spec.get<Dims>("typical_x"), spec.get<Dims>("typical_y"));
  const LibraryThreads threads(static_cast<int>(spec.get("typical_threads")));
  const memory::desc layout = describe(typical, false).weights_desc();
  require(packed.size() >= typical.filter_elements(), "no room for the packed filters");
  const bool fits = layout.get_size() <= packed.size() * sizeof(float);
  return fits ? layout : dense_desc(grouped_filters(typical));
}

class Convolution final : public Kernel {
  using Shape = ConvolutionShape;

 public:
  explicit Convolution(const Spec& spec) : shape_(spec) {
    require(!shape_.rectifies, "oneDNN's ReLU drops NaN");
    if (shape_.x[0] == 0) return;
    // oneDNN generates code for each tap of each pixel that overlaps the padding, and crashes if
    // its buffer for that code cannot grow.
    constexpr int64_t kCodeBytesPerTap = 128;
    require_headroom(kCodeBytesPerTap * shape_.filters[3] *
                     std::min(shape_.padding[1], shape_.y[2]));
    const dnnl::primitive_desc descriptor = describe(shape_, spec[Shape::kBias].present);
    const memory::desc plain = dense_desc(grouped_filters(shape_));
    memory::desc wanted;
    if (shape_.pass == Pass::kWeights) {
      call_ = {descriptor, {DNNL_ARG_SRC, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_WEIGHTS}};
      wanted = descriptor.diff_weights_desc();
      if (wanted != plain) reorder_ = make_reorder(wanted, plain);
    } else {
      const bool forward = shape_.pass == Pass::kForward;
      call_ = {descriptor,
               {forward ? DNNL_ARG_SRC : DNNL_ARG_DIFF_DST, DNNL_ARG_WEIGHTS, DNNL_ARG_BIAS,
                forward ? DNNL_ARG_DST : DNNL_ARG_DIFF_SRC}};
      wanted = descriptor.weights_desc();
      const auto given = spec.get("packed") ? packed_layout(spec, spec[Shape::kSecond]) : plain;
      if (wanted != given) reorder_ = make_reorder(given, wanted);
    }
    reserve<std::byte>(std::max(call_.scratch_bytes(), reorder_.scratch_bytes()));
    if (reorder_) reordered_ = reserve<std::byte>(static_cast<int64_t>(wanted.get_size()));
  }

  void run(const Frame& frame) override {
    const void *first = frame.at(Shape::kFirst), *second = frame.at(Shape::kSecond);
    float* result = frame.at(Shape::kResult);
    void* reordered = reordered_.in(frame);
    if (shape_.pass == Pass::kWeights) {
      // A sum over no images, which oneDNN would leave unwritten.
      if (!call_) return void(std::fill_n(result, shape_.filter_elements(), 0.0f));
      call_({first, second, reorder_ ? reordered : result}, frame.scratch);
      if (reorder_) reorder_({reordered, result}, frame.scratch);
    } else if (call_) {
      if (reorder_) reorder_({second, reordered}, frame.scratch);
      call_({first, reorder_ ? reordered : second, frame.at(Shape::kBias), result}, frame.scratch);
    }
  }

  std::string implementation() const override { return call_.implementation(); }

 private:
  Shape shape_;
  Call call_, reorder_;
  ScratchPiece<std::byte> reordered_;
};

class PackFilters final : public Kernel {
  enum { kFilters, kPacked };

 public:
  explicit PackFilters(const Spec& spec) {
    const ConvolutionShape shape(spec, spec.get<Dims>("typical_x"), spec.get<Dims>("typical_y"));
    require(spec.dense(kFilters).size() == shape.filter_elements(), "pack_filters shapes");
    reorder_ =
        make_reorder(dense_desc(grouped_filters(shape)), packed_layout(spec, spec.dense(kPacked)));
    reserve<std::byte>(reorder_.scratch_bytes());
  }

  void run(const Frame& frame) override {
    reorder_({frame.at(kFilters), frame.at(kPacked)}, frame.scratch);
  }

  std::string implementation() const override { return "pack:" + reorder_.implementation(); }

 private:
  Call reorder_;
};

const bool registered = register_kernel<Convolution>("convolution", Sharing::kOneThread) &&
                        register_kernel<PackFilters>("pack_filters", Sharing::kOneThread);

}  // namespace

Pass pass_of(const Spec& spec) {
  const auto& name = spec.get<std::string>("pass");
  return name == "forward" ? Pass::kForward : name == "data" ? Pass::kData : Pass::kWeights;
}

ConvolutionShape::ConvolutionShape(const Spec& spec, Dims x_shape, Dims y_shape)
    : pass(pass_of(spec)),
      x(std::move(x_shape)),
      y(std::move(y_shape)),
      filters(spec.get<Dims>("filters")),
      stride(spec.get<Dims>("stride")),
      dilation(spec.get<Dims>("dilation")),
      padding(spec.get<Dims>("padding")),
      groups(spec.get("groups")),
      rectifies(spec.get("relu")) {
  require(x.size() == 4 && y.size() == 4 && filters.size() == 4 && stride.size() == 2 &&
              dilation.size() == 2 && padding.size() == 2,
          "convolution ranks");
  require(x[0] == y[0] && x[3] == filters[1] * groups && y[3] == filters[0], "convolution shapes");
}

ConvolutionShape::ConvolutionShape(const Spec& spec, Layout layout)
    : ConvolutionShape(spec, image_shape(spec, x_slot(pass_of(spec)), layout),
                       image_shape(spec, y_slot(pass_of(spec)), layout)) {
  require(spec.dense(pass == Pass::kWeights ? kResult : kSecond).size() >= filter_elements() &&
              (!spec[kBias] || spec.dense(kBias).size() == filters[0]),
          "the filters or the bias do not fit the convolution");
}

}  // namespace trainrt
