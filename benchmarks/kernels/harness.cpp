#include "harness.hpp"

#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <map>
#include <random>
#include <set>

#include "fused/fma_peak.hpp"

namespace trainrt::benchmarks {
namespace {

double fma_peak(int threads) {
  static std::map<int, double> measured;
  if (!measured.contains(threads)) measured[threads] = measure_fma_peak(threads);
  return measured[threads];
}

}  // namespace

Tensor Tensor::split(size_t axis) const {
  Tensor result = *this;
  result.batch_axis = axis;
  return result;
}

Tensor Tensor::transposed() const {
  Tensor result = *this;
  std::ranges::reverse(result.view.shape);
  std::ranges::reverse(result.view.strides);
  return result;
}

Tensor Harness::tensor(const Dims& shape, float bound) {
  Tensor result;
  result.buffer = static_cast<int>(buffers_.size());
  result.view = {.present = true, .shape = shape, .strides = Dims(shape.size(), 1)};
  for (size_t axis = shape.size(); axis-- > 1;) {
    result.view.strides[axis - 1] = result.view.strides[axis] * shape[axis];
  }
  buffers_.push_back({result.view.size() * item_bytes(DType::kFloat32), bound});
  return result;
}

Tensor Harness::partial_sums(const Dims& shape) {
  Dims stacked = shape;
  stacked.insert(stacked.begin(), threads_);
  Tensor result = tensor(stacked);
  result.stacked = true;
  return result;
}

void Harness::add_up(const Tensor& terms) {
  if (!terms.view || threads_ == 1) return;
  Dims shape = terms.view.shape;
  shape[0] = 1;
  add("loop", Mode::kTeam,
      {{"shape", terms.view.shape},
       {"instructions", std::vector<std::string>{}},
       {"arguments", Dims{}},
       {"results", Dims{0}},
       {"reductions", std::vector<std::string>{"sum"}}},
      {terms, tensor(shape)});
}

Tensor Harness::workspace() {
  const Tensor result = tensor({0});
  buffers_.back().sized_by = program_.size();
  return result;
}

Operand Harness::seen_by(const Tensor& tensor, int thread) const {
  Operand view = tensor.view;
  if (view && tensor.stacked) {
    view.offset += thread * view.strides[0];
    view.shape.erase(view.shape.begin());
    view.strides.erase(view.strides.begin());
  } else if (view && tensor.batch_axis) {
    const Range rows = Share{thread, threads_}.of(view.shape[*tensor.batch_axis]);
    view.offset += rows.begin * view.strides[*tensor.batch_axis];
    view.shape[*tensor.batch_axis] = rows.size();
  }
  return view;
}

void Harness::add(const std::string& kind, Mode mode, Attributes attributes,
                  const std::vector<Tensor>& operands) {
  Step step{
      .specs = {}, .buffers = {}, .mode = mode, .phase = phase_, .stage = 2 * stage_ + phase_};
  for (const Tensor& operand : operands) step.buffers.push_back(operand.buffer);
  for (int thread = 0; thread < (mode == Mode::kLibrary ? 1 : threads_); ++thread) {
    Spec& spec = step.specs.emplace_back();
    spec.kind = kind;
    spec.attributes = attributes;
    for (const Tensor& operand : operands) {
      spec.operands.push_back(mode == Mode::kPrivate ? seen_by(operand, thread) : operand.view);
    }
    // These attributes repeat the extents of the first operand, which is the thread's own.
    if (mode == Mode::kPrivate && kind == "loop") spec.attributes["shape"] = spec[0].shape;
    if (spec.attributes.contains("batch")) spec.attributes["batch"] = spec[0].shape[1];
  }
  program_.add(std::move(step));
}

void Harness::measure(benchmark::State& state, double flops, double bytes) {
  std::vector<Placement> placements;
  int64_t size = 0;
  const auto place = [&](int64_t wanted, int copies) {
    const int64_t rounded = round_up(wanted, kCacheLine);
    placements.push_back({0, size, copies > 1 ? rounded : 0, rounded});
    size += copies * rounded;
  };
  for (const Buffer& buffer : buffers_) {
    place(buffer.sized_by ? program_.workspace_bytes(*buffer.sized_by) : buffer.bytes, 1);
  }
  // Steps run in turn on each thread, so they share one scratch buffer.
  int64_t scratch = kCacheLine;
  std::set<std::string> implementations;
  for (size_t step = 0; step < program_.size(); ++step) {
    scratch = std::max(scratch, program_.scratch_bytes(step));
    implementations.insert(program_.implementation(step));
  }
  const std::vector<int> scratch_buffers(program_.size(), static_cast<int>(placements.size()));
  place(scratch, threads_);
  program_.place(placements, scratch_buffers, {&size, 1});

  const std::unique_ptr<void, void (*)(void*)> memory(std::aligned_alloc(kCacheLine, size),
                                                      std::free);
  std::byte* const block = static_cast<std::byte*>(memory.get());
  std::minstd_rand random;
  for (size_t i = 0; i < buffers_.size(); ++i) {
    std::uniform_real_distribution<float> uniform(-buffers_[i].bound, buffers_[i].bound);
    std::generate_n(reinterpret_cast<float*>(block + placements[i].offset),
                    buffers_[i].bytes / sizeof(float), [&] { return uniform(random); });
  }

  const double peak = flops ? fma_peak(threads_) : 0;
  if (program_.run({&block, 1}, 0, 1)) return state.SkipWithError("a kernel reported a fault");
  const auto start = std::chrono::steady_clock::now();
  for (auto _ : state) program_.run({&block, 1}, 1, 1);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

  const double billions_a_second = state.iterations() / elapsed.count() / 1e9;
  if (bytes) state.counters["GB/s"] = bytes * billions_a_second;
  if (flops) {
    state.counters["GFLOP/s"] = flops * billions_a_second;
    state.counters["peak"] = peak;
    state.counters["%peak"] = 100 * flops * billions_a_second / peak;
  }
  std::string label;
  for (const std::string& name : implementations) label += name + " ";
  state.SetLabel(label);
}

void register_cases(const std::string& name,
                    std::function<void(benchmark::State&, Harness&, Configuration, bool)> run) {
  for (const Configuration& configuration : kConfigurations) {
    for (const int threads : std::set{1, omp_get_num_procs()}) {
      for (const bool stock : {true, false}) {
        const std::string full = name + "/" + configuration.name +
                                 "/threads:" + std::to_string(threads) +
                                 (stock ? "/stock" : "/tuned");
        benchmark::RegisterBenchmark(full,
                                     [=](benchmark::State& state) {
                                       Harness harness(threads);
                                       run(state, harness, configuration, stock);
                                     })
            ->UseRealTime()
            ->Unit(benchmark::kMicrosecond);
      }
    }
  }
}

}  // namespace trainrt::benchmarks
