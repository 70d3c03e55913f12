// Notices when other processes want the same cores, and makes a team cheaper to interrupt.
//
// A team stalls at every barrier while any one of its threads waits for a core. Fewer threads, each
// standing in for several members, lose less, and compute the same bits. oneDNN's teams cannot
// shrink, so their threads stop spinning instead.
#pragma once

#include <atomic>
#include <chrono>
#include <future>
#include <optional>

namespace trainrt {

class Crowding {
 public:
  // Each thread that starts teams has workers of its own.
  static Crowding& of_this_thread();

  // How many threads should run a team.
  int workers_for(int members) const { return ((members - 1) >> halvings_) + 1; }
  // Until the crowd is gone.
  void shorten_openmp_spins();

  // Now and then a team is surveyed: each of its threads reports, and then the caller concludes.
  bool is_survey_due() const { return Clock::now() - surveyed_ >= kPeriod; }
  void report();
  void conclude(int members);

 private:
  using Clock = std::chrono::steady_clock;
  // Several of the scheduler's time slices, so that one lost slice is not taken for a crowd.
  static constexpr Clock::duration kPeriod = std::chrono::milliseconds(20);

  int halvings_ = 0;
  Clock::time_point surveyed_ = Clock::now(), retry_;
  Clock::duration rest_ = kPeriod;
  std::atomic<int64_t> longest_wait_ = 0;          // in nanoseconds
  std::optional<std::promise<void>> short_spins_;  // they last as long as this does
};

}  // namespace trainrt
