// The least that a header needs, in a form that NVRTC can read too: it has no standard library.
// So a header that kernels include keeps its host code under `#ifndef __CUDACC_RTC__`.
#pragma once

#ifdef __CUDACC_RTC__
namespace po {
using i64 = long;
}
#else
#include <math.h>

#include "common_src/error.h"
#endif
