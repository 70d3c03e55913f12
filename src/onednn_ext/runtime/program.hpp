// A list of configured kernels, cut into stages, that a team of threads runs in one call.
#pragma once

#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "runtime/kernel.hpp"
#include "runtime/team.hpp"

namespace trainrt {

enum class Mode {
  kPrivate,  // each thread runs the kernel on operands of its own
  kTeam,     // the threads divide one kernel's work
  kLibrary,  // the calling thread runs it, and oneDNN starts the others
};

// One entry of a program, with the spec that each thread makes its kernel from.
struct Step {
  std::vector<Spec> specs;
  std::vector<int> buffers;  // one for each operand, -1 where it is absent
  Mode mode = Mode::kPrivate;
  int phase = 0;
  int stage = 0;  // the threads wait for each other between stages
};

// Where a buffer lies: inside which of the run's memory blocks, and how far apart the threads'
// copies are (0 for a buffer that they share).
struct Placement {
  int block = 0;
  int64_t offset = 0;
  int64_t thread_stride = 0;
  int64_t bytes = 0;
};

struct StepFault {
  size_t step;
  Fault fault;
};

class Program {
 public:
  explicit Program(int threads);

  // Build in two parts: the kernels say what memory they need, then that memory is placed.
  void add(Step step);
  void place(std::span<const Placement> buffers, std::span<const int> scratch_buffers,
             std::span<const int64_t> block_bytes);

  size_t size() const { return entries_.size(); }
  int64_t scratch_bytes(size_t step) const;
  int64_t workspace_bytes(size_t step) const;
  std::string implementation(size_t step) const;

  // Runs the phases in [first, last]. No stage starts after one that met a fault. If `seconds`
  // is given, each step's time on the first thread is added to it.
  std::optional<StepFault> run(std::span<std::byte* const> blocks, int first, int last,
                               double* seconds = nullptr);

 private:
  struct Access {
    int buffer;      // -1 for an absent operand
    int64_t offset;  // bytes from the buffer's start
    int64_t end;
    int block = -1;
    int64_t address = 0;  // bytes from the block's start
  };
  struct Task {
    std::unique_ptr<Kernel> kernel;
    std::vector<Access> accesses;  // the operands, then the scratch memory
  };
  struct Entry {
    std::vector<Task> tasks;  // by thread
  };
  struct Stage {
    size_t begin, end;
    int id, phase;
    bool library;
  };
  struct alignas(kCacheLine) Outcome {
    std::optional<StepFault> fault;
    std::exception_ptr error;
  };
  struct Run;

  void run_phases(Run& run, int first, int last);
  void run_team(Run& run, std::span<const Stage> stages);
  void run_library(Run& run, const Stage& stage);
  void run_stage(Run& run, const Stage& stage, int thread);

  int threads_;
  TeamSize team_size_ = TeamSize::kAny;
  bool placed_ = false;
  std::vector<Entry> entries_;
  std::vector<Stage> stages_;
  std::vector<Outcome> outcomes_;
};

}  // namespace trainrt
