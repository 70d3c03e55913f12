#include "fused/image/block.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/image/block.cpp"
#include <hwy/foreach_target.h>

#include "fused/image/channels-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

// The block's coefficients for one vector of channels.
struct Lanes {
  Vec mean, scale, bias, slope, low, high;

  template <class At>
  HWY_INLINE Lanes(const Block& block, At at)
      : mean(at.load(block.mean)),
        scale(at.load(block.scale)),
        bias(at.load(block.bias)),
        slope(at.load(block.slope)),
        low(splat(block.low)),
        high(splat(block.high)) {}

  HWY_INLINE Vec normalize(Vec x) const { return hn::MulAdd(x - mean, scale, bias); }

  HWY_INLINE Vec leak(Vec z) const { return hn::IfThenElse(z > splat(0), z, z * slope); }

  HWY_INLINE Vec clamp(Vec y) const {
    return hn::IfThenElse(y < low, low, hn::IfThenElse(y > high, high, y));
  }

  HWY_INLINE Vec pull_back(Vec z, Vec dy) const {
    return hn::IfThenZeroElse(hn::Or(z <= low, z >= high),
                              hn::IfThenElse(z > splat(0), dy, dy * slope));
  }
};

// The part of dx that comes through the batch's statistics, for one vector of channels.
struct Statistics {
  bool present;
  Vec offset, tilt;

  template <class At>
  HWY_INLINE Statistics(const BlockGradient& gradient, At at)
      : present(gradient.offset),
        offset(present ? hn::Neg(at.load(gradient.offset)) : splat(0)),
        tilt(present ? at.load(gradient.tilt) : splat(0)) {}

  HWY_INLINE Vec gradient(Vec centred_x) const {
    return present ? hn::NegMulAdd(centred_x, tilt, offset) : offset;
  }
};

// The part of dx that comes through the batch's statistics, and with kOwn the rest too.
template <bool kOwn>
void write_gradient(const Block& block, Range pixels, const BlockGradient& gradient) {
  const float *x = gradient.x, *dy = gradient.dy;
  float* dx = gradient.dx;
  const int64_t width = block.rows.width;
  for_each_strip(block.rows, pixels, [&](auto at, Range strip) TRAINRT_INLINE {
    const Lanes lanes(block, at);
    const Statistics statistics(gradient, at);
    for (int64_t i = strip.begin; i < strip.end; i += width) {
      prefetch_next_strip(x + i + at.index, strip);
      const Vec input = at.load(x + i);
      Vec result = statistics.gradient(input - lanes.mean);
      if constexpr (kOwn) {
        prefetch_next_strip(dy + i + at.index, strip);
        const Vec dz = lanes.pull_back(lanes.normalize(input), at.load(dy + i));
        result = hn::MulAdd(dz, lanes.scale, result);
      }
      at.store(result, dx + i);
    }
  });
}

// One row of pooling windows. Offsets count floats from the start of the batch.
class Windows {
 public:
  HWY_INLINE Windows(const Block& block, int64_t image, int64_t row)
      : across_(block.across),
        down_(block.down[row]),
        mine_(block.rows.mine),
        channels_(block.rows.channels),
        row_size_(across_.inputs() * channels_),
        first_input_(image * block.down.inputs() * row_size_),
        first_output_((image * block.down.outputs() + row) * across_.outputs() * channels_),
        // To the next row of windows, or in a sequence to the next strip.
        ahead_(block.down.inputs() > 1 ? 2 * row_size_ : 2 * strip_height(mine_) * channels_) {}

  // Calls body(at, columns) for each vector of channels of a strip of windows at a time.
  template <class Body>
  HWY_INLINE void for_each_strip(const Body& body) const {
    const int64_t height = strip_height(mine_), count = across_.outputs();
    for (int64_t first = 0; first < count; first += height) {
      const Range columns{first, std::min(first + height, count)};
      for_each_channel_vector(mine_, [&](auto at) TRAINRT_INLINE { body(at, columns); });
    }
  }

  // Calls body(offset) for each pixel of a window.
  template <class Body>
  HWY_INLINE void for_each_input(int64_t column, const Body& body) const {
    const auto taps = across_[column];
    for (const Tap& i : down_) {
      const int64_t row = first_input_ + i.index * row_size_;
      if (taps.size() == 2) {  // the usual window, whose loop would cost more than its work
        body(row + taps[0].index * channels_);
        body(row + taps[1].index * channels_);
      } else {
        for (const Tap& j : taps) body(row + j.index * channels_);
      }
    }
  }

  HWY_INLINE bool is_empty(int64_t column) const {
    return down_.empty() || across_[column].empty();
  }
  HWY_INLINE int64_t output(int64_t column) const { return first_output_ + column * channels_; }
  HWY_INLINE void prefetch_after(const float* input) const { hwy::Prefetch(input + ahead_); }

 private:
  const Taps& across_;
  std::span<const Tap> down_;
  Range mine_;
  int64_t channels_, row_size_, first_input_, first_output_, ahead_;
};

// A window's gradient goes to the first of its inputs that has the chosen bits, so forward keeps
// no indices. Tiled windows write their inputs' whole gradient, and others add to it.
template <bool kTiled>
HWY_INLINE void unpool(const Block& block, const Windows& windows, const BlockGradient& gradient) {
  const float* x = gradient.x;
  float* dx = gradient.dx;
  const auto bits = [](Vec value) TRAINRT_INLINE {
    return hn::BitCast(hn::RebindToSigned<Floats>(), value + splat(0));  // turns -0 into 0
  };
  windows.for_each_strip([&](auto at, Range columns) TRAINRT_INLINE {
    const Lanes lanes(block, at);
    const Statistics statistics(gradient, at);
    for (int64_t column = columns.begin; column < columns.end; ++column) {
      const Vec chosen = at.load(gradient.chosen + windows.output(column));
      const Vec dy = at.load(gradient.dy + windows.output(column));
      Vec unspent = lanes.scale * lanes.pull_back(lanes.normalize(chosen), dy);
      windows.for_each_input(column, [&](int64_t i) TRAINRT_INLINE {
        if (kTiled) windows.prefetch_after(x + i + at.index);
        const Vec input = at.load(x + i);
        const auto hit = hn::RebindMask(df, bits(input) == bits(chosen));
        const Vec rest = kTiled ? statistics.gradient(input - lanes.mean) : at.load(dx + i);
        at.store(rest + hn::IfThenElseZero(hit, unspent), dx + i);
        unspent = hn::IfThenZeroElse(hit, unspent);
      });
    }
  });
}

}  // namespace

void forward(const Block& block, Range pixels, const float* x, const float* residual, float* y) {
  const int64_t width = block.rows.width;
  for_each_strip(block.rows, pixels, [&](auto at, Range strip) TRAINRT_INLINE {
    const Lanes lanes(block, at);
    for (int64_t i = strip.begin; i < strip.end; i += width) {
      prefetch_next_strip(x + i + at.index, strip);
      const Vec z = lanes.normalize(at.load(x + i));
      at.store(lanes.clamp(lanes.leak(residual ? z + at.load(residual + i) : z)), y + i);
    }
  });
}

// Clamping keeps the order of values, so it can wait for each window's winner.
void forward_pooled(const Block& block, Range rows, const float* x, float* y, float* chosen) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const Windows windows(block, row / block.down.outputs(), row % block.down.outputs());
    windows.for_each_strip([&](auto at, Range columns) TRAINRT_INLINE {
      const Lanes lanes(block, at);
      for (int64_t column = columns.begin; column < columns.end; ++column) {
        Vec best = splat(-kInfinity), source = best;
        windows.for_each_input(column, [&](int64_t i) TRAINRT_INLINE {
          windows.prefetch_after(x + i + at.index);
          const Vec input = at.load(x + i), value = lanes.leak(lanes.normalize(input));
          const auto wins = hn::Or(value > best, hn::IsNaN(value));
          best = hn::IfThenElse(wins, value, best);
          source = hn::IfThenElse(wins, input, source);
        });
        at.store(windows.is_empty(column) ? best : lanes.clamp(best), y + windows.output(column));
        if (chosen) at.store(source, chosen + windows.output(column));
      }
    });
  }
}

void sums(const Block& block, Range pixels, const BlockSums& operands) {
  const auto [x, dy, y, dz, bias_totals, weight_totals, slope_totals] = operands;
  const int64_t width = block.rows.width;
  for_each_strip(block.rows, pixels, [&](auto at, Range strip) TRAINRT_INLINE {
    const Lanes lanes(block, at);
    Vec bias = splat(0), weight = splat(0), slope = splat(0);
    for (int64_t i = strip.begin; i < strip.end; i += width) {
      prefetch_next_strip(x + i + at.index, strip);
      prefetch_next_strip(dy + i + at.index, strip);
      const Vec input = at.load(x + i), incoming = at.load(dy + i);
      const Vec z = y ? at.load(y + i) : lanes.normalize(input);
      const Vec g = lanes.pull_back(z, incoming);
      if (dz) at.store(g, dz + i);
      bias += g;
      weight = hn::MulAdd(g, input - lanes.mean, weight);
      if (slope_totals) slope += hn::IfThenZeroElse(z > splat(0), z * incoming);
    }
    add_to_totals(bias, bias_totals + at.index);
    add_to_totals(weight * at.load(block.inverse_deviation), weight_totals + at.index);
    if (slope_totals) add_to_totals(slope, slope_totals + at.index);
  });
}

void backward(const Block& block, Range pixels, const BlockGradient& gradient) {
  write_gradient<true>(block, pixels, gradient);
}

void backward_pooled(const Block& block, Range images, const BlockGradient& gradient) {
  const Taps &down = block.down, &across = block.across;
  for (int64_t image = images.begin; image < images.end; ++image) {
    const auto pixel = [&](int64_t row) { return (image * down.inputs() + row) * across.inputs(); };
    int64_t started = 0;  // the rows of dx that have been written
    for (int64_t row = 0; row < down.outputs(); ++row) {
      const int64_t reached = down[row].empty() ? 0 : down[row].back().index + 1;
      if (block.is_tiled()) {
        unpool<true>(block, {block, image, row}, gradient);
        for (int64_t i = started; i < reached && across.size() < across.inputs(); ++i) {
          write_gradient<false>(block, {pixel(i) + across.size(), pixel(i + 1)}, gradient);
        }
      } else {
        write_gradient<false>(block, {pixel(started), pixel(reached)}, gradient);
        unpool<false>(block, {block, image, row}, gradient);
      }
      started = std::max(started, reached);
    }
    write_gradient<false>(block, {pixel(started), pixel(down.inputs())}, gradient);
  }
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(forward);
HWY_EXPORT(forward_pooled);
HWY_EXPORT(sums);
HWY_EXPORT(backward);
HWY_EXPORT(backward_pooled);

void block_forward(const Block& block, Range pixels, const float* x, const float* residual,
                   float* y) {
  HWY_DYNAMIC_DISPATCH(forward)(block, pixels, x, residual, y);
}

void block_forward_pooled(const Block& block, Range rows, const float* x, float* y, float* chosen) {
  HWY_DYNAMIC_DISPATCH(forward_pooled)(block, rows, x, y, chosen);
}

void block_sums(const Block& block, Range pixels, const BlockSums& sums) {
  HWY_DYNAMIC_DISPATCH(sums)(block, pixels, sums);
}

void block_backward(const Block& block, Range pixels, const BlockGradient& gradient) {
  HWY_DYNAMIC_DISPATCH(backward)(block, pixels, gradient);
}

void block_backward_pooled(const Block& block, Range images, const BlockGradient& gradient) {
  HWY_DYNAMIC_DISPATCH(backward_pooled)(block, images, gradient);
}

}  // namespace trainrt
#endif
