// The part of CUDA C++ that our kernels use, for the host's compiler.
#pragma once

#include <cmath>
#include <csignal>
#include <cstring>

#include "threads.h"

// The headers then hide their host parts, as they do from NVRTC.
#define __CUDACC_RTC__

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one after another. The driver finds these by name, to fill them with NaN.
#define __shared__ static
#define PO_DECLARE_DYNAMIC_SHARED(name) char* const name = sim::position.dynamic_shared

#define threadIdx sim::position.thread
#define blockIdx sim::position.block
#define blockDim sim::position.block_size
#define gridDim sim::position.grid
#define __syncthreads() sim::barrier(__LINE__)
#define atomicCAS sim::compare_and_swap
#define __shfl_sync(mask, value, source) sim::value_of_lane(mask, value, (source) & 31)
#define __shfl_up_sync(mask, value, delta) sim::value_of_lane(mask, value, sim::lane() - (delta))
#define __shfl_down_sync(mask, value, delta) sim::value_of_lane(mask, value, sim::lane() + (delta))
#define __shfl_xor_sync(mask, value, bits) sim::value_of_lane(mask, value, sim::lane() ^ (bits))
// A card faults on a misaligned vector, and the host might not.
#define PO_REQUIRE_ALIGNED(pointer, bytes) \
  (reinterpret_cast<size_t>(pointer) % (bytes) ? void(std::raise(SIGSEGV)) : void())

using std::acos, std::acosh, std::asin, std::asinh, std::atan, std::atan2, std::atanh, std::ceil,
    std::copysign, std::cos, std::cosh, std::erf, std::erfc, std::exp, std::exp2, std::expm1,
    std::fabs, std::floor, std::fma, std::fmax, std::fmin, std::fmod, std::isfinite, std::isinf,
    std::isnan, std::signbit, std::cbrt, std::hypot, std::lgamma, std::log, std::log10, std::log1p,
    std::log2, std::pow, std::rint, std::round, std::sin, std::sinh, std::sqrt, std::tan, std::tanh,
    std::tgamma, std::trunc;

template <class T>
T rsqrt(T x) {
  return 1 / sqrt(static_cast<long double>(x));
}

inline void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }

inline unsigned __umulhi(unsigned a, unsigned b) { return static_cast<unsigned long>(a) * b >> 32; }

inline unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

inline float __int_as_float(int bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

namespace sim {

inline unsigned lane() { return position.thread_number % 32; }

template <class T>
T value_of_lane(unsigned mask, T value, unsigned source) {
  unsigned long bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle(mask, bits, source);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class Argument>
constexpr Entry entry(void (*kernel)(Argument)) {
  using Kernel = decltype(kernel);
  const auto call = [](void (*function)(), const void* argument) {
    reinterpret_cast<Kernel>(function)(*static_cast<const Argument*>(argument));
  };
  return {reinterpret_cast<void (*)()>(kernel), call, sizeof(Argument)};
}

}  // namespace sim
