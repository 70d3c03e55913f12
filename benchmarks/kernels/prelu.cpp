// PReLU on a 32×64×32×32 input. It is bound by memory, so its rate is in bytes as well.
#include "harness.hpp"

namespace trainrt::benchmarks {
namespace {

using Names = std::vector<std::string>;

// Each mode is a way of viewing the input as [outer, slopes, inner].
const std::pair<const char*, Dims> kModes[] = {{"all", {32, 1, 64 * 32 * 32}},
                                               {"channel", {32, 64, 32 * 32}},
                                               {"channel_last", {32 * 32 * 32, 64, 1}},
                                               {"element", {32, 64 * 32 * 32, 1}}};

struct Tensors {
  Tensor x, slopes, y, y_gradient, x_gradient;
};

void add_stock(Harness& harness, const Tensors& t, Configuration needs) {
  harness.add("onednn_prelu", Mode::kLibrary, {{"training", int64_t{needs.training()}}},
              {t.x, t.slopes, t.y});
  if (!needs.training()) return;
  const Tensor to_slopes = harness.tensor(t.slopes.view.shape).only_if(needs.weights);
  harness.add("onednn_prelu_backward", Mode::kLibrary, {},
              {t.x, t.slopes, t.y_gradient, t.x_gradient.only_if(needs.data), to_slopes});
}

void add_tuned(Harness& harness, const Tensors& t, Configuration needs) {
  harness.add("loop", Mode::kPrivate,
              {{"instructions", Names{"prelu"}},
               {"arguments", Dims{0, 1, -1}},
               {"results", Dims{2}},
               {"reductions", Names{""}}},
              {t.x, t.slopes, t.y});
  if (!needs.training()) return;

  std::vector<Tensor> operands{t.x, t.slopes, t.y_gradient};
  Names instructions, reductions;
  Dims arguments, results;
  const auto compute = [&](const char* name, const Dims& from, const char* reduction, Tensor to) {
    instructions.push_back(name);
    arguments.insert(arguments.end(), from.begin(), from.end());
    results.push_back(std::ssize(operands));
    reductions.push_back(reduction);
    operands.push_back(std::move(to));
  };
  const Tensor to_slopes = harness.partial_sums(t.slopes.view.shape).only_if(needs.weights);
  if (needs.data) compute("prelu_gradient", {0, 1, 2}, "", t.x_gradient);
  if (needs.weights) compute("prelu_slope_gradient", {0, 2, -1}, "sum", to_slopes);
  harness.add("loop", Mode::kPrivate,
              {{"instructions", instructions},
               {"arguments", arguments},
               {"results", results},
               {"reductions", reductions}},
              operands);
  harness.barrier();
  harness.add_up(to_slopes);
}

const bool registered = [] {
  for (const auto& [mode, shape] : kModes) {
    register_cases(std::string("PReLU/") + mode, [shape](benchmark::State& state, Harness& harness,
                                                         Configuration needs, bool stock) {
      const auto data = [&] { return harness.tensor(shape).split(0); };
      const Tensors tensors{data(), harness.tensor({1, shape[1], 1}), data(), data(), data()};
      harness.end_preparation();
      (stock ? add_stock : add_tuned)(harness, tensors, needs);
      const double elements = tensors.x.view.size();
      const int flops = 1 + needs.data + 2 * needs.weights;
      const int passes = 2 + 2 * needs.training() + needs.data;
      harness.measure(state, flops * elements, passes * elements * sizeof(float));
    });
  }
  return true;
}();

}  // namespace
}  // namespace trainrt::benchmarks
