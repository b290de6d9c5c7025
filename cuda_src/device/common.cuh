// Index arithmetic, wide loads and stores, and sums across a block.
#pragma once

#include "cuda_src/device/kernel.h"

#define PO_DEVICE __device__ __forceinline__
#ifndef PO_DECLARE_DYNAMIC_SHARED  // The simulator has its own of these.
#define PO_DECLARE_DYNAMIC_SHARED(name) extern __shared__ __align__(16) char name[]
#define PO_REQUIRE_ALIGNED(pointer, bytes)
#endif

namespace po::cuda {

inline constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
PO_DEVICE T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
PO_DEVICE T greater(T a, T b) {
  return a < b ? b : a;
}

// NVRTC has no INFINITY or NAN.
template <class T>
PO_DEVICE T infinity() {
  return __int_as_float(0x7f800000);
}

template <class T>
PO_DEVICE T not_a_number() {
  return __int_as_float(0x7fc00000);
}

PO_DEVICE unsigned high_product(unsigned a, unsigned b) { return __umulhi(a, b); }
PO_DEVICE unsigned long high_product(unsigned long a, unsigned long b) { return __umul64hi(a, b); }

template <class I>
PO_DEVICE I operator/(I n, const Divisor<I>& d) {
  return (high_product(Unsigned<I>(n), d.multiplier) + Unsigned<I>(n)) >> d.shift;
}

template <class I>
PO_DEVICE I ceil_div(I n, const Divisor<I>& d) {
  return (n + d.value - 1) / d;
}

// Takes the fastest-changing coordinate off a flat index.
template <class I>
PO_DEVICE I peel(I& index, const Divisor<I>& size) {
  const I rest = index / size, coordinate = index - rest * size.value;
  index = rest;
  return coordinate;
}

template <class I>
PO_DEVICE I peel(I& index, I size) {
  if (size == 1) return 0;
  const I rest = Unsigned<I>(index) / Unsigned<I>(size), coordinate = index - rest * size;
  index = rest;
  return coordinate;
}

// N neighbouring values, which one instruction loads or stores. N * sizeof(T) is at most 16.
template <class T, int N>
struct __align__(N * sizeof(T)) Pack {
  T at[N];
};

// The address must be a multiple of the pack's size.
template <int N, class T>
PO_DEVICE Pack<T, N> load_pack(const T* from) {
  PO_REQUIRE_ALIGNED(from, N * sizeof(T));
  return *reinterpret_cast<const Pack<T, N>*>(from);
}

template <int N, class T>
PO_DEVICE void store_pack(T* to, const Pack<T, N>& values) {
  PO_REQUIRE_ALIGNED(to, N * sizeof(T));
  *reinterpret_cast<Pack<T, N>*>(to) = values;
}

// The block's shared memory whose size the launch chose.
template <class T>
PO_DEVICE T* dynamic_shared() {
  PO_DECLARE_DYNAMIC_SHARED(bytes);
  return reinterpret_cast<T*>(bytes);
}

// Calls body(i) for each i < count, with neighbouring threads on neighbouring i.
template <class I, class Body>
PO_DEVICE void for_each_index(I count, const Body& body) {
  const Unsigned<I> step = Unsigned<I>(gridDim.x) * blockDim.x;
  for (Unsigned<I> i = Unsigned<I>(blockIdx.x) * blockDim.x + threadIdx.x; i < Unsigned<I>(count);
       i += step) {
    body(I(i));
  }
}

// The block is `width` columns, a power of two. The first `width` threads get their column's
// sum, in a fixed order. Every thread must call this; `scratch` holds kThreads values.
template <class T>
PO_DEVICE T column_sum(T value, int width, T* scratch) {
  for (int apart = kWarp / 2; apart >= width; apart /= 2) {
    value += __shfl_down_sync(kAllLanes, value, apart);
  }
  scratch[threadIdx.x] = value;
  __syncthreads();
  const int step = greater(width, kWarp);
  if (int(threadIdx.x) < width) {
    for (int i = threadIdx.x + step; i < kThreads; i += step) value += scratch[i];
  }
  __syncthreads();
  return value;
}

}  // namespace po::cuda
