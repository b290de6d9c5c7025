// Loads and stores of four floats that stay one instruction. The compiler takes those of common.cuh
// apart, and in a kernel with many branches it does not always put them together again.
#pragma once

#include "cuda_src/device/common.cuh"

namespace po::cuda {

// From an array that the kernel does not write, so the compiler may merge, move or drop the load.
template <int N, class T>
PO_DEVICE Pack<T, N> load_input(const T* from) {
#ifdef __CUDA_ARCH__
  if constexpr (N == 4) {
    Pack<float, 4> v;
    asm("ld.global.nc.v4.f32 {%0, %1, %2, %3}, [%4];"
        : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
        : "l"(from));
    return v;
  } else
#endif
    return load_pack<N>(from);
}

template <int N, class T>
PO_DEVICE Pack<T, N> load_output(const T* from) {
#ifdef __CUDA_ARCH__
  if constexpr (N == 4) {
    Pack<float, 4> v;
    asm volatile("ld.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(v.at[0]), "=f"(v.at[1]), "=f"(v.at[2]), "=f"(v.at[3])
                 : "l"(from)
                 : "memory");
    return v;
  } else
#endif
    return load_pack<N>(from);
}

template <int N, class T>
PO_DEVICE void store_output(T* to, const Pack<T, N>& v) {
#ifdef __CUDA_ARCH__
  if constexpr (N == 4) {
    asm volatile("st.global.v4.f32 [%0], {%1, %2, %3, %4};"
                 :
                 : "l"(to), "f"(v.at[0]), "f"(v.at[1]), "f"(v.at[2]), "f"(v.at[3])
                 : "memory");
  } else
#endif
    store_pack(to, v);
}

}  // namespace po::cuda
