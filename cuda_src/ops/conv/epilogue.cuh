// Applies an activation to the sums in a thread's registers.
#pragma once

#include "cuda_src/ops/activations.cuh"
#include "cuda_src/ops/conv/epilogue.h"

namespace po::cuda {

template <class T, int N>
PO_DEVICE void activate_all(const activations::Function& function, T (&sums)[N]) {
  using activations::Kind;
  if (function.kind == Kind::kNone) return;
  if (function.kind == Kind::kRelu) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] = activated({Kind::kRelu, 0}, sums[i]);
    return;
  }
  // Unrolling every formula for every sum would make a huge kernel, and a loop cannot index
  // registers. So each turn takes the first few sums, and puts their results at the end.
  constexpr int kEach = sizeof(T) == 4 && N % 4 == 0 ? 4 : 1;
#pragma unroll 1
  for (int turn = 0; turn < N / kEach; ++turn) {
    T results[kEach];
    activations::with_formula<T, T, ScalarMath<T>>(function, [&](auto formula) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) results[i] = formula.value(sums[i]);
    });
#pragma unroll
    for (int i = 0; i < N - kEach; ++i) sums[i] = sums[i + kEach];
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[N - kEach + i] = results[i];
  }
}

}  // namespace po::cuda
