#include "fused/recurrent/cells.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "fused/recurrent/cells.cpp"
#include <hwy/foreach_target.h>

#include "fused/vector-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace trainrt::HWY_NAMESPACE {
namespace {

// One sample's operands at one step. A cell's functions see them at one vector position, `at`.
struct ForwardRow {
  int64_t size;
  const float *from_input, *from_hidden;
  float *hidden, *memory, *saved;

  template <class At>
  HWY_INLINE Vec gate(At at, int index) const {
    return at.load(from_input + index * size) + at.load(from_hidden + index * size);
  }
  template <class At, class... Vecs>
  HWY_INLINE void save(At at, int index, Vecs... values) const {
    if (saved) (at.store(values, saved + index++ * size), ...);
  }
};

struct BackwardRow {
  int64_t size;
  const float *output, *saved, *previous_hidden, *previous_memory;
  float *hidden_gradient, *memory_gradient, *to_input, *to_hidden;

  template <class At>
  HWY_INLINE Vec kept(At at, int index) const {
    return at.load(saved + index * size);
  }
  template <class At, class... Vecs>
  HWY_INLINE void store_gates(At at, float* to, Vecs... values) const {
    ((at.store(values, to), to += size), ...);
  }
};

template <class At>
HWY_INLINE Vec load_or_zero(At at, const float* row) {
  return row ? at.load(row) : splat(0);
}

HWY_INLINE Vec tanh_slope(Vec y) { return hn::NegMulAdd(y, y, splat(1)); }
HWY_INLINE Vec sigmoid_slope(Vec y) { return y * (splat(1) - y); }

template <bool kTanh>
struct Vanilla {
  static constexpr int64_t kGates = 1, kSaved = 0;
  static constexpr bool kHasMemory = false, kGated = false;

  template <class At>
  static HWY_INLINE Vec forward(At at, const ForwardRow& row) {
    return kTanh ? tanh(row.gate(at, 0)) : relu(row.gate(at, 0));
  }
  template <class At>
  static HWY_INLINE void backward(At at, const BackwardRow& row, Vec dh) {
    const Vec h = at.load(row.output);
    at.store(kTanh ? dh * tanh_slope(h) : hn::IfThenZeroElse(h <= splat(0), dh), row.to_input);
  }
};

struct Lstm {
  static constexpr int64_t kGates = 4, kSaved = 5;
  static constexpr bool kHasMemory = true, kGated = false;

  template <class At>
  static HWY_INLINE void open_gates(At at, const ForwardRow& row) {
    const Vec i = sigmoid(row.gate(at, 0)), f = sigmoid(row.gate(at, 1));
    const Vec g = tanh(row.gate(at, 2)), o = sigmoid(row.gate(at, 3));
    const Vec c = hn::MulAdd(f, at.load(row.memory), i * g);
    at.store(c, row.memory);
    at.store(o, row.hidden);
    row.save(at, 0, c, i, f, g, o);
  }
  template <class At>
  static HWY_INLINE Vec forward(At at, const ForwardRow& row) {
    return at.load(row.hidden) * tanh(at.load(row.memory));
  }
  template <class At>
  static HWY_INLINE void backward(At at, const BackwardRow& row, Vec dh) {
    const Vec squashed = tanh(row.kept(at, 0));
    const Vec i = row.kept(at, 1), f = row.kept(at, 2), g = row.kept(at, 3), o = row.kept(at, 4);
    const Vec dc = hn::MulAdd(dh * o, tanh_slope(squashed), at.load(row.memory_gradient));
    row.store_gates(at, row.to_input, dc * g * sigmoid_slope(i),
                    dc * load_or_zero(at, row.previous_memory) * sigmoid_slope(f),
                    dc * i * tanh_slope(g), dh * squashed * sigmoid_slope(o));
    at.store(dc * f, row.memory_gradient);
  }
};

struct Gru {
  static constexpr int64_t kGates = 3, kSaved = 4;
  static constexpr bool kHasMemory = false, kGated = true;

  template <class At>
  static HWY_INLINE void open_gates(At at, const ForwardRow& row) {
    const Vec r = sigmoid(row.gate(at, 0)), recurrent = at.load(row.from_hidden + 2 * row.size);
    at.store(hn::MulAdd(r, recurrent, at.load(row.from_input + 2 * row.size)), row.memory);
    row.save(at, 0, r, recurrent);
  }
  template <class At>
  static HWY_INLINE Vec forward(At at, const ForwardRow& row) {
    const Vec z = sigmoid(row.gate(at, 1)), n = tanh(at.load(row.memory));
    row.save(at, 2, z, n);
    return hn::MulAdd(z, at.load(row.hidden) - n, n);
  }
  template <class At>
  static HWY_INLINE void backward(At at, const BackwardRow& row, Vec dh) {
    const Vec r = row.kept(at, 0), z = row.kept(at, 2), n = row.kept(at, 3);
    const Vec dn = dh * (splat(1) - z) * tanh_slope(n);
    const Vec dr = dn * row.kept(at, 1) * sigmoid_slope(r);
    const Vec dz = dh * (load_or_zero(at, row.previous_hidden) - n) * sigmoid_slope(z);
    row.store_gates(at, row.to_input, dr, dz, dn);
    row.store_gates(at, row.to_hidden, dr, dz, dn * r);
    at.store(dh * z, row.hidden_gradient);
  }
};

template <class C>
void forward_step(const TimeStep& step, const CellForward& io) {
  const int64_t size = io.hidden_size, width = C::kGates * size;
  const auto row_at = [&](int64_t i) TRAINRT_INLINE {
    return ForwardRow{size,
                      io.from_input + i * width,
                      io.from_hidden + i * width,
                      io.hidden + i * size,
                      io.memory + i * size,
                      step.current(io.saved, i)};
  };
  // Gates get a pass of their own: a chain of two activations is too long for a core to overlap
  // with the next one.
  if constexpr (C::kGates > 1) {
    for (int64_t i = 0; i < step.rows; ++i) {
      const ForwardRow row = row_at(i);
      for_each_vector(io.units, [&](auto at) TRAINRT_INLINE { C::open_gates(at, row); });
    }
  }
  for (int64_t i = 0; i < step.rows; ++i) {
    const ForwardRow row = row_at(i);
    float* const output = step.current(io.output, i);
    for_each_vector(io.units, [&](auto at) TRAINRT_INLINE {
      const Vec h = C::forward(at, row);
      at.store(h, row.hidden);
      if (output) at.store(h, output);
    });
  }
}

template <class C>
void backward_step(const TimeStep& step, const CellBackward& io) {
  const int64_t size = io.hidden_size, width = C::kGates * size;
  for (int64_t i = 0; i < step.rows; ++i) {
    const BackwardRow row{size,
                          step.current(io.output, i),
                          step.current(io.saved, i),
                          step.previous(io.output, io.initial_hidden, i),
                          step.previous(io.saved, io.initial_memory, i),
                          io.hidden_gradient + i * size,
                          io.memory_gradient + i * size,
                          io.to_input + i * width,
                          io.to_hidden + i * width};
    const float* const output_gradient = step.current(io.output_gradient, i);
    for_each_vector(io.units, [&](auto at) TRAINRT_INLINE {
      C::backward(at, row, at.load(row.hidden_gradient) + load_or_zero(at, output_gradient));
    });
  }
}

template <class C>
Cell describe() {
  return {C::kGates, C::kSaved, C::kHasMemory, C::kGated, &forward_step<C>, &backward_step<C>};
}

}  // namespace

Cell cell_for_target(const std::string& name) {
  if (name == "tanh") return describe<Vanilla<true>>();
  if (name == "relu") return describe<Vanilla<false>>();
  if (name == "lstm") return describe<Lstm>();
  require(name == "gru", "unknown cell");
  return describe<Gru>();
}

}  // namespace trainrt::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace trainrt {

HWY_EXPORT(cell_for_target);

Cell find_cell(const std::string& name) { return HWY_DYNAMIC_DISPATCH(cell_for_target)(name); }

}  // namespace trainrt
#endif
