// Guarantees kernels and oneDNN enough stack, whatever the stack size of the calling thread.
#pragma once

#include <cstddef>
#include <functional>

namespace trainrt {

// The most stack that creating or running a kernel may use. The loop kernel's registers take up to
// 776 KiB. All other frames, oneDNN's included, are a few tens of KiB.
constexpr size_t kRequiredStackBytes = 1 << 20;

// Whether kRequiredStackBytes are mapped below the caller's frame. Grows the main thread's stack
// if necessary, and throws std::bad_alloc if memory is too low for that.
bool reserve_thread_stack();

// Calls work() on this thread, on a separately mapped stack. Exceptions propagate.
void run_on_auxiliary_stack(const std::function<void()>& work);

// Calls work() with kRequiredStackBytes available. `work` must not call Python, whose recursion
// check knows only the thread's own stack, or this function again.
template <class Work>
void run_with_required_stack(const Work& work) {
  reserve_thread_stack() ? work() : run_on_auxiliary_stack(std::cref(work));
}

}  // namespace trainrt
