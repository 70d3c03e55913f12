#include "runtime/stack.hpp"

#include <pthread.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdint>
#include <exception>
#include <new>

#include "runtime/headroom.hpp"

namespace trainrt {
namespace {

constexpr size_t kGuardBytes = 64 << 10;  // a multiple of every page size

struct StackBounds {
  uintptr_t low = 0, high = 0;
  uintptr_t mapped_low = 0;  // the stack is known to be mapped from this address up
};

// Empty if the C library cannot tell, as for the main thread without /proc.
StackBounds query_stack_bounds() {
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return {};
  void* address = nullptr;
  size_t size = 0;
  pthread_attr_getstack(&attributes, &address, &size);
  pthread_attr_destroy(&attributes);
  const auto low = reinterpret_cast<uintptr_t>(address);
  return {low, low + size, low + size};
}

// Linux maps the main thread's stack on demand, and sends SIGSEGV if RLIMIT_AS forbids that.
[[gnu::noinline]] void touch_stack(size_t depth) {
  *static_cast<volatile char*>(__builtin_alloca(depth)) = 0;
}

class AuxiliaryStack {
 public:
  AuxiliaryStack()
      : memory_(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0)) {
    if (memory_ == MAP_FAILED) throw std::bad_alloc();
    mprotect(memory_, kGuardBytes, PROT_NONE);
  }
  ~AuxiliaryStack() { munmap(memory_, kBytes); }
  AuxiliaryStack(const AuxiliaryStack&) = delete;

  stack_t get_descriptor() const { return {.ss_sp = memory_, .ss_flags = 0, .ss_size = kBytes}; }

 private:
  static constexpr size_t kBytes = 2 * kRequiredStackBytes;
  void* memory_;
};

// makecontext passes only int arguments, and an exception cannot unwind past its entry point.
struct PendingCall {
  const std::function<void()>& work;
  std::exception_ptr error;
};
thread_local PendingCall* pending_call = nullptr;

void run_pending_call() {
  PendingCall& call = *pending_call;
  try {
    call.work();
  } catch (...) {
    call.error = std::current_exception();
  }
}

}  // namespace

bool reserve_thread_stack() {
  static thread_local StackBounds bounds = query_stack_bounds();
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  const size_t depth = kRequiredStackBytes + kGuardBytes;
  // A frame outside the bounds is on a coroutine's stack, whose size is unknown.
  if (frame > bounds.high || frame < bounds.low + depth + kGuardBytes) return false;
  if (frame - kRequiredStackBytes < bounds.mapped_low) {
    require_headroom();
    touch_stack(depth);
    bounds.mapped_low = frame - depth;
  }
  return true;
}

void run_on_auxiliary_stack(const std::function<void()>& work) {
  static thread_local const AuxiliaryStack stack;
  PendingCall call{work, nullptr};
  ucontext_t caller, callee;
  getcontext(&callee);
  callee.uc_stack = stack.get_descriptor();
  callee.uc_link = &caller;
  makecontext(&callee, run_pending_call, 0);
  pending_call = &call;
  swapcontext(&caller, &callee);
  pending_call = nullptr;
  if (call.error) std::rethrow_exception(call.error);
}

}  // namespace trainrt
