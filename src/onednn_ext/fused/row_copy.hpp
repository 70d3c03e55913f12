// Copies rows whose size is known only at run time, without a call to memcpy for each short one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace trainrt {

// Calls body(bytes, copy), where copy(from, to) copies one row of that many bytes. For a row of one
// element `bytes` is a constant, so that the compiler can vectorise the body's loop.
template <class Body>
[[gnu::always_inline]] inline void with_row_copy(int64_t bytes, const Body& body) {
  const auto at_once = [&](auto size) {
    body(size, [size](const std::byte* from, std::byte* to) { std::memcpy(to, from, size); });
  };
  const auto in_two_overlapping = [&](auto piece) {
    body(bytes, [piece, last = bytes - piece](const std::byte* from, std::byte* to) {
      std::memcpy(to, from, piece);
      std::memcpy(to + last, from + last, piece);
    });
  };
  if (bytes == 4) return at_once(std::integral_constant<int64_t, 4>{});
  if (bytes == 8) return at_once(std::integral_constant<int64_t, 8>{});
  if (bytes < 8 || bytes > 64) return at_once(bytes);
  if (bytes <= 16) return in_two_overlapping(std::integral_constant<int64_t, 8>{});
  if (bytes <= 32) return in_two_overlapping(std::integral_constant<int64_t, 16>{});
  in_two_overlapping(std::integral_constant<int64_t, 32>{});
}

}  // namespace trainrt
