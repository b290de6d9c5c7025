// Prefetching for a pass over arrays that are not in the cache.
//
// Processors follow a stream of loads by themselves, but not far enough ahead to keep memory busy
// during long arithmetic, and they follow stores poorly.
#pragma once

#include "cpu_src/simd/vector.h"

namespace po {

// How many elements ahead to ask for.
template <class T>
inline constexpr i64 kAhead = 2048 / sizeof(T);

// Asks for each array's line at this offset, which may lie outside it.
template <class... Elements>
PO_INLINE void prefetch_at(i64 offset, const Elements*... arrays) {
  (__builtin_prefetch(arrays + offset), ...);
}

}  // namespace po
