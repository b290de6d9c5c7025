// The arguments of the norms' kernels. N is the number of values that a thread loads at once, and I
// the type of its indices.
#pragma once

#include "common_src/ops/norm.h"
#include "cuda_src/device/kernel.h"

namespace po::cuda {

// x as slabs, each a matrix of `width` columns. A thread keeps N columns and goes down the rows, so
// that it finds its channels and statistics once. A slab is either a sample, with a row for each
// `outer`, or one channel's `inner` values, folded so that its last row may be short.
template <class I>
struct NormStrips {
  Divisor<I> inner, channels, outer, samples, group_channels;
  I slab_size, width;
  Divisor<I> slab_strips;  // A strip is N columns of one slab.
  I strips;                // In all the slabs.
  // A block has 2^lane_bits strips, and the rest of its threads take turns at the rows.
  int lane_bits;
  Divisor<I> blocks_across;
  I parts;    // Blocks that share a strip's rows.
  int steps;  // Rows for each thread.
};

// Forward, the sums of x less its set's first value, and of the square of that. Backward, the sums
// of dz, and of dz times the normalised x.
template <class T, int N, class I>
struct SumNormStrips {
  PO_KERNEL("norm.cu", sum_norm_strips);
  norm::Problem<T> p;
  NormStrips<I> strips;
  // A cell is 2^cell_bits strips of one channel, or if this is negative one column.
  int cell_bits;
  bool rows_are_samples;  // A slab is then a stack, and each row has its own statistics.
  i64 cells;
  double* partial;  // (parts, cells, 2)
};

// The cells of a part are (blocks, rows, across, length). A total is over the parts, the rows and
// the length, and is made by 2^team_bits threads.
struct NormTotals {
  i64 count, terms;  // count = blocks * across
  Divisor<i64> across, rows, length;
  int team_bits;
};

// `means` is (sets, 2), or null: each set's backward sums, times the weight and over its size.
template <class T>
struct FinishNormSums {
  PO_KERNEL("norm.cu", finish_norm_sums);
  norm::Problem<T> p;
  NormTotals totals[2];  // For each set, and for each channel. The grid has a row for each.
  Divisor<i64> samples, channel_cells;
  i64 cells, group_channels;
  const double* partial;
  T* means;
  double share;  // One over the size of a set.
};

// Gives y, or else dx and any dresidual.
template <class T, int N, class I>
struct ApplyNormStrips {
  PO_KERNEL("norm.cu", apply_norm_strips);
  norm::Problem<T> p;
  NormStrips<I> strips;
  const T* means;
};

// Where a set is a row of channels, as in a layer norm, 2^team_bits threads sum it and then apply
// the result. This gives all but the parameters' gradients.
template <class T, int N, class I>
struct NormRows {
  PO_KERNEL("norm.cu", norm_rows);
  norm::Problem<T> p;
  Divisor<I> groups, samples;
  I sets;
  int length, team_bits;
  double share;
};

// For the mean, and for the variance.
template <class T>
struct RunningAverages {
  PO_KERNEL("norm.cu", running_averages);
  const T *old[2], *batch[2];
  T* result[2];
  i64 size;
  double old_share, batch_share[2];
};

}  // namespace po::cuda
