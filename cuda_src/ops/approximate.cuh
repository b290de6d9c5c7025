// The card's approximate functions, which the simulator computes exactly.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

PO_DEVICE float reciprocal(float x) { return 1 / x; }

// Each is one instruction on a card, for normal numbers only, and errs by at most two units in the
// last place. For the logarithm, the argument must be near 1, and the error is 2**-22.
#ifdef __CUDA_ARCH__
#define PO_QUICK(name, instruction)                                 \
  PO_DEVICE float quick_##name(float x) {                           \
    asm(#instruction ".approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x)); \
    return x;                                                       \
  }
#else
#define PO_QUICK(name, instruction) \
  PO_DEVICE float quick_##name(float x) { return name(x); }
#endif
PO_QUICK(sqrt, sqrt)
PO_QUICK(rsqrt, rsqrt)
PO_QUICK(log2, lg2)
PO_QUICK(exp2, ex2)
PO_QUICK(reciprocal, rcp)

}  // namespace po::cuda
