// Sums among a team: neighbouring threads of a block, whose number is a power of two.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

// Every member gets the sum. The whole warp must call this.
template <class T>
PO_DEVICE T sum_within_warp(T value, int team) {
#pragma unroll 1
  for (int apart = team / 2; apart > 0; apart /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, apart);
  }
  return value;
}

template <class T>
PO_DEVICE T sum_of_warp(T value) {
#pragma unroll
  for (int apart = kWarp / 2; apart > 0; apart /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, apart);
  }
  return value;
}

// For a team of up to kThreads. The whole block must call this, and `scratch` holds a value
// for each warp.
template <class T>
PO_DEVICE T team_sum(T value, int team, T* scratch) {
  value = sum_within_warp(value, lesser(team, kWarp));
  if (team <= kWarp) return value;
  if (threadIdx.x % kWarp == 0) scratch[threadIdx.x / kWarp] = value;
  __syncthreads();
  const int first = (threadIdx.x & -team) / kWarp;
  value = scratch[first];
#pragma unroll 1
  for (int warp = 1; warp < team / kWarp; ++warp) value += scratch[first + warp];
  __syncthreads();
  return value;
}

}  // namespace po::cuda
