#pragma once

#include "common_src/ops/grid_sample.h"
#include "cuda_src/device/kernel.h"

namespace po::cuda {

// Channels that one thread takes, so that they share the work on a point's taps.
inline constexpr int kGridChannels = 4;
// The points that one block sorts.
inline constexpr int kGridRun = 2048;
inline constexpr int kGridStartsEach = 8;
// Sorted runs that a pass of the sort merges.
inline constexpr int kGridMergeWays = 8;

// x or y, as (sample, channel, position).
struct GridLayout {
  i64 sample, channel, position;  // Strides.
  Divisor<i64> positions;
};

template <class T>
struct GridProblem {
  grid::Axis<T> axes[grid::kMostRank];
  GridLayout x, y;
  const T* grid;
  i64 batch, channels;
  Divisor<i64> groups;  // Of kGridChannels.
  int rank;
  bool channels_last;
};

template <class T>
struct GridSample {
  PO_KERNEL("grid_sample.cu", grid_sample);
  GridProblem<T> problem;
  const T* x;
  T* y;
};

template <class T>
struct GridSlopes {
  PO_KERNEL("grid_sample.cu", grid_slopes);
  GridProblem<T> problem;
  const T *x, *dy;
  T* result;
};

// A key has a point's anchor in its upper half, and the point's number in its lower.
template <class T>
struct GridKeys {
  PO_KERNEL("grid_sample.cu", grid_keys);
  GridProblem<T> problem;
  i64* keys;          // [sample][point], sorted in runs of kGridRun.
  Divisor<i64> runs;  // In one sample.
};

struct GridMerge {
  PO_KERNEL("grid_sample.cu", grid_merge);
  const i64* from;
  i64* to;
  i64 count, run;  // `run` is a power of two.
  Divisor<i64> points;
};

struct GridStarts {
  PO_KERNEL("grid_sample.cu", grid_starts);
  const i64* keys;
  int* starts;  // [sample][pixel, and one more]: how many points have an earlier anchor.
  i64 threads;
  int points, slots;
  Divisor<i64> warps;  // For one sample.
};

template <class T>
struct GridCollect {
  PO_KERNEL("grid_sample.cu", grid_collect);
  GridProblem<T> problem;
  const i64* keys;
  const int* starts;
  const T* dy;
  T* dx;
};

}  // namespace po::cuda
