// What every kernel's header needs. NVRTC and the host's compiler both read the headers.
//
// A kernel takes one struct, by value. The struct has the kernel's template parameters, and
// names its file and function, so that a launcher needs nothing but the struct.
#pragma once

#include "common_src/base.h"

#define PO_KERNEL(file, function) \
  static constexpr const char *kFile = "cuda_src/ops/" file, *kFunction = #function

namespace po::cuda {

// The usual size of a block. A launch may choose another: see Launch in host/session.h.
inline constexpr int kThreads = 256;
inline constexpr int kWarp = 32;
// The values that the widest load takes.
template <class T>
inline constexpr int kPack = 16 / sizeof(T);

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

// Kernels that do much index arithmetic take its type: int where all sizes allow, else i64.
// Offsets are unsigned, so that they may pass through the padding and wrap.
template <class I>
struct UnsignedOf;
template <>
struct UnsignedOf<int> {
  using Type = unsigned;
};
template <>
struct UnsignedOf<i64> {
  using Type = unsigned long;
};
template <class I>
using Unsigned = typename UnsignedOf<I>::Type;

// Division by a multiplication and a shift, for dividends that are not negative.
template <class I>
struct Divisor {
  I value;
  Unsigned<I> multiplier;
  int shift;
};

}  // namespace po::cuda
