// Cuts a Space into tiles of rows and columns, each small enough for the L1 cache.
//
// Tiles are numbered so that those which add to the same totals of a reduction are neighbours.
#pragma once

#include "common_src/arithmetic.h"
#include "cpu_src/graph/primitive.h"
#include "cpu_src/graph/space.h"

namespace po::graph {

class Tiles {
 public:
  // A tile has at most `capacity` elements, and its columns are axis 0. Its rows are axis 1, or the
  // axis along which a `transposed` array is dense. The axes on which array `totals` has a stride
  // of 0 are reduced. Either of the two may be -1, for none.
  Tiles(const Space& space, i64 capacity, int transposed, int totals) : space_(space) {
    const int row_axis = std::max(transposed, 1);
    // A transposition is best on a square, which uses whole cache lines on both sides.
    const i64 widest = transposed < 0 ? capacity : kChunk, width = space.size(0);
    columns_ = width <= widest ? width : round_up(even_piece(width, widest), kChunk);
    rows_ = even_piece(space.size(row_axis), capacity / columns_);
    row_axis_ = row_axis;
    const auto is_kept = [&](int axis) { return totals < 0 || space.strides(axis)[totals] != 0; };
    keeps_rows = is_kept(row_axis), keeps_columns = is_kept(0);
    for (const bool keeping : {false, true}) {
      for (int axis = 0; axis < space.rank(); ++axis) {
        const i64 extent = axis == 0 ? columns_ : axis == row_axis ? rows_ : 1;
        if (is_kept(axis) != keeping || extent >= space.size(axis)) continue;
        levels_[depth_++] = {axis, extent};
        (keeping ? kept : reduced) *= ceil_div(space.size(axis), extent);
      }
    }
  }

  i64 most_elements() const { return rows_ * columns_; }

  i64 kept = 1, reduced = 1;  // There are `kept` runs of `reduced` tiles.
  bool keeps_rows, keeps_columns;

  // One tile at a time.
  class Cursor {
   public:
    Cursor(const Tiles& tiles, i64 number) : tiles_(tiles), space_(tiles.space_) {
      std::fill_n(start_, space_.rank(), 0);
      for (int i = 0; number && i < tiles.depth_; ++i) {
        const auto [axis, extent] = tiles.levels_[i];
        const i64 count = ceil_div(space_.size(axis), extent);
        start_[axis] = number % count * extent, number /= count;
      }
    }

    void advance() {
      for (int i = 0; i < tiles_.depth_; ++i) {
        const auto [axis, extent] = tiles_.levels_[i];
        if ((start_[axis] += extent) < space_.size(axis)) return;
        start_[axis] = 0;
      }
    }

    i64 rows() const { return left(tiles_.row_axis_, tiles_.rows_); }
    i64 columns() const { return left(0, tiles_.columns_); }
    // These three are in bytes.
    i64 row_stride(int array) const { return space_.strides(tiles_.row_axis_)[array]; }
    i64 column_stride(int array) const { return space_.strides(0)[array]; }
    i64 offset(int array) const {
      i64 bytes = 0;
      for (int i = 0; i < tiles_.depth_; ++i) {
        const int axis = tiles_.levels_[i].axis;
        bytes += start_[axis] * space_.strides(axis)[array];
      }
      return bytes;
    }

   private:
    i64 left(int axis, i64 most) const { return std::min(most, space_.size(axis) - start_[axis]); }

    const Tiles& tiles_;
    const Space& space_;
    i64 start_[kMostAxes];
  };

 private:
  // An axis that has several tiles. The first changes fastest.
  struct Level {
    int axis;
    i64 extent;
  };

  const Space& space_;
  i64 rows_, columns_;
  int row_axis_, depth_ = 0;
  Level levels_[kMostAxes];
};

}  // namespace po::graph
