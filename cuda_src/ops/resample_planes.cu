// Resizing, adaptive averaging and their gradients in one launch, for small planes of float32.
#include "cuda_src/device/unroll.cuh"
#include "cuda_src/ops/resample_planes.h"
#include "cuda_src/ops/team_sum.cuh"

namespace po::cuda {

template <int N, int kTaps>
PO_DEVICE void apply_taps(const PlanePass& pass, const PlaneTaps* table, float* to,
                          const float* from, int outer, int inner) {
  const int from_size = pass.from_length * inner, to_size = pass.length * inner;
  for_each_in_block(pass.positions.value * pass.groups, [&](int group) {
    const int position = peel(group, pass.positions), o = position / pass.inner_positions;
    const PlaneTaps taps = table[o];
    // A pointer for each tap leaves the loop one addition for each address.
    const float* sources[kTaps];
    PO_EACH(k, kTaps) {
      sources[k] = from + (group * from_size + (taps.first + k - o) * inner + position * N);
    }
    float* target = to + (group * to_size + position * N);
    const int from_step = pass.groups * from_size, to_step = pass.groups * to_size;
    const auto write_next = [&] {
      Pack<float, N> sums{};
#pragma unroll
      for (int k = 0; k < kTaps; ++k) {
        // A weight of zero would turn an infinity into NaN.
        if (taps.weights[k] == 0) continue;
        const Pack<float, N> values = load_pack<N>(sources[k]);
#pragma unroll
        for (int i = 0; i < N; ++i) sums.at[i] += taps.weights[k] * values.at[i];
      }
      store_pack(target, sums);
      target += to_step;
      PO_EACH(k, kTaps) sources[k] += from_step;
    };
    int left = outer - group;
    // Single elements of few taps would spend most on the loop itself.
    if constexpr (N == 1 && kTaps == 2) {
#pragma unroll 1
      for (; left > 3 * pass.groups; left -= 4 * pass.groups) PO_EACH(u, 4) write_next();
    }
#pragma unroll 1
    for (; left > 0; left -= pass.groups) write_next();
  });
}

PO_DEVICE void resample_pass(const PlanePass& pass, const PlaneTaps* table, float* to,
                             const float* from, int planes) {
  const int outer = planes * pass.plane_outer, inner = pass.inner;
  const bool in_packs = inner % 4 == 0;
  if (in_packs && pass.most_taps <= 2) return apply_taps<4, 2>(pass, table, to, from, outer, inner);
  if (in_packs) return apply_taps<4, kPlaneTaps>(pass, table, to, from, outer, inner);
  if (pass.most_taps <= 2) return apply_taps<1, 2>(pass, table, to, from, outer, inner);
  // A constant stride saves each tap's address.
  if (inner == 1) return apply_taps<1, kPlaneTaps>(pass, table, to, from, outer, 1);
  apply_taps<1, kPlaneTaps>(pass, table, to, from, outer, inner);
}

__global__ void __launch_bounds__(kPlaneThreads)
    resample_planes(const __grid_constant__ ResamplePlanes a) {
  const BlockPlanes block(a.planes);
  const float* const staged = block.stage(a.from);
  float* const between = block.after_staged<float>();
  __syncthreads();
  resample_pass(a.passes[0], a.taps, between, staged, block.count);
  __syncthreads();
  resample_pass(a.passes[1], a.taps + a.passes[0].length, a.to + block.first * a.planes.to_size,
                between, block.count);
}

__global__ void __launch_bounds__(kPlaneThreads)
    average_planes(const __grid_constant__ AveragePlanes a) {
  const BlockPlanes block(a.planes);
  const float* const staged = block.stage(a.from);
  float* const to = a.to + block.first * a.planes.to_size;
  const int size = a.planes.from_size, team = 1 << a.team_bits, member = threadIdx.x & (team - 1);
  __syncthreads();
#pragma unroll 1
  for (int first = 0; first < block.count; first += kPlaneThreads >> a.team_bits) {
    const int plane = first + (threadIdx.x >> a.team_bits), end = plane < block.count ? size : 0;
    float sum = 0;
    // Each term is scaled first, so that only a mean that is too large can overflow.
    const float* const own = staged + plane * size;
#pragma unroll 1
    for (const float* at = own + member; at < own + end; at += team) sum += a.share * *at;
    sum = sum_within_warp(sum, team);
    if (member == 0 && end > 0) to[plane] = sum;
  }
}

}  // namespace po::cuda
