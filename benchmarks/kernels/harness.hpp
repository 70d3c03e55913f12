// Builds a Program from kernel specs, as the compiler does, and times it with Google Benchmark.
#pragma once

#include <benchmark/benchmark.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "runtime/program.hpp"

namespace trainrt::benchmarks {

// The four ways in which the kernel generator configures an op.
struct Configuration {
  const char* name;
  bool data, weights;  // the gradients that backward computes
  bool training() const { return data || weights; }
};

constexpr Configuration kConfigurations[] = {{"inference", false, false},
                                             {"data", true, false},
                                             {"weights", false, true},
                                             {"both", true, true}};

// A view of a buffer. The default one is an absent operand.
struct Tensor {
  int buffer = -1;
  Operand view;
  std::optional<size_t> batch_axis;  // in a private step, each thread sees its own part of it
  bool stacked = false;              // in a private step, each thread sees one entry of axis 0

  Tensor split(size_t axis) const;
  Tensor transposed() const;
  Tensor only_if(bool present) const { return present ? *this : Tensor(); }
};

class Harness {
 public:
  using Attributes = decltype(Spec::attributes);

  explicit Harness(int threads) : threads_(threads), program_(threads) {}

  // Dense float32, filled with random numbers of at most this size.
  Tensor tensor(const Dims& shape, float bound = 1);
  // A sum over the batch: a term for each thread, which `add_up` adds.
  Tensor partial_sums(const Dims& shape);
  void add_up(const Tensor& terms);
  // The workspace of the next step, which knows its size.
  Tensor workspace();

  void add(const std::string& kind, Mode mode, Attributes attributes,
           const std::vector<Tensor>& operands);
  // The steps so far run once, before the timing, like the packing of constant weights.
  void end_preparation() { phase_ = 1; }
  // Threads wait for each other before the next step.
  void barrier() { ++stage_; }

  // Reports the time, and where they are given, the rates of arithmetic and of memory traffic.
  void measure(benchmark::State& state, double flops, double bytes = 0);

 private:
  struct Buffer {
    int64_t bytes;
    float bound = 0;
    std::optional<size_t> sized_by = {};
  };

  Operand seen_by(const Tensor& tensor, int thread) const;

  int threads_, phase_ = 0, stage_ = 0;
  Program program_;
  std::vector<Buffer> buffers_;
};

// Registers `run` for each configuration and kernel mode, on one thread and on all of them.
void register_cases(
    const std::string& name,
    std::function<void(benchmark::State&, Harness&, Configuration, bool stock)> run);

}  // namespace trainrt::benchmarks
