#include "runtime/program.hpp"

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <limits>

#include "runtime/headroom.hpp"
#include "runtime/stack.hpp"

namespace trainrt {
namespace {

constexpr size_t kMaxOperands = 64;
constexpr int kMaxThreads = 1024;
constexpr size_t kNever = std::numeric_limits<size_t>::max();

// One past the last byte that the operand touches, from its buffer's start.
int64_t end_of(const Operand& operand) {
  require(operand.shape.size() == operand.strides.size(), "shape and strides differ in rank");
  if (operand.size() == 0) return 0;
  int64_t last = operand.offset;
  for (size_t axis = 0; axis < operand.shape.size(); ++axis) {
    require(operand.shape[axis] > 0 && operand.strides[axis] >= 0, "negative extent or stride");
    last += (operand.shape[axis] - 1) * operand.strides[axis];
  }
  require(operand.offset >= 0 || operand.dtype == DType::kIota, "negative offset");
  return (last + 1) * item_bytes(operand.dtype);
}

}  // namespace

struct Program::Run {
  std::span<std::byte* const> blocks;
  double* seconds;
  // The first step of the stage that failed. Threads compare it with their own stage, so that
  // they all stop at the same barrier even if one of them fails in the next stage.
  std::atomic<size_t> failed_stage = kNever;
  bool workers_ready = false;
};

Program::Program(int threads) : threads_(threads) {
  require(threads >= 1 && threads <= kMaxThreads, "thread count out of range");
  outcomes_.resize(threads);
}

void Program::add(Step step) {
  const bool library = step.mode == Mode::kLibrary;
  require(!placed_ && std::ssize(step.specs) == (library ? 1 : threads_), "one spec a thread");
  require(step.buffers.size() < kMaxOperands, "too many operands");
  require_headroom();
  reserve_workers(1);  // creating a primitive may start this thread's first team
  Entry entry{std::vector<Task>(threads_)};
  for (int thread = 0; thread < std::ssize(step.specs); ++thread) {
    Spec& spec = step.specs[thread];
    Task& task = entry.tasks[thread];
    require(spec.operands.size() == step.buffers.size(), "one buffer an operand");
    for (size_t i = 0; i < spec.operands.size(); ++i) {
      const Operand& operand = spec.operands[i];
      task.accesses.push_back({step.buffers[i], operand.offset * item_bytes(operand.dtype),
                               operand ? end_of(operand) : 0});
    }
    if (step.mode == Mode::kTeam) spec.share = {thread, threads_};
    if (library) spec.library_threads = threads_;
    run_with_required_stack([&] { task.kernel = make_kernel(std::move(spec)); });
    task.accesses.push_back({-1, 0, task.kernel ? task.kernel->scratch_bytes() : 0});
  }
  if (library) team_size_ = TeamSize::kAllOrOne;
  const size_t index = entries_.size();
  entries_.push_back(std::move(entry));
  if (stages_.empty() || stages_.back().id != step.stage) {
    stages_.push_back({index, index, step.stage, step.phase, library});
  }
  Stage& stage = stages_.back();
  require(stage.phase == step.phase && stage.library == library, "a stage mixes phases or modes");
  stage.end = index + 1;
}

void Program::place(std::span<const Placement> buffers, std::span<const int> scratch_buffers,
                    std::span<const int64_t> block_bytes) {
  require(!placed_ && scratch_buffers.size() == entries_.size(), "one scratch buffer a step");
  for (const Placement& buffer : buffers) {
    require(buffer.block >= 0 && buffer.block < std::ssize(block_bytes) && buffer.offset >= 0 &&
                buffer.thread_stride >= 0 &&
                buffer.offset + (threads_ - 1) * buffer.thread_stride + buffer.bytes <=
                    block_bytes[buffer.block],
            "a buffer lies outside its block");
  }
  for (size_t step = 0; step < entries_.size(); ++step) {
    for (int thread = 0; thread < threads_; ++thread) {
      Task& task = entries_[step].tasks[thread];
      if (!task.kernel) continue;
      task.accesses.back().buffer = scratch_buffers[step];
      for (Access& access : task.accesses) {
        if (access.buffer < 0 && access.end == 0) continue;
        require(access.buffer >= 0 && access.buffer < std::ssize(buffers) &&
                    access.end <= buffers[access.buffer].bytes,
                "an operand lies outside its buffer");
        const Placement& buffer = buffers[access.buffer];
        access.block = buffer.block;
        access.address = buffer.offset + thread * buffer.thread_stride + access.offset;
      }
    }
  }
  placed_ = true;
}

int64_t Program::scratch_bytes(size_t step) const {
  int64_t bytes = 0;
  for (const Task& task : entries_.at(step).tasks) {
    if (task.kernel) bytes = std::max(bytes, task.kernel->scratch_bytes());
  }
  return bytes;
}

int64_t Program::workspace_bytes(size_t step) const {
  return entries_.at(step).tasks[0].kernel->workspace_bytes();
}

std::string Program::implementation(size_t step) const {
  // The last thread's share of a small kernel is never empty; the first one's can be.
  const auto& tasks = entries_.at(step).tasks;
  return (tasks.back().kernel ? tasks.back() : tasks.front()).kernel->implementation();
}

std::optional<StepFault> Program::run(std::span<std::byte* const> blocks, int first, int last,
                                      double* seconds) {
  require(placed_, "the program's memory has not been placed");
  Run run{blocks, seconds};
  run_with_required_stack([&] { run_phases(run, first, last); });
  if (run.failed_stage == kNever) return std::nullopt;

  std::optional<StepFault> earliest;
  std::exception_ptr error;
  for (Outcome& outcome : outcomes_) {
    if (outcome.error) error = outcome.error;
    if (outcome.fault && (!earliest || outcome.fault->step < earliest->step)) {
      earliest = outcome.fault;
    }
    outcome = {};
  }
  if (error) std::rethrow_exception(error);
  return earliest;
}

void Program::run_phases(Run& run, int first, int last) {
  reserve_workers(threads_);
  expire_headroom_check();
  const FlushDenormals flush;
  const LibraryThreads one_thread(1);
  auto stage = std::ranges::find_if(stages_, [&](const Stage& s) { return s.phase >= first; });
  while (stage != stages_.end() && stage->phase <= last && run.failed_stage == kNever) {
    if (stage->library) {
      // oneDNN starts its threads even in a forked child, so there it needs a new pool.
      threads_ == 1 || can_use_threads()
          ? run_library(run, *stage)
          : run_on_new_thread(threads_, [&] { run_library(run, *stage); });
      ++stage;
      continue;
    }
    const auto end = std::find_if(stage, stages_.end(),
                                  [&](const Stage& s) { return s.library || s.phase > last; });
    run_team(run, {stage, end});
    stage = end;
  }
}

void Program::run_team(Run& run, std::span<const Stage> stages) {
  run_workers(threads_, team_size_, [&](const Worker& worker) {
    for (const Stage& stage : stages) {
      if (&stage != stages.data()) worker.wait();
      if (run.failed_stage.load(std::memory_order_relaxed) < stage.begin) return;
      worker.for_each_member(threads_, [&](int thread) { run_stage(run, stage, thread); });
    }
  });
}

void Program::run_library(Run& run, const Stage& stage) {
  const LibraryThreads threads(threads_);
  // An empty turn readies the workers that oneDNN is about to use.
  if (!std::exchange(run.workers_ready, true))
    run_workers(threads_, team_size_, [](const Worker&) {});
  run_stage(run, stage, 0);
}

void Program::run_stage(Run& run, const Stage& stage, int thread) {
  void* pointers[kMaxOperands];
  Outcome& outcome = outcomes_[thread];
  const bool timed = run.seconds && thread == 0;
  for (size_t step = stage.begin; step < stage.end; ++step) {
    const Task& task = entries_[step].tasks[thread];
    if (!task.kernel) continue;
    size_t count = 0;
    for (const Access& access : task.accesses) {
      pointers[count++] = access.block < 0 ? nullptr : run.blocks[access.block] + access.address;
    }
    Fault fault;
    const double start = timed ? omp_get_wtime() : 0;
    try {
      task.kernel->run({pointers, static_cast<std::byte*>(pointers[count - 1]), &fault});
    } catch (...) {
      outcome.error = std::current_exception();
    }
    if (timed) run.seconds[step] += omp_get_wtime() - start;
    if (fault.kind != FaultKind::kNone) outcome.fault = {step, fault};
    if (outcome.fault || outcome.error) {
      run.failed_stage.store(stage.begin, std::memory_order_relaxed);
      return;
    }
  }
}

}  // namespace trainrt
