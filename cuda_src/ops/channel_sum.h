#pragma once

#include "cuda_src/device/kernel.h"

namespace po::cuda {

// sums[part][c] = the sum of x[:, c, :] over a part of its (outer, inner) positions.
template <class T>
struct SumByChannel {
  PO_KERNEL("channel_sum.cu", sum_by_channel);
  const T* x;
  T* sums;
  i64 channels, positions, parts, part_size;
  Divisor<i64> inner;
  int width;  // Channels in a block.
};

#ifndef __CUDACC_RTC__
class Session;

// Sums (outer, channels, inner) into `channels` values, in an order that the shape alone decides.
template <class T>
void sum_channels(Session& session, const T* x, i64 outer, i64 channels, i64 inner, T* sums);
#endif

}  // namespace po::cuda
