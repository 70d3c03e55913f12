#include "runtime/crowding.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <thread>
#include <utility>

#include "runtime/headroom.hpp"
#include "runtime/team.hpp"

namespace trainrt {
namespace {

// A thread that waits for a core this much of the time costs more than it brings.
constexpr double kCrowdedShare = 0.3;
// A shrunken team tries its former size after a rest, which doubles up to this many periods.
constexpr int kLongestRest = 16;

// How long this thread has been ready to run without a core. Zero where Linux does not count it.
int64_t nanoseconds_waited() {
  char text[64] = {};
  long long waited = 0;
  const int file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  if (read(file, text, sizeof text - 1) > 0) std::sscanf(text, "%*s %lld", &waited);
  close(file);
  return waited;
}

// libgomp spins for 100 turns at most while it has more threads than there are cores (see
// GOMP_SPINCOUNT in its manual). That is the only way to change the count once it is loaded.
void keep_idle_team(std::promise<void> started, std::future<void> until) {
  const int threads = omp_get_num_procs() + 1;
  try {
    reserve_workers(threads);
  } catch (const std::bad_alloc&) {
    return started.set_value();
  }
  started.set_value();
#pragma omp parallel num_threads(threads)
  until.wait();
}

}  // namespace

Crowding& Crowding::of_this_thread() {
  static thread_local Crowding crowding;
  return crowding;
}

void Crowding::shorten_openmp_spins() {
  if (halvings_ == 0 || short_spins_) return;
  try {
    // Waiting for the threads to start keeps their allocations next to this check.
    require_headroom();
    std::promise<void> started;
    const std::future<void> has_started = started.get_future();
    std::thread(keep_idle_team, std::move(started), short_spins_.emplace().get_future()).detach();
    has_started.wait();
  } catch (const std::exception&) {
    // Without the thread, the program only runs slower.
  }
}

void Crowding::report() {
  static thread_local int64_t total = nanoseconds_waited();
  const int64_t before = std::exchange(total, nanoseconds_waited());
  int64_t longest = longest_wait_;
  while (longest < total - before && !longest_wait_.compare_exchange_weak(longest, total - before));
}

void Crowding::conclude(int members) {
  const Clock::time_point now = Clock::now();
  const std::chrono::nanoseconds waited(longest_wait_.exchange(0));
  const bool is_crowded = waited >= kCrowdedShare * (now - std::exchange(surveyed_, now));
  if (is_crowded && workers_for(members) > 1) {
    ++halvings_;
    retry_ = now + rest_;
    rest_ = std::min(2 * rest_, kLongestRest * kPeriod);
  } else if (halvings_ == 0) {
    rest_ = kPeriod;
    short_spins_.reset();
  } else if (now >= retry_) {
    --halvings_;
  }
}

}  // namespace trainrt
