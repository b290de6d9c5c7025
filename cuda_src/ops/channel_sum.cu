// Sums over all but one axis: a bias's gradient, and the second step of every split reduction.
//
// A block takes a few neighbouring columns and one part of their items. Its threads run along
// whichever of the two is contiguous, and sum in double.
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/channel_sum.h"
#include "cuda_src/ops/team_sum.cuh"
#include "cuda_src/ops/whole_packs.cuh"

namespace po::cuda {

// A column is N channels.
template <int N, class T>
PO_DEVICE void sum_across_channels(const SumByChannel<T>& a, double* scratch) {
  const int width = 1 << a.width_bits, own = threadIdx.x & (width - 1);
  const int row = threadIdx.x >> a.width_bits;
  const i64 first_column = i64{blockIdx.x} << a.width_bits, channels = a.columns * N;
  const int columns = lesser<i64>(a.columns - first_column, width);
  const i64 first = blockIdx.y * a.part_size;
  const i64 items = own < columns ? lesser(a.part_size, a.items - first) : 0;
  i64 at = (first + row) * channels + (first_column + own) * N;
  double sums[N] = {};
#pragma unroll 4
  for (i64 left = (items - row + a.rows - 1) >> a.rows_bits; left > 0; --left) {
    const Pack<T, N> terms = load_pack<N>(a.x + at);
    PO_EACH(k, N) sums[k] += terms.at[k];
    at += a.rows * channels;
  }
  T* const results = a.sums + blockIdx.y * channels + first_column * N;
  if (a.rows == 1) {
    Pack<T, N> totals;
    PO_EACH(k, N) totals.at[k] = sums[k];
    if (own < columns) store_output(results + own * N, totals);
    return;
  }

  // Each warp, or each row of several warps, leaves one line of sums in `scratch`.
#pragma unroll 1
  for (int apart = kWarp / 2; apart >= width; apart /= 2) {
    PO_EACH(k, N) sums[k] += __shfl_down_sync(kAllLanes, sums[k], apart);
  }
  const int line = greater(width, kWarp);
  PO_EACH(k, N) scratch[threadIdx.x * N + k] = sums[k];
  __syncthreads();
#pragma unroll 1
  for (int channel = threadIdx.x; channel < columns * N; channel += kThreads) {
    double total = 0;
#pragma unroll 2
    for (int i = channel; i < kThreads * N; i += line * N) total += scratch[i];
    results[channel] = total;
  }
}

// A team reads the aligned packs that cover its channel's planes. If `Ragged`, a pack may also hold
// values of other planes, which are left out.
template <bool Ragged, class I, class T>
PO_DEVICE double sum_planes(const SumByChannel<T>& a, I channel, I item, I end) {
  constexpr int N = kPack<T>;
  const I inner = a.inner, in_whole_packs = I(a.size) & -N;
  I outer = item, within;
  if constexpr (sizeof(I) == 4) within = N * peel(outer, a.narrow_packs);
  if constexpr (sizeof(I) == 8) within = N * peel(outer, a.packs);
  Unsigned<I> at = (Unsigned<I>(outer) * I(a.columns) + channel) * inner + within;
  double sum = 0;
#pragma unroll 4
  for (I left = (end - item + a.rows - 1) >> a.rows_bits; left > 0; --left) {
    const Unsigned<I> pack = Ragged ? at - at % N : at, place = within + pack - at;
    Pack<T, N> terms{};
    if (!Ragged || I(pack) < in_whole_packs) terms = load_pack<N>(a.x + pack);
    PO_EACH(k, N) sum += !Ragged || place + k < Unsigned<I>(inner) ? terms.at[k] : 0;
    at += I(a.step), within += I(a.inner_step);
    if (within >= N * I(a.packs)) within -= N * I(a.packs), at += I(a.carry_step);
  }
  if (Ragged && item == 0 && end > 0) {
    // The array may end within a pack.
    const I plane_end = I(a.size) - (I(a.columns) - 1 - channel) * inner;
#pragma unroll 1
    for (I i = greater(plane_end - inner, in_whole_packs); i < plane_end; ++i) sum += a.x[i];
  }
  return sum;
}

template <class I, class T>
PO_DEVICE void sum_along_planes(const SumByChannel<T>& a, double* scratch) {
  const int member = threadIdx.x & (a.rows - 1);
  const I channel = (I(blockIdx.x) << a.width_bits) + (threadIdx.x >> a.rows_bits);
  const I first = blockIdx.y * I(a.part_size);
  const I end = channel < I(a.columns) ? lesser(first + I(a.part_size), I(a.items)) : 0;
  const double own = sizeof(I) == 4 && a.inner % kPack<T> == 0
                         ? sum_planes<false, I>(a, channel, first + member, end)
                         : sum_planes<true, I>(a, channel, first + member, end);
  const double total = team_sum(own, a.rows, scratch);
  if (member == 0 && channel < I(a.columns)) a.sums[blockIdx.y * I(a.columns) + channel] = total;
}

template <class T>
__global__ void __launch_bounds__(kThreads, 4)
    sum_by_channel(const __grid_constant__ SumByChannel<T> a) {
  __shared__ __align__(16) double scratch[kThreads * kPack<T>];
  if (a.walk == SumWalk::kChannelPacks) return sum_across_channels<kPack<T>>(a, scratch);
  if (a.walk == SumWalk::kPlanes) return sum_along_planes<int>(a, scratch);
  if (a.walk == SumWalk::kChannels) return sum_across_channels<1>(a, scratch);
  sum_along_planes<i64>(a, scratch);
}

}  // namespace po::cuda
