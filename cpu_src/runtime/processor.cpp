#include "cpu_src/runtime/processor.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>

namespace po {
namespace {

Forced overrides;

i64 reported_cache_bytes() {
  constexpr i64 kUsual = 512 << 10, kLeast = 256 << 10, kMost = 2 << 20;
#ifdef _SC_LEVEL2_CACHE_SIZE
  // A larger one is shared among cores.
  if (const i64 bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0)
    return std::clamp(bytes, kLeast, kMost);
#endif
  return kUsual;
}

}  // namespace

i64 cache_bytes() {
  static const i64 reported = reported_cache_bytes();
  return overrides.cache_bytes ? overrides.cache_bytes : reported;
}

const Forced& forced() { return overrides; }

// Must cover every flag that CMakeLists.txt builds the named kernels with.
extern "C" PO_EXPORT int po_cpu_supports(const char* isa) {
#ifdef __x86_64__
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (std::strcmp(isa, "avx2") == 0) return avx2;
  if (std::strcmp(isa, "avx512") == 0) {
    return avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl");
  }
#endif
  return std::strcmp(isa, "baseline") == 0;
}

extern "C" PO_EXPORT void po_force(int cache_bytes, int transform_size, int shared) {
  overrides = {cache_bytes, transform_size, shared != 0};
}

}  // namespace po
