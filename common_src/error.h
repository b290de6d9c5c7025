// The exception that becomes a status and a message at the C boundary.
#pragma once

#include <cstdint>
#include <string>
#include <type_traits>

#include "common_src/abi.h"

namespace po {

using i64 = std::int64_t;

struct PO_EXPORT Error {
  po_status status;
  std::string message;
};

template <class Part>
std::string to_text(const Part& part) {
  if constexpr (std::is_integral_v<Part>) {
    return std::to_string(part);
  } else {
    return std::string(part);
  }
}

template <class... Parts>
[[noreturn]] __attribute__((cold, noinline)) void fail(po_status status, const Parts&... parts) {
  throw Error{status, (to_text(parts) + ...)};
}

// Raises ValueError with the joined parts unless `holds`.
template <class... Parts>
void require(bool holds, const Parts&... parts) {
  if (!holds) fail(PO_VALUE_ERROR, parts...);
}

// For sizes that are about to be allocated.
inline i64 checked_product(i64 a, i64 b) {
  i64 product;
  if (__builtin_mul_overflow(a, b, &product)) {
    fail(PO_MEMORY_ERROR, "cannot allocate an array of 2**63 bytes or more");
  }
  return product;
}

}  // namespace po
