#include "runtime/team.hpp"

#include <hwy/cache_control.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <exception>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/headroom.hpp"
#include "runtime/stack.hpp"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace trainrt {
namespace {

bool forked = false;
[[maybe_unused]] const int fork_hook = pthread_atfork(nullptr, nullptr, [] { forked = true; });

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // flush to zero, denormals are zero
uint64_t float_control() { return _mm_getcsr(); }
void set_float_control(uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = uint64_t{1} << 24;
uint64_t float_control() {
  uint64_t bits;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
void set_float_control(uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
#error "trainrt supports x86-64 and AArch64"
#endif

// A wait passes through three stages: pausing, yielding the core to whoever wants it, sleeping.
constexpr int kPauses = 256;
constexpr int kYields = 2048;

size_t worker_stack_bytes = 8 << 20;

// Each thread that starts teams has its own pool of workers. OpenMP shrinks the pool to the size of
// the last team of more than one thread.
struct WorkerPool {
  int size = 0, largest_size = 0;
};
thread_local WorkerPool pool;

// The largest team that OMP_THREAD_LIMIT and OMP_MAX_ACTIVE_LEVELS allow.
int get_team_limit() {
  static const int limit = omp_get_max_active_levels() > 0 ? omp_get_thread_limit() : 1;
  return limit;
}

// Throws std::bad_alloc unless `count` more threads with the workers' stack size can start.
void probe_thread_creation(int count) {
  std::vector<pthread_t> threads(count);
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, worker_stack_bytes);
  // Each holds its stack until it is joined, and the C library keeps some stacks for reuse.
  int started = 0;
  const auto do_nothing = [](void*) -> void* { return nullptr; };
  while (started < count &&
         pthread_create(&threads[started], &attributes, do_nothing, nullptr) == 0)
    ++started;
  pthread_attr_destroy(&attributes);
  for (int i = 0; i < started; ++i) pthread_join(threads[i], nullptr);
  if (started < count) throw std::bad_alloc();
}

// With OMP_PROC_BIND or OMP_PLACES, libgomp binds a thread to the first place when it starts its
// first team. That thread is the caller's, so its affinity is restored; the workers stay bound.
void start_team_keeping_affinity(int threads) {
  cpu_set_t affinity[16];  // for 16,384 CPUs
  const bool restores =
      omp_get_num_places() > 0 && sched_getaffinity(0, sizeof affinity, affinity) == 0;
#pragma omp parallel num_threads(threads)
  enter_team();
  if (restores) sched_setaffinity(0, sizeof affinity, affinity);
}

}  // namespace

bool can_use_threads() { return !forked; }

void set_worker_stack_bytes(size_t bytes) { worker_stack_bytes = bytes; }

void reserve_workers(int threads) {
  threads = std::min(threads, get_team_limit());
  // A pool that was inherited through fork() has no threads, and is not used.
  if (pool.size > 0 && (threads == 1 || threads == pool.size || forked)) return;
  allocate_thread_local_storage();
  const int missing = std::max(threads - std::max(pool.size, 1), 0);
  const bool is_largest = threads > pool.largest_size;
  if (is_largest) probe_thread_creation(missing);
  require_headroom(missing * worker_stack_bytes);
  if (!is_largest) return;
  omp_set_dynamic(false);  // OMP_DYNAMIC would let a team be smaller than oneDNN expects
  start_team_keeping_affinity(threads);
  pool.size = pool.largest_size = threads;
}

void enter_team() {
  // A list in OMP_NUM_THREADS sets another count inside a region, where kernels use one thread.
  omp_set_num_threads(1);
  if (omp_get_thread_num() == 0) {
    if (const int size = omp_get_num_threads(); size > 1) pool.size = size;
    return;
  }
  expire_headroom_check();
  // The workers are ours alone, so the flag stays set for oneDNN's use of them.
  static thread_local const FlushDenormals flush =
      (allocate_thread_local_storage(), FlushDenormals());
}

void run_on_new_thread(int threads, const std::function<void()>& work) {
  std::exception_ptr error;
  require_headroom(worker_stack_bytes);
  try {
    std::jthread([&] {
      try {
        run_with_required_stack([&] {
          const FlushDenormals flush;
          reserve_workers(threads);
          work();
        });
      } catch (...) {
        error = std::current_exception();
      }
    });
  } catch (const std::system_error&) {
    throw std::bad_alloc();
  }
  if (error) std::rethrow_exception(error);
}

LibraryThreads::LibraryThreads(int threads) : previous_(omp_get_max_threads()) {
  omp_set_num_threads(std::min(threads, get_team_limit()));
}

LibraryThreads::~LibraryThreads() { omp_set_num_threads(previous_); }

FlushDenormals::FlushDenormals() : previous_(float_control()) {
  set_float_control(previous_ | kFlushBits);
}

FlushDenormals::~FlushDenormals() { set_float_control(previous_); }

void Barrier::wait(int threads) {
  if (threads == 1) return;
  const uint32_t generation = generation_.load(std::memory_order_relaxed);
  if (generation & kCancelled) return;
  if (arrived_.fetch_add(1, std::memory_order_acq_rel) == threads - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    generation_.store(generation + 2);
    generation_.notify_all();
    return;
  }
  for (int turn = 0; turn < kPauses + kYields; ++turn) {
    if (generation_.load(std::memory_order_acquire) != generation) return;
    turn < kPauses ? hwy::Pause() : std::this_thread::yield();
  }
  generation_.wait(generation);
}

bool Barrier::cancel() {
  const bool is_first = !(generation_.fetch_or(kCancelled) & kCancelled);
  generation_.notify_all();
  return is_first;
}

}  // namespace trainrt
