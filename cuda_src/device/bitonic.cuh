// A block's sort in shared memory.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

// Sorts two keys for each thread with a bitonic network, so the block's size must be a power of
// two. It starts and ends with a barrier.
template <class Key>
PO_DEVICE void sort_in_block(Key* keys) {
  const int t = threadIdx.x, size = 2 * blockDim.x;
  __syncthreads();
  for (int half = 1; half < size; half *= 2) {
#pragma unroll 1
    for (int apart = half; apart > 0; apart /= 2) {
      const int low = t + (t & -apart);
      const Key left = keys[low], right = keys[low + apart];
      if ((right < left) == !(t & half)) keys[low] = right, keys[low + apart] = left;
      __syncthreads();
    }
  }
}

}  // namespace po::cuda
