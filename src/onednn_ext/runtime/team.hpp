// The threads that run a program, and the per-thread state that kernels rely on.
#pragma once

#include <omp.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>

#include "runtime/crowding.hpp"
#include "runtime/kernel.hpp"

namespace trainrt {

// False in a forked child, where OpenMP's workers no longer exist.
bool can_use_threads();

// Records the OMP_STACKSIZE with which the OpenMP runtime was loaded.
void set_worker_stack_bytes(size_t bytes);

// Call before a team of `threads`. Throws std::bad_alloc if this thread cannot start the workers,
// where OpenMP would end the process.
void reserve_workers(int threads);

// Initializes the calling worker on first use, and on the team's first thread records its size.
void enter_team();

// Sets how many threads oneDNN uses on this thread, for a scope. oneDNN skips the work of threads
// that it requests and does not get, so this is never more than OpenMP's limits allow.
class LibraryThreads {
 public:
  explicit LibraryThreads(int threads);
  ~LibraryThreads();
  LibraryThreads(const LibraryThreads&) = delete;

 private:
  int previous_;
};

// Flushes denormals on this thread, for a scope. They slow arithmetic many times over.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();
  FlushDenormals(const FlushDenormals&) = delete;

 private:
  uint64_t previous_;
};

// Calls work() on a new thread, which gets a pool of `threads` OpenMP workers of its own, and waits
// for it. Exceptions propagate.
void run_on_new_thread(int threads, const std::function<void()>& work);

// Spins briefly, then sleeps. OpenMP's own barrier makes a system call every time.
class Barrier {
 public:
  void wait(int threads);
  // Makes every wait return at once, for a thread that will not arrive. True for the first caller.
  bool cancel();

 private:
  static constexpr uint32_t kCancelled = 1;  // the lowest bit of generation_

  alignas(kCacheLine) std::atomic<int> arrived_ = 0;
  alignas(kCacheLine) std::atomic<uint32_t> generation_ = 0;
};

// One of the threads that really run. There may be fewer than were asked for, and each then stands
// in for several members of the team.
struct Worker {
  int index, count;
  Barrier& barrier;

  void wait() const { barrier.wait(count); }
  template <class Work>
  void for_each_member(int members, const Work& work) const {
    for (int member = index; member < members; member += count) work(member);
  }
};

// The sizes that a team may take when cores are crowded. OpenMP ends the threads that a smaller
// team leaves out, unless it is a team of one, which matters if oneDNN's full teams run in between.
enum class TeamSize { kAny, kAllOrOne };

// Calls work(worker) on up to `threads` threads. If one throws, the others run on without
// barriers, and the first exception propagates when all have returned.
template <class Work>
void run_workers(int threads, TeamSize size, const Work& work) {
  Barrier barrier;
  if (threads == 1 || !can_use_threads()) return work(Worker{0, 1, barrier});
  Crowding& crowding = Crowding::of_this_thread();
  int workers = crowding.workers_for(threads);
  if (size == TeamSize::kAllOrOne) {
    crowding.shorten_openmp_spins();
    if (workers > 1) workers = threads;
  }
  const bool surveys = crowding.is_survey_due();
  std::exception_ptr error;
#pragma omp parallel num_threads(workers)
  {
    enter_team();
    try {
      work(Worker{omp_get_thread_num(), omp_get_num_threads(), barrier});
    } catch (...) {
      if (barrier.cancel()) error = std::current_exception();
    }
    if (surveys) crowding.report();
  }
  if (surveys) crowding.conclude(threads);
  if (error) std::rethrow_exception(error);
}

}  // namespace trainrt
