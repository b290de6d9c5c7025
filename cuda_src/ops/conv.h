#pragma once

#include "cuda_src/ops/conv/epilogue.h"

namespace po::cuda {

// A block's share of the matrix product, and a thread's share of that.
struct Tile {
  int rows, columns;
  int depth;  // Steps of the sum in shared memory at once, for float32. float64 has at most 8.
  int thread_rows, thread_columns;
};

// Two blocks of any of these fit a multiprocessor's registers. The first is for float32 only.
inline constexpr Tile kTiles[] = {
    {128, 128, 8, 8, 8}, {128, 64, 8, 8, 4}, {64, 64, 16, 4, 4},
    {128, 32, 16, 4, 4}, {256, 8, 8, 1, 8},
};
// The only one with 64-bit indices, whose tables are twice as large.
inline constexpr int kWideTile = 2;

// A pass reads a source and fills a target: x and y, or dy and dx for the input gradient.
// The weight gradient has the forward pass's geometry, and reads the target too.
enum class Direction { kForward, kInput, kWeight };

// Strides, in elements.
template <class I>
struct DataStrides {
  Unsigned<I> sample, group, channel, axes[3];
};

template <class I>
struct WeightStrides {
  Unsigned<I> origin, group, source_channel, target_channel, axes[3];
};

// The input gradient splits an axis into phases: targets a stride apart, which use the same taps.
template <class I>
struct ConvAxis {
  I source_size, target_size, kernel, stride, dilation, before;
  I phases;
  Divisor<I> members;          // Targets in the longest phase.
  I target_step, source_step;  // From one member to the next.
  I tap_step, tap_shift;       // From one tap of a phase to the next, and what it does to a source.
};

template <class T, class I>
struct Conv {
  const T *a, *b;
  T* c;
  ConvEpilogue<T> epilogue;  // Empty where the sum is split.
  ConvAxis<I> axes[3];
  DataStrides<I> source, target;
  WeightStrides<I> weights;
  I batch, source_channels, columns;  // Columns are the target channels of a group.
  Unsigned<I> b_group, b_column, c_group, c_column;
  // Each split of the sum has a C of its own, `c_size` further on.
  i64 row_tiles, column_tiles, splits, split_steps, c_size;
  i64 first_tile;  // That of block 0.
  Direction direction;
  bool channels_last;
};

// `AlongRows` is whether neighbouring rows of A, not neighbouring steps, are close in memory.
template <class T, class I, int TileIndex, bool AlongRows>
struct ConvProduct {
  PO_KERNEL("conv.cu", conv_product);
  Conv<T, I> conv;
};

}  // namespace po::cuda
