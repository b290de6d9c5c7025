#pragma once

#include "cuda_src/device/kernel.h"

namespace po::cuda {

// What a thread loads at once: one value, or a pack along the positions or along the channels.
enum class SumItem { kOne, kPositions, kChannels };

// x is (outer, columns, inner) items. sums[part][c] = the sum of channel c over a part of the
// (outer, inner) positions.
template <class T>
struct SumByChannel {
  PO_KERNEL("channel_sum.cu", sum_by_channel);
  const T* x;
  T* sums;
  SumItem item;
  i64 columns, positions, part_size, tasks;
  Divisor<i64> inner, teams;  // `teams` blocks share a part.
  // A block is `width` columns by `rows` positions, which is 1 << rows_shift.
  Divisor<int> width;
  int rows, rows_shift;
  // What going `rows` positions on adds to the item's number and to its inner coordinate, and what
  // the number gains when that coordinate overflows.
  i64 item_step, inner_step, carry_step;
};

#ifndef __CUDACC_RTC__
class Session;

// Sums (outer, channels, inner) into `channels` values, in an order that the shape alone decides.
// `sums` is the start of an output or of workspace, and so is aligned.
template <class T>
void sum_channels(Session& session, const T* x, i64 outer, i64 channels, i64 inner, T* sums);
#endif

}  // namespace po::cuda
