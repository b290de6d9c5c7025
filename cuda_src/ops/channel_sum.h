#pragma once

#include "cuda_src/device/kernel.h"

namespace po::cuda {

// The way in which a block's threads run through memory.
enum class SumWalk {
  kChannels,      // Channels are neighbours, and a column is one.
  kChannelPacks,  // A column is a pack of them.
  kPlanes,        // A channel's values are neighbours. A column is a channel, and an item a pack.
  kPlanesOfMany,  // The same with 64-bit indices.
};

// x is (outer, channels, inner). Block (i, part) takes `width` columns from i * width on, with
// `rows` threads for each, and writes their sums over `part_size` of a column's items to
// sums[part].
template <class T>
struct SumByChannel {
  PO_KERNEL("channel_sum.cu", sum_by_channel);
  const T* x;
  T* sums;
  SumWalk walk;
  i64 columns, items, part_size;
  int rows, rows_bits, width_bits;  // The bits are exponents of two.
  // The rest is for planes, each of which is covered by `packs` aligned packs.
  i64 inner, size, packs;
  Divisor<int> narrow_packs;
  // What going `rows` items on adds to the place in x and to the place within the plane, and what
  // the first gains when the second overflows.
  i64 step, inner_step, carry_step;
};

#ifndef __CUDACC_RTC__
class Session;

// Sums (outer, channels, inner) into `channels` values, in an order that the shape alone decides.
// `sums` is the start of an output or of workspace, and so is aligned.
template <class T>
void sum_channels(Session& session, const T* x, i64 outer, i64 channels, i64 inner, T* sums);
#endif

}  // namespace po::cuda
