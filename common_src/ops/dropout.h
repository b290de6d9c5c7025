// Dropout. Whether an element survives follows from the key and its index alone, on every device.
// So no mask is stored: the gradient is the same operation on dy.
#pragma once

#include "common_src/base.h"

namespace po::dropout {

// Element i of a group takes the first word of the group's block i, and element kBlocks + i the
// second. That fills whole vectors of any width.
inline constexpr int kBlocks = 64, kGroup = 2 * kBlocks;

// Threefry2x32-13 (Salmon, Moraes, Dror and Shaw, 2011) turns N counters into N random blocks, in
// place. Unlike Philox it needs no wide product, so it vectorises. W is `unsigned`, or a vector.
template <int N, class W>
inline void threefry(const int* key, W (&first)[N], W (&second)[N]) {
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  const unsigned keys[] = {unsigned(key[0]), unsigned(key[1]),
                           unsigned(key[0] ^ key[1] ^ 0x1BD11BDA)};
#ifdef __CUDA_ARCH__
#pragma unroll
#else
#pragma GCC unroll 13
#endif
  for (unsigned round = 0; round < 13; ++round) {
    const unsigned turn = kRotations[round % 8], stage = round / 4;
    for (int n = 0; n < N; ++n) {
      if (round % 4 == 0) first[n] += keys[stage % 3], second[n] += keys[(stage + 1) % 3] + stage;
      first[n] += second[n];
      second[n] = (second[n] << turn | second[n] >> (32 - turn)) ^ first[n];
    }
  }
}

// An element survives if the low 31 bits of its word are above `limit`, and is then scaled.
template <class T>
struct Rule {
  static constexpr int kLowBits = 0x7fffffff;

  // Python has checked the rate. Any other must still convert safely.
  explicit Rule(T rate)
      : limit(rate >= 0 && rate < 1 ? int(rate * T(0x1p31)) - 1 : kLowBits),
        scale(rate < 1 ? 1 / (1 - rate) : 0) {}

  int limit;
  T scale;
};

}  // namespace po::dropout

#ifndef __CUDACC_RTC__
#include "common_src/operation.h"

namespace po::dropout {

inline void infer(const po_call& call) {
  const po_tensor& x = call.inputs[0];
  require_type(call.inputs[1], "rate", x.dtype, 0);
  require_like(call.inputs[2], "the key", kDtype<int>, {2});
  set_output(call, 0, x.dtype, x);
}

PO_VALIDATION("dropout", infer);

}  // namespace po::dropout
#endif
