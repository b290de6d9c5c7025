// How Winograd's algorithm divides a convolution.
//
// The targets are cut into tiles, and the tiles are taken a block at a time. A block's `spectrum`
// is its transform for a slab of channels, as [point][tile][channel]. A slab of source channels and
// one of target channels have their weights' spectrum as [point][source][target].
#pragma once

#include "cpu_src/ops/conv/layout.h"

namespace po::conv::winograd_parts {

// Channels, in slabs of whole vectors.
struct Slabs {
  Slabs() = default;
  Slabs(i64 channels, i64 most, int lanes)
      : channels(channels),
        width(even_piece(ceil_div(channels, lanes), most / lanes) * lanes),
        count(ceil_div(channels, width)) {}

  Range operator[](i64 index) const { return piece(index, width, channels); }

  i64 channels, width, count;
};

class Plan : public Correlation {
 public:
  // The thread count may change the tasks, but never the order of any sum.
  Plan(const Problem& problem, Direction direction, int item_size);
  // Cuts the work finer where there are more threads than tasks.
  void spread();

  i64 block_rows() const { return block[0] * block[1] * block[2] * block[3]; }
  // The distance between points, for `rows` of `width`. An odd number of cache lines spreads a
  // tile's points over the cache's sets.
  i64 point_step(i64 rows, i64 width) const {
    const i64 line = kCacheLine / item_size_;
    return (ceil_div(rows * width, line) | 1) * line;
  }
  i64 spectrum_size(i64 rows, i64 width) const { return points * point_step(rows, width); }

  Extent n{1, 1, 1, 1}, m{1, 1, 1, 1};  // A tile's points and targets, on each axis.
  i64 points;
  Extent tiles, block;
  i64 blocks;
  Slabs sources, targets;
  // Whether the data's spectra are made first and kept for all tasks, `chunk` blocks at a time.
  // A task then transforms the weights that it needs. Otherwise it is the other way round.
  bool shared;
  // Constant weights are transformed beforehand in either case, and so only once.
  bool constant_weights;
  i64 chunk;
  i64 shares = 1;  // Of the weight gradient.
  double cycles = kUnsuitable;

 private:
  void divide(bool shared);
  void cut_blocks(double most_rows);
  double estimate() const;

  Direction direction_;
  int item_size_, lanes_;
};

}  // namespace po::conv::winograd_parts
