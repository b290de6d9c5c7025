#pragma once

#include "device/kernel.h"

namespace po::cuda {

// The data is a matrix with a row for each (outer, channel), and `inner` columns.
template <class T>
struct Lrn {
  const T *x, *dy;
  T* result;
  i64 rows, inner;
  Divisor<i64> channels;
  i64 below, above;  // Channel c sums the channels from c - below to c + above.
  T gain, k;
  T beta, beta_rest;  // The second is what rounding to T took off the first.
};

// Elements of a tile for each thread. Three tiles fill 36 KB of shared memory.
template <class T>
inline constexpr int kLrnDepth = 48 / sizeof(T);

// A tile has `width` columns, and `own_rows` rows between its two halos.
template <class T, bool Gradient>
struct LrnTiled {
  PO_KERNEL(lrn, lrn_tiled);
  Lrn<T> lrn;
  i64 column_tiles, tiles;
  int width, own_rows;
};

enum class LrnStep { kWindowSum, kForward, kShares, kGradient };

template <class T>
struct LrnUntiled {
  PO_KERNEL(lrn, lrn_untiled);
  Lrn<T> lrn;
  T* shares;
  Divisor<i64> inner;
  LrnStep step;
};

}  // namespace po::cuda
