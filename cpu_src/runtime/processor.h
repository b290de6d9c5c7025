// What kernels choose their block sizes by.
#pragma once

#include "common_src/error.h"

namespace po {

// One core's L2 cache.
PO_EXPORT i64 cache_bytes();

// Lets tests reach every way of dividing the work with small arrays. Zero leaves a choice alone.
struct Forced {
  i64 cache_bytes = 0;
  i64 transform_size = 0;  // Winograd's points, or the FFT's length, on each axis.
  bool shared = false;     // Threads share each transform: Winograd's, or a whole plane's FFT.
};
PO_EXPORT const Forced& forced();

}  // namespace po
