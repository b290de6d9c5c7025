// For kernels that keep small arrays in registers, which every index must be a constant for.
#pragma once

#include "cuda_src/device/common.cuh"

#define PO_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace po::cuda {

// Whether 0 <= i < size, in one comparison.
PO_DEVICE bool is_below(int i, int size) { return unsigned(i) < unsigned(size); }

}  // namespace po::cuda
