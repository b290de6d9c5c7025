// An optimiser's step for all of its parameters, as rows of a table.
#pragma once

#include "common_src/ops/optim.h"
#include "cuda_src/graph/table.cuh"

namespace po::cuda {

// Every array is aligned to a pack.
template <class T, optim::Rule kRule, int kSlots>
struct OptimiserRow {
  using Shared = optim::Coefficients<T>;
  i64 settings_length;
  const double* settings;
  const T* gradient;
  const T* from[1 + kSlots];  // The parameter and its state.
  T* to[1 + kSlots];
  // Adam's count of steps, or null. It is never written in place, as other blocks read it.
  const i64* count;
  i64* next_count;

  template <int N>
  PO_DEVICE void update(const optim::Coefficients<T>& c, i64 i) const {
    const Pack<T, N> gradients = load_pack<N>(gradient + i);
    Pack<T, N> packs[1 + kSlots];
#pragma unroll
    for (int s = 0; s <= kSlots; ++s) packs[s] = load_pack<N>(from[s] + i);
#pragma unroll
    for (int e = 0; e < N; ++e) {
      T values[1 + optim::kMostSlots] = {};
#pragma unroll
      for (int s = 0; s <= kSlots; ++s) values[s] = packs[s].at[e];
      optim::update(kRule, kSlots, c, gradients.at[e], values, [](T v) { return sqrt(v); });
#pragma unroll
      for (int s = 0; s <= kSlots; ++s)
        packs[s].at[e] = s ? optim::without_subnormals<T>(values[s]) : values[s];
    }
#pragma unroll
    for (int s = 0; s <= kSlots; ++s) store_pack(to[s] + i, packs[s]);
  }

  PO_DEVICE void apply(i64 start, int bytes, Shared& shared) const {
    // By one thread, since most cards are slow at float64.
    if (threadIdx.x == 0) {
      const i64 step = count ? *count + 1 : 0;
      shared = optim::coefficients<T>(settings, settings_length, step);
      if (count && start == 0) *next_count = step;
    }
    __syncthreads();
    const optim::Coefficients<T> c = shared;
    __syncthreads();
    const i64 first = start / sizeof(T);
    const int size = bytes / sizeof(T), packs = size / kPack<T>;
    for (int i = threadIdx.x; i < packs; i += kThreads) update<kPack<T>>(c, first + i * kPack<T>);
    if (const int i = packs * kPack<T> + threadIdx.x; i < size) update<1>(c, first + i);
  }
};

}  // namespace po::cuda
