// The launch of a kernel that uses ops/elementwise.cuh.
#pragma once

#include "cuda_src/host/launch.h"

namespace po::cuda {

// Two packs for each thread, which halves the share of the instructions that start it.
template <class T>
i64 blocks_for_packs(i64 size) {
  return blocks_for(ceil_div(size, 2 * kPack<T>));
}

}  // namespace po::cuda
