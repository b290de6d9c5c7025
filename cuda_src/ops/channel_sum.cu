// Sums over all but one axis: a bias's gradient, and the second step of every split reduction.
//
// A block takes `width` neighbouring channels and one part of the positions. Its threads run
// along whichever of the two is contiguous.
#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {

template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_by_channel(const __grid_constant__ SumByChannel<T> a) {
  __shared__ double scratch[kThreads];
  const i64 columns = (a.channels + a.width - 1) / a.width;
  for (i64 task = blockIdx.x; task < columns * a.parts; task += gridDim.x) {
    const i64 part = task / columns, c = task % columns * a.width + threadIdx.x % a.width;
    const i64 end = c < a.channels ? lesser((part + 1) * a.part_size, a.positions) : 0;
    double sum = 0;
#pragma unroll 4
    for (i64 p = part * a.part_size + threadIdx.x / a.width; p < end; p += kThreads / a.width) {
      i64 outer = p;
      const i64 inner = peel(outer, a.inner);
      sum += a.x[(outer * a.channels + c) * a.inner.value + inner];
    }
    sum = column_sum(sum, a.width, scratch);
    if (int(threadIdx.x) < a.width && c < a.channels) a.sums[part * a.channels + c] = T(sum);
  }
}

}  // namespace po::cuda
