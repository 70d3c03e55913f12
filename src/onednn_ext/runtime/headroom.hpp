// Reports low memory as std::bad_alloc before an allocation fails that cannot be recovered from.
//
// A thread's own variables and OpenMP's team end the process if they cannot be allocated, as does
// an allocation in one of oneDNN's parallel regions, and oneDNN's code generator stays failed.
#pragma once

#include <cstddef>
#include <new>

namespace trainrt {

// Throws std::bad_alloc unless 16 MiB and `extra_bytes` can be mapped.
void require_headroom(size_t extra_bytes = 0);

// As require_headroom, for steady-state calls: it checks once after each expire_headroom_check on
// this thread, and only if the process has a limit that makes allocations fail.
void require_recent_headroom();
void expire_headroom_check();

// Allocates this thread's variables in oneDNN and the C++ runtimes, which would otherwise happen at
// their first use. That may be the throw of a std::bad_alloc.
void allocate_thread_local_storage();

// Calls work(), which calls oneDNN. Its private C++ runtime may allocate a std::bad_alloc from an
// emergency pool, which a std::exception_ptr of our runtime would pass to free(), so it is
// replaced.
template <class Work>
auto translate_bad_alloc(const Work& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    throw std::bad_alloc();
  }
}

}  // namespace trainrt
