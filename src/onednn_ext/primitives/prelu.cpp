// oneDNN's PReLU, on x[outer, channels, inner] with one slope for each channel. Only that form has
// JIT code, and every mode and layout can be viewed in it.
#include "primitives/stock_kernel.hpp"

namespace trainrt {
namespace {

// The primitive makes one call for each row, so short rows are joined up to this length.
constexpr int64_t kRowLength = 1024;

class PreluKernel : public StockKernel {
 protected:
  enum { kX, kSlopes, kOwnOperands };

  PreluKernel(const Spec& spec, const Dims& shape) : StockKernel(spec), size_(spec[kX].size()) {
    require(shape.size() == 3 && spec.dense(kSlopes).size() == shape[1], "prelu shapes");
    channels_ = shape[1];
    inner_ = channels_ == 1 ? 1 : shape[2];
    if (inner_ > 1) {
      body_ = shape;
    } else {
      const int64_t rows = size_ / channels_;
      repeats_ = std::clamp<int64_t>(kRowLength / channels_, 1, rows);
      body_ = {rows / repeats_, repeats_ * channels_};
      tail_ = {1, rows % repeats_ * channels_};
    }
    repeated_ = reserve(repeats_ > 1 ? body_[1] : 0);
  }

  static dnnl::memory::desc slopes_desc(const Dims& shape) {
    Dims slopes(shape.size(), 1);
    slopes[1] = shape[1];
    return dense_desc(slopes);
  }

  static dnnl::prelu_forward::primitive_desc forward(dnnl::prop_kind kind, const Dims& shape) {
    const auto data = dense_desc(shape);
    return {engine(), kind, data, slopes_desc(shape), data, default_attributes()};
  }

  const float* row_of_slopes(const Frame& frame) const {
    if (repeats_ == 1) return frame.at(kSlopes);
    float* row = repeated_.in(frame);
    std::copy_n(frame.at(kSlopes), channels_, row);
    for (int64_t done = channels_; done < body_[1]; done *= 2) {
      std::copy_n(row, std::min(done, body_[1] - done), row + done);
    }
    return row;
  }

  int64_t tail_start() const { return size_ - tail_[1]; }

  int64_t size_, channels_, inner_, repeats_ = 1;
  Dims body_, tail_{1, 0};  // the tail is what does not fill a joined row
  Call tail_call_;

 private:
  ScratchPiece<float> repeated_;
};

class PreluForward final : public PreluKernel {
  enum { kY = kOwnOperands };

 public:
  explicit PreluForward(const Spec& spec) : PreluKernel(spec, common_shape(spec, {kX, kY})) {
    const auto make = [&](const Dims& shape) {
      return Call(forward(propagation(spec), shape),
                  {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST});
    };
    if (tail_[1]) tail_call_ = make(tail_);
    wrap(make(body_), {tail_call_.scratch_bytes()});
  }

  void run(const Frame& frame) override {
    const float *x = frame.at(kX), *slopes = row_of_slopes(frame);
    float* y = frame.at(kY);
    call_({x, slopes, y}, scratchpad_.in(frame));
    if (tail_call_) tail_call_({x + tail_start(), slopes, y + tail_start()}, scratchpad_.in(frame));
  }
};

// The primitive always computes both gradients, so one that is absent goes to scratch.
class PreluBackward final : public PreluKernel {
  enum { kYGradient = kOwnOperands, kXGradient, kSlopesGradient };

 public:
  explicit PreluBackward(const Spec& spec)
      : PreluKernel(spec, common_shape(spec, {kX, kYGradient})) {
    require(!spec[kXGradient] || spec.dense(kXGradient).size() == size_, "prelu shapes");
    require(!spec[kSlopesGradient] || spec.dense(kSlopesGradient).size() == channels_, "slopes");
    const auto make = [](const Dims& shape) {
      const auto data = dense_desc(shape), slopes = slopes_desc(shape);
      return Call(dnnl::prelu_backward::primitive_desc(
                      engine(), data, slopes, data, slopes, data,
                      forward(dnnl::prop_kind::forward_training, shape), default_attributes()),
                  {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST, DNNL_ARG_DIFF_SRC,
                   DNNL_ARG_DIFF_WEIGHTS});
    };
    if (tail_[1]) tail_call_ = make(tail_);
    wrap(make(body_), {tail_call_.scratch_bytes()});
    unwanted_ = reserve(spec[kXGradient] ? 0 : size_);
    terms_ = reserve(body_[1] + tail_[1]);
  }

  void run(const Frame& frame) override {
    const float *x = frame.at(kX), *slopes = row_of_slopes(frame), *g = frame.at(kYGradient);
    float* to_x = or_scratch(frame, kXGradient, unwanted_);
    float* terms = terms_.in(frame);
    call_({x, slopes, g, to_x, terms}, scratchpad_.in(frame));
    if (const int64_t at = tail_start(); tail_call_) {
      tail_call_({x + at, slopes, g + at, to_x + at, terms + body_[1]}, scratchpad_.in(frame));
    }
    // The primitive takes NaN for neither positive nor negative, and drops it.
    kNumbers.for_each_outside(x, size_, [&](int64_t i) {
      const int64_t channel = i / inner_ % channels_;
      to_x[i] = slopes[channel] * g[i];
      terms[channel] = kNaN;
    });
    if (frame.at(kSlopesGradient)) add_terms(terms, frame.at(kSlopesGradient));
  }

 private:
  // Adds up the gradients of each slope's copies.
  void add_terms(const float* terms, float* totals) const {
    if (repeats_ == 1) return void(std::copy_n(terms, channels_, totals));
    for (int64_t channel = 0; channel < channels_; ++channel) {
      double total = 0;
      for (int64_t i = channel; i < body_[1] + tail_[1]; i += channels_) total += terms[i];
      totals[channel] = static_cast<float>(total);
    }
  }

  ScratchPiece<float> unwanted_, terms_;
};

const bool registered = register_stock<PreluForward>("onednn_prelu") &&
                        register_stock<PreluBackward>("onednn_prelu_backward");

}  // namespace
}  // namespace trainrt
