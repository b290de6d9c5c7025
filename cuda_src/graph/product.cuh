// Batched matrix products with any strides, for integers and for when cuBLAS is absent.
//
// A block takes a 64x64 tile of a result through shared memory, and each thread 4x4 elements.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

inline constexpr int kProductTile = 64, kProductDepth = 16, kProductLanes = 16;

template <class T>
struct Factor {
  const T* data;
  // `outer` is the axis that the result keeps. Strides are in elements.
  i64 outer_size, batch_stride, outer_stride, inner_stride;

  PO_DEVICE void stage(T (&tile)[kProductDepth][kProductTile + 1], i64 batch, i64 outer, i64 inner,
                       i64 depth) const {
    for (int e = threadIdx.x; e < kProductDepth * kProductTile; e += kThreads) {
      // Neighbouring threads read neighbouring elements.
      const int k = inner_stride == 1 ? e % kProductDepth : e / kProductTile;
      const int i = inner_stride == 1 ? e / kProductDepth : e % kProductTile;
      const bool real = outer + i < outer_size && inner + k < depth;
      tile[k][i] =
          real
              ? data[batch * batch_stride + (outer + i) * outer_stride + (inner + k) * inner_stride]
              : T(0);
    }
  }
};

template <class T>
struct ProductArguments {
  T* result;
  i64 batches, depth;
  Factor<T> left, right;
};

template <class T>
__global__ void __launch_bounds__(kThreads) product(const __grid_constant__ ProductArguments<T> a) {
  constexpr int kEach = kProductTile / kProductLanes;
  __shared__ T left[kProductDepth][kProductTile + 1], right[kProductDepth][kProductTile + 1];
  const i64 rows = a.left.outer_size, columns = a.right.outer_size;
  const i64 down = (rows + kProductTile - 1) / kProductTile;
  const i64 along = (columns + kProductTile - 1) / kProductTile;
  const int y = threadIdx.x / kProductLanes, x = threadIdx.x % kProductLanes;
  for (i64 tile = blockIdx.x; tile < a.batches * down * along; tile += gridDim.x) {
    i64 batch = tile;
    const i64 column = peel(batch, along) * kProductTile, row = peel(batch, down) * kProductTile;
    T sums[kEach][kEach] = {};
    for (i64 inner = 0; inner < a.depth; inner += kProductDepth) {
      a.left.stage(left, batch, row, inner, a.depth);
      a.right.stage(right, batch, column, inner, a.depth);
      __syncthreads();
#pragma unroll 4
      for (int k = 0; k < kProductDepth; ++k) {
#pragma unroll
        for (int e = 0; e < kEach * kEach; ++e) {
          const int i = e / kEach, j = e % kEach;
          sums[i][j] += left[k][y + i * kProductLanes] * right[k][x + j * kProductLanes];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int e = 0; e < kEach * kEach; ++e) {
      const i64 i = row + y + e / kEach * kProductLanes, j = column + x + e % kEach * kProductLanes;
      if (i < rows && j < columns) {
        a.result[(batch * rows + i) * columns + j] = sums[e / kEach][e % kEach];
      }
    }
  }
}

}  // namespace po::cuda
