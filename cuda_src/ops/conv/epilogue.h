// What follows a convolution's sums: a bias, a residual and an activation, in that order.
#pragma once

#include "common_src/ops/activations.h"
#include "cuda_src/device/kernel.h"

namespace po::cuda {

// Either pointer may be null. `added` is laid out like the result.
template <class T>
struct ConvEpilogue {
  const T *bias, *added;
  activations::Function activation;
};

// The arrays are (outer, channels, inner). `sums` holds `parts` of them.
template <class T>
struct FinishConv {
  PO_KERNEL("conv/epilogue.cu", finish_conv);
  const T* sums;
  T* result;
  ConvEpilogue<T> epilogue;
  i64 parts, size;
  Divisor<i64> channels, inner;
  bool packed;       // Whether the sums, the result and what is added can move as packs.
  bool packed_bias;  // Whether the bias of each pack is a pack too.
};

#ifndef __CUDACC_RTC__
class Session;

// One pass that adds up the parts of a split sum and applies the epilogue.
template <class T>
void finish_sums(Session&, const T* sums, i64 parts, const ChannelView&, const ConvEpilogue<T>&,
                 T* result);
#endif

}  // namespace po::cuda
