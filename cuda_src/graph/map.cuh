// The "CUDA" mode's elementwise kernel: a thread for each element of some strided arrays.
//
// Python writes the Body and packs the arguments (pytensor_ops/cuda/_generated.py), so every field
// here and in this folder's other structs is a multiple of 8 bytes.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

// The axes of some arrays, from the innermost outwards, with strides in bytes.
template <int kArrays, int kRank>
struct Walk {
  i64 rank;
  struct {
    Divisor<i64> size;
    i64 strides[kArrays];
  } axes[kRank];

  PO_DEVICE void advance(char* (&at)[kArrays], i64 index) const {
    for (int d = 0; d < rank; ++d) {
      // Dense arrays have one axis, and so need no division.
      const i64 coordinate = d + 1 < rank ? peel(index, axes[d].size) : index;
#pragma unroll
      for (int k = 0; k < kArrays; ++k) at[k] += coordinate * axes[d].strides[k];
    }
  }
};

template <class Body>
struct MapArguments {
  char* arrays[Body::kArrays];
  i64 values[Body::kValues];  // Scalars from the host, each in the low bytes.
  i64 size;
  Walk<Body::kArrays, Body::kRank> walk;
};

template <class Body>
__global__ void __launch_bounds__(kThreads) map(const __grid_constant__ MapArguments<Body> a) {
  for_each_index(a.size, [&](i64 i) {
    char* at[Body::kArrays];
#pragma unroll
    for (int k = 0; k < Body::kArrays; ++k) at[k] = a.arrays[k];
    a.walk.advance(at, i);
    Body::apply(at, a.values, i);
  });
}

// Leaves a check's number in the function's status word, unless an earlier check has failed.
PO_DEVICE void report(i64 status, i64 number) {
  atomicCAS(reinterpret_cast<unsigned long long*>(status), 0, number);
}

}  // namespace po::cuda
