#include "runtime/headroom.hpp"

#include <link.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <array>
#include <cstring>
#include <exception>
#include <fstream>

// The dynamic linker's accessor, from the ELF TLS ABI. It takes a module's id and an offset.
extern "C" void* __tls_get_addr(size_t* module_and_offset);

namespace trainrt {
namespace {

thread_local bool is_headroom_checked = false;

const bool has_strict_overcommit = std::ifstream("/proc/sys/vm/overcommit_memory").get() == '2';

bool has_memory_limit() {
  const auto is_limited = [](auto resource) {
    rlimit limit;
    return getrlimit(resource, &limit) != 0 || limit.rlim_cur != RLIM_INFINITY;
  };
  return has_strict_overcommit || is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA);
}

struct TlsModules {
  std::array<size_t, 16> ids;
  size_t count = 0;
};

// The bundled libraries (see cmake/bundle_libraries.py) that have thread-local variables.
const TlsModules bundled_modules = [] {
  TlsModules found{};
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t, void* data) {
        auto& [ids, count] = *static_cast<TlsModules*>(data);
        const bool is_bundled = std::strstr(library->dlpi_name, "/libtrainrt_");
        if (is_bundled && library->dlpi_tls_modid && count < ids.size()) {
          ids[count++] = library->dlpi_tls_modid;
        }
        return 0;
      },
      &found);
  return found;
}();

}  // namespace

void require_headroom(size_t extra_bytes) {
  const size_t bytes = (16 << 20) + extra_bytes;
  void* room = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (room == MAP_FAILED) throw std::bad_alloc();
  munmap(room, bytes);
}

void require_recent_headroom() {
  if (is_headroom_checked) return;
  if (has_memory_limit()) require_headroom();
  is_headroom_checked = true;
}

void expire_headroom_check() { is_headroom_checked = false; }

void allocate_thread_local_storage() {
  [[maybe_unused]] const volatile int exception_count = std::uncaught_exceptions();
  for (size_t i = 0; i < bundled_modules.count; ++i) {
    size_t module_and_offset[] = {bundled_modules.ids[i], 0};
    __tls_get_addr(module_and_offset);
  }
}

}  // namespace trainrt
