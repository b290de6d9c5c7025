// Sums over all but one axis: a bias's gradient, and the second step of every split reduction.
//
// A block takes `width` neighbouring columns and one part of the positions. Its threads run along
// whichever of the two is contiguous.
#include "cuda_src/device/common.cuh"
#include "cuda_src/ops/channel_sum.h"

namespace po::cuda {

// An item is `Values` neighbours in memory, and a column is `Sums` channels.
template <int Values, int Sums, class T>
PO_DEVICE void sum_columns(const SumByChannel<T>& a, double* scratch) {
  int row = threadIdx.x;
  const int own = peel(row, a.width), width = a.width.value;
  for (i64 task = blockIdx.x; task < a.tasks; task += gridDim.x) {
    i64 part = task;
    const i64 column = peel(part, a.teams) * width + own;
    const i64 end = column < a.columns ? lesser((part + 1) * a.part_size, a.positions) : 0;
    const i64 first = part * a.part_size + row;
    i64 outer = first, inner = peel(outer, a.inner);
    i64 item = (outer * a.columns + column) * a.inner.value + inner;
    double sums[Sums] = {};
#pragma unroll 4
    for (i64 left = greater<i64>(end - first + a.rows - 1, 0) >> a.rows_shift; left > 0; --left) {
      const Pack<T, Values> terms = load_pack<Values>(a.x + item * Values);
#pragma unroll
      for (int k = 0; k < Values; ++k) sums[k % Sums] += terms.at[k];
      item += a.item_step, inner += a.inner_step;
      if (inner >= a.inner.value) inner -= a.inner.value, item += a.carry_step;
    }
    Pack<T, Sums> totals;
#pragma unroll
    for (int k = 0; k < Sums; ++k) {
      totals.at[k] = width == kThreads ? sums[k] : column_sum(sums[k], width, scratch);
    }
    if (row == 0 && column < a.columns)
      store_pack(a.sums + (part * a.columns + column) * Sums, totals);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sum_by_channel(const __grid_constant__ SumByChannel<T> a) {
  __shared__ double scratch[kThreads];
  if (a.item == SumItem::kOne) return sum_columns<1, 1>(a, scratch);
  if (a.item == SumItem::kPositions) return sum_columns<kPack<T>, 1>(a, scratch);
  sum_columns<kPack<T>, kPack<T>>(a, scratch);
}

}  // namespace po::cuda
